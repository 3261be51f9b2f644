//! An initiator's dealings with one target. Each has its own queue, so none waits for another.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use xlio_fabric::{Access, Completion, Kind, Peer, Region, Remote, Transmit};

use super::initiator::Source;
use super::message::{ENTRY_HEADER, Message, Station, VERSION, new_session};
use super::{Statistics, TargetInfo};
use crate::Ring;
use crate::error::{Error, Result, require};
use crate::files::{GRAIN_STATE, PAYLOAD, grain_state};

/// The most batches that are on their way or unacknowledged.
const WINDOW: usize = 8;
const RETRY: Duration = Duration::from_millis(200);
const BEAT: Duration = Duration::from_millis(500);

/// How things stand with a target.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Status {
    /// The first attempt is under way.
    Connecting,
    /// It takes what is sent.
    Connected,
    /// It refused or cannot be reached, for this reason. It is tried again until it is removed.
    Down(String),
    /// The same, because its flow has another format or rate.
    Mismatched(String),
}

pub struct Job {
    /// A grain's index, or the head of samples.
    pub index: u64,
    /// Slices, or `0..count` of samples.
    pub range: Range<u64>,
    pub stamp: u64,
}

pub struct Route {
    pub info: TargetInfo,
    pub status: Status,
    statistics: Statistics,
    pub session: u64,
    /// `None` between attempts.
    peer: Option<Peer>,
    /// When the last attempt ended, or the last message left.
    since: Option<Instant>,
    queue: VecDeque<Job>,
    /// Batches whose bytes are on their way.
    writing: VecDeque<Job>,
    /// The indexes of batches that the target has yet to commit.
    unacknowledged: VecDeque<u64>,
    /// The grain whose slot the target has open, and how many of its slices have been sent.
    open: Option<(u64, u64)>,
    /// One past the newest grain or sample that arrived whole, and that was to be sent. They start
    /// with the first connection.
    ends: Option<(u64, u64)>,
    /// For audio, a copy of the target's bounce ring, and how many entries have been filled.
    staging: Option<(Region, u64)>,
}

impl Route {
    pub fn new(info: TargetInfo) -> Self {
        Self {
            info,
            status: Status::Connecting,
            statistics: Statistics::default(),
            session: new_session(),
            peer: None,
            since: None,
            queue: VecDeque::new(),
            writing: VecDeque::new(),
            unacknowledged: VecDeque::new(),
            open: None,
            ends: None,
            staging: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.status != Status::Connecting
            && self.queue.is_empty()
            && self.writing.is_empty()
            && self.unacknowledged.is_empty()
    }

    /// Whether it has work that waits for the transport, and not only for an acknowledgement.
    pub fn is_busy(&self) -> bool {
        !(self.queue.is_empty() && self.writing.is_empty())
            || (self.peer.is_some() && self.status == Status::Connecting)
    }

    /// Ends the session, and leaves the next attempt to `tend`.
    pub fn hang_up(&mut self, station: &Station, reason: impl ToString) {
        if let Some(peer) = self.peer {
            let _ = station.peers.remove(peer);
        }
        let (status, since) = (Status::Down(reason.to_string()), Some(Instant::now()));
        *self = Self {
            status,
            since,
            statistics: self.statistics,
            ends: self.ends,
            ..Self::new(self.info.clone())
        };
    }

    pub fn say_goodbye(&self, station: &Station) {
        if let (Some(peer), Status::Connected) = (self.peer, &self.status) {
            let _ = station.send(peer, self.session, &Message::Goodbye);
        }
    }

    /// Queues a batch. A target that has fallen most of the source's ring behind skips to it.
    pub fn enqueue(&mut self, job: Job, ring: Ring) {
        let units = self.units(&job);
        match &mut self.ends {
            Some((_, offered)) => *offered = units.end,
            None if self.status == Status::Connected => self.ends = Some((units.start, units.end)),
            None => {}
        }
        if self.status != Status::Connected {
            return;
        }
        let backlog = match ring {
            Ring::Grains { count, .. } => (count * 2 / 3).max(1),
            Ring::Samples { length, .. } => length / 2,
        };
        if self.queue.len() >= 4096
            || self
                .queue
                .front()
                .is_some_and(|oldest| oldest.index.abs_diff(job.index) > backlog as u64)
        {
            self.queue.clear();
        }
        match self.queue.back_mut() {
            Some(last) if last.index == job.index && matches!(ring, Ring::Grains { .. }) => {
                last.range =
                    last.range.start.min(job.range.start)..last.range.end.max(job.range.end);
                last.stamp = job.stamp;
            }
            _ => self.queue.push_back(job),
        }
    }

    /// Connects, sends what may be sent, or shows that we are there.
    pub fn tend(&mut self, station: &Station, source: &Source) {
        if let Err(error) = self.try_tend(station, source) {
            self.hang_up(station, error);
        }
    }

    fn try_tend(&mut self, station: &Station, source: &Source) -> Result<()> {
        let Some(peer) = self.peer else {
            if self.since.is_none_or(|since| since.elapsed() >= RETRY) {
                let peer = *self.peer.insert(station.peers.insert(&self.info.address)?);
                station.watch(peer, self.session)?;
                self.greet(station, source)?;
            }
            return Ok(());
        };
        while self.writing.len() + self.unacknowledged.len() < WINDOW
            && let Some(job) = self.queue.pop_front()
        {
            let waiting = match self.staging {
                None => self.start_grain(job, peer, station, source)?,
                Some(_) => self.start_samples(job, peer, station, source)?,
            };
            if let Some(job) = waiting {
                self.queue.push_front(job);
                break;
            }
        }
        if !self.writing.is_empty() || self.since.is_some_and(|since| since.elapsed() < BEAT) {
            Ok(())
        } else if self.status == Status::Connected && self.is_idle() {
            self.send(station, &Message::Beat)
        } else {
            // A target that closed while it owed an answer fails nothing here. This fails if it is still gone, and
            // is answered if it is back. One that is only slow ignores it.
            self.greet(station, source)
        }
    }

    fn greet(&mut self, station: &Station, source: &Source) -> Result<()> {
        let definition = source.reader.definition();
        let hello = Message::Hello {
            version: VERSION,
            address: station.endpoint.address().to_string(),
            flow: self.info.flow.to_string(),
            keys: self.info.id,
            format: definition.format(),
            rate: definition.rate(),
        };
        self.send(station, &hello)
    }

    fn send(&mut self, station: &Station, message: &Message) -> Result<()> {
        self.since = Some(Instant::now());
        self.peer
            .map_or(Ok(()), |peer| station.send(peer, self.session, message))
    }

    /// Gives the job back if it has to wait.
    fn start_grain(
        &mut self,
        job: Job,
        peer: Peer,
        station: &Station,
        source: &Source,
    ) -> Result<Option<Job>> {
        let (reader, index, slots) = (&source.reader, job.index, self.info.regions.len() as u64);
        // One grain at a time, so that on a slow link none grows old while it waits.
        let is_other_on_its_way = self
            .writing
            .front()
            .is_some_and(|other| other.index != index);
        if is_other_on_its_way
            || self
                .unacknowledged
                .iter()
                .any(|&other| other != index && other % slots == index % slots)
        {
            return Ok(Some(job));
        }
        let slot = reader.slot(index);
        if slot.index != index || slot.is_invalid {
            return if self.writing.is_empty() {
                self.announce(job, station, source).map(|()| None)
            } else {
                Ok(Some(job))
            };
        }
        let (count, slices, slice_sizes) = reader.grains()?;
        let at = |offset: usize| Remote {
            key: self.info.regions[(index % slots) as usize].1,
            offset: offset as u64,
        };
        let quietly = Transmit::new(self.session).report(false);
        let sent = self
            .open
            .filter(|(open, _)| *open == index)
            .map(|(_, sent)| sent);
        if sent.is_none() {
            station.endpoint.inject_write(
                peer,
                &grain_state(index, reader.layout().ring.unit_size(), slices),
                at(GRAIN_STATE),
                quietly,
            )?;
        }
        // Slices are valid from the first on, so any that this target missed go too.
        let (start, end) = (
            job.range.start.min(sent.unwrap_or(0)) as usize,
            job.range.end as usize,
        );
        let [fill, alpha] = slice_sizes;
        for (plane, size, is_last) in [
            (PAYLOAD, fill, alpha == 0),
            (PAYLOAD + fill * usize::from(slices), alpha, true),
        ] {
            if size != 0 {
                let bytes = source.regions[(index % count) as usize]
                    .slice(plane + start * size..plane + end * size)?;
                station.endpoint.write(
                    peer,
                    bytes,
                    at(plane + start * size),
                    quietly.report(is_last),
                )?;
            }
        }
        let end = job.range.end.max(sent.unwrap_or(0));
        self.open = Some((index, end));
        self.writing.push_back(Job {
            range: 0..end,
            ..job
        });
        Ok(None)
    }

    /// Has the target commit a batch: as invalid, unless the source still holds the grain.
    fn announce(&mut self, job: Job, station: &Station, source: &Source) -> Result<()> {
        let (slot, (_, slices, _)) = (source.reader.slot(job.index), source.reader.grains()?);
        let is_invalid =
            slot.index != job.index || slot.is_invalid || u64::from(slot.valid) < job.range.end;
        let valid = if is_invalid { 0 } else { job.range.end as u16 };
        self.send(
            station,
            &Message::Grain {
                index: job.index,
                valid,
                is_invalid,
                stamp: job.stamp,
            },
        )?;
        self.unacknowledged.push_back(job.index);
        if is_invalid {
            self.open = None;
        } else if valid == slices {
            self.count(&job);
        }
        Ok(())
    }

    /// The grain or the samples that a job is about.
    fn units(&self, job: &Job) -> Range<u64> {
        match self.info.bounce {
            Some(_) => job.index.saturating_sub(job.range.end)..job.index,
            None => job.index..job.index.saturating_add(1),
        }
    }

    fn count(&mut self, job: &Job) {
        let units = self.units(job);
        if let Some((arrived, _)) = &mut self.ends {
            self.statistics.lose(
                units
                    .start
                    .saturating_sub(std::mem::replace(arrived, units.end)),
            );
        }
        self.statistics.count(units.end - units.start, job.stamp);
    }

    /// Whatever was to be sent, has not arrived and is not on its way counts as lost.
    pub fn statistics(&self) -> Statistics {
        let mut statistics = self.statistics;
        if let Some((arrived, offered)) = self.ends {
            let waiting = self
                .writing
                .front()
                .or(self.queue.front())
                .map(|job| self.units(job).start);
            let growing = self
                .open
                .map(|(index, _)| index)
                .filter(|index| index.saturating_add(1) == offered);
            statistics.lose(
                waiting
                    .or(growing)
                    .unwrap_or(offered)
                    .saturating_sub(arrived),
            );
        }
        statistics
    }

    /// Sends one entry's worth. Gives the job back if it has to wait.
    fn start_samples(
        &mut self,
        job: Job,
        peer: Peer,
        station: &Station,
        source: &Source,
    ) -> Result<Option<Job>> {
        let (Some((staging, filled)), Some((entries, size))) =
            (&mut self.staging, self.info.bounce)
        else {
            return Ok(None);
        };
        if (self.writing.len() + self.unacknowledged.len()) as u64 >= entries {
            return Ok(Some(job));
        }
        let unit = source.reader.layout().ring.unit_size();
        let count = job
            .range
            .end
            .min((size - ENTRY_HEADER as u64) / unit as u64);
        let (head, stamp) = (job.index - (job.range.end - count), job.stamp);
        if count < job.range.end {
            self.queue.push_front(Job {
                range: 0..job.range.end - count,
                ..job
            });
        }
        let mut bytes = [head, count].map(u64::to_le_bytes).concat();
        bytes.resize(ENTRY_HEADER + count as usize * unit, 0);
        match source
            .reader
            .samples(head, &mut bytes[ENTRY_HEADER..], Duration::ZERO)
        {
            Err(Error::TooLate | Error::TooEarly | Error::NoFlow(_)) => return Ok(None),
            result => result?,
        }
        let entry = *filled % entries;
        let offset = (entry * size) as usize;
        *filled += 1;
        staging.write(offset, &bytes)?;
        let at = Remote {
            key: self.info.regions[0].1,
            offset: offset as u64,
        };
        station.endpoint.write(
            peer,
            staging.slice(offset..offset + bytes.len())?,
            at,
            Transmit::new(self.session),
        )?;
        self.writing.push_back(Job {
            index: head,
            range: 0..count,
            stamp,
        });
        Ok(None)
    }

    pub fn on_done(&mut self, done: &Completion, station: &Station, source: &Source) {
        let result = match (done.fault, done.kind) {
            (Some(fault), _) => return self.hang_up(station, fault),
            (None, Kind::Write) => self.landed(station, source),
            _ => Ok(()),
        };
        result.unwrap_or_else(|error| self.hang_up(station, error));
    }

    fn landed(&mut self, station: &Station, source: &Source) -> Result<()> {
        match self.writing.pop_front() {
            Some(job)
                if let (Some((_, filled)), Some((entries, _))) =
                    (&self.staging, self.info.bounce) =>
            {
                let entry = (filled - 1 - self.writing.len() as u64) % entries;
                self.send(
                    station,
                    &Message::Samples {
                        entry,
                        stamp: job.stamp,
                    },
                )?;
                self.unacknowledged.push_back(job.index);
                self.count(&job);
                Ok(())
            }
            Some(job) => self.announce(job, station, source),
            None => Ok(()),
        }
    }

    pub fn on_message(&mut self, message: Message, station: &Station, source: &Source) {
        match message {
            Message::Acknowledge => drop(self.unacknowledged.pop_front()),
            Message::Welcome { info } if self.status != Status::Connected => {
                self.welcomed(info.as_deref(), station, source)
                    .unwrap_or_else(|error| self.hang_up(station, error));
            }
            Message::Refusal {
                reason,
                is_mismatch,
            } => {
                let reason = reason.replace(char::is_control, " ");
                self.hang_up(station, &reason);
                if is_mismatch {
                    self.status = Status::Mismatched(reason);
                }
            }
            _ => self.hang_up(station, "the target has closed"),
        }
    }

    fn welcomed(&mut self, info: Option<&str>, station: &Station, source: &Source) -> Result<()> {
        if let Some(TargetInfo {
            id,
            regions,
            bounce,
            ..
        }) = info.map(TargetInfo::parse).transpose()?
        {
            (self.info.id, self.info.regions, self.info.bounce) = (id, regions, bounce);
        }
        let (ring, regions) = (source.reader.layout().ring, &self.info.regions);
        let unit = ring.unit_size() as u64;
        let fits = match (ring, self.info.bounce) {
            (Ring::Grains { .. }, None) => {
                regions.iter().all(|(len, _)| *len == PAYLOAD as u64 + unit)
            }
            (Ring::Samples { .. }, Some((entries, size))) => {
                entries != 0
                    && size >= ENTRY_HEADER as u64 + unit
                    && entries.checked_mul(size) == Some(regions[0].0)
                    && regions[0].0 <= 1 << 32
            }
            _ => false,
        };
        require!(fits, "the target info's regions do not fit the flow");
        if self.info.bounce.is_some() {
            self.staging = Some((
                station
                    .domain
                    .allocate(regions[0].0 as usize, Access::empty())?,
                0,
            ));
        }
        self.status = Status::Connected;
        Ok(())
    }
}
