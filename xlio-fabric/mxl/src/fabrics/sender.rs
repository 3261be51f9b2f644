//! The batches for one target: which wait, which are on their way, and what was lost.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{Ordering::Acquire, fence};

use zerocopy::IntoBytes;

use super::link::{Link, RemoteRing, WINDOW};
use super::{ENTRY_HEADER, EntryHeader, Statistics};
use crate::layout::{PAYLOAD, Slot};
use crate::{Flow, Result, Ring};

const MAX_QUEUED: usize = 4096;

#[derive(Clone)]
pub struct Batch {
    /// A grain's index, or the head of samples.
    pub index: u64,
    /// The slice that it ends before, or the number of samples.
    pub end: u64,
    /// The slice that it starts at.
    pub start: u64,
    /// When the source committed it.
    pub stamp: u64,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The source had committed all of it when it was queued.
    Committed,
    /// The application asked for it, committed or not.
    Requested,
    /// It stands for what was skipped: an invalid grain, or silence.
    Filler,
}

impl Batch {
    /// The grain or the samples that it is about.
    fn units(&self, flow: &Flow) -> Range<u64> {
        match flow.layout().ring {
            Ring::Samples { .. } => self.index.saturating_sub(self.end)..self.index,
            Ring::Grains { .. } => self.index..self.index.saturating_add(1),
        }
    }
}

/// What lasts for one connection.
struct Session {
    ring: RemoteRing,
    /// The SDK's target would serve older media in place of what is skipped.
    needs_fillers: bool,
    queue: VecDeque<Batch>,
    /// Batches whose bytes are on their way.
    writing: VecDeque<Batch>,
    /// The indexes of batches that the target has yet to commit.
    unacknowledged: VecDeque<u64>,
    /// The grain whose slot the target has open, and how many of its slices have been sent.
    open: Option<(u64, u64)>,
    /// How many bounce entries have been filled.
    filled: u64,
}

#[derive(Default)]
pub struct Sender {
    session: Option<Session>,
    statistics: Statistics,
    /// One past the newest grain or sample that arrived whole, and that was to be sent. They start
    /// with the first connection.
    ends: Option<(u64, u64)>,
    /// One past the newest grain that was sent whole or as invalid, or the newest sample sent.
    sent: Option<u64>,
}

impl Sender {
    pub fn connect(&mut self, ring: RemoteRing, needs_fillers: bool) {
        self.session = Some(Session {
            ring,
            needs_fillers,
            queue: VecDeque::new(),
            writing: VecDeque::new(),
            unacknowledged: VecDeque::new(),
            open: None,
            filled: 0,
        });
    }

    pub fn disconnect(&mut self) {
        self.session = None;
    }

    pub fn is_writing(&self) -> bool {
        (self.session.as_ref()).is_some_and(|session| !session.writing.is_empty())
    }

    /// Whether it has work that waits for the transport, and not only for an acknowledgement.
    pub fn is_busy(&self) -> bool {
        self.is_writing() || (self.session.as_ref()).is_some_and(|it| !it.queue.is_empty())
    }

    pub fn is_idle(&self) -> bool {
        !self.is_busy() && (self.session.as_ref()).is_none_or(|it| it.unacknowledged.is_empty())
    }

    /// Whether the queue is at its limit, with batches that may not be skipped.
    pub fn is_full(&self) -> bool {
        self.session.as_ref().is_some_and(|Session { queue, .. }| {
            queue.len() >= MAX_QUEUED && queue.iter().any(|it| it.origin == Origin::Requested)
        })
    }

    /// Queues a batch, if there is room. A target that has fallen most of the source's ring behind
    /// skips to it, but never past what the application requested.
    pub fn enqueue(&mut self, batch: Batch, flow: &Flow) {
        let (units, ring) = (batch.units(flow), flow.layout().ring);
        match &mut self.ends {
            Some((_, offered)) => *offered = units.end,
            None if self.session.is_some() => self.ends = Some((units.start, units.end)),
            None => {}
        }
        let Some(Session { queue, .. }) = &mut self.session else {
            return;
        };
        let backlog = match ring {
            Ring::Grains { count, .. } => (count * 2 / 3).max(1),
            Ring::Samples { length, .. } => length / 2,
        };
        let is_too_old = |oldest: &Batch| oldest.index.abs_diff(batch.index) > backlog as u64;
        let oldest = queue.iter().find(|it| it.origin != Origin::Requested);
        if queue.len() >= MAX_QUEUED || oldest.is_some_and(is_too_old) {
            queue.retain(|it| it.origin == Origin::Requested);
        }
        if queue.len() >= MAX_QUEUED {
            return;
        }
        match queue.back_mut() {
            Some(last)
                if (last.index, last.origin) == (batch.index, batch.origin)
                    && matches!(ring, Ring::Grains { .. }) =>
            {
                (last.start, last.end) = (last.start.min(batch.start), last.end.max(batch.end));
                last.stamp = batch.stamp;
            }
            _ => queue.push_back(batch),
        }
    }

    /// Starts whatever the window allows.
    pub fn transmit(&mut self, link: &mut dyn Link, flow: &Flow) -> Result<()> {
        while let Some(session) = &mut self.session
            && session.writing.len() + session.unacknowledged.len() < WINDOW
            && let Some(next) = session.queue.front()
        {
            let filler = self.sent.and_then(|sent| session.filler(sent, next, flow));
            let batch = filler.unwrap_or_else(|| next.clone());
            if session.must_wait(&batch, flow) {
                break;
            }
            if batch.origin != Origin::Filler {
                session.queue.pop_front();
            }
            match flow.layout().ring {
                Ring::Samples { .. } => {
                    self.sent = session.write_samples(batch, link, flow)?.or(self.sent);
                }
                Ring::Grains { .. } if has_payload(&batch, flow) => {
                    self.sent = Some(batch.index);
                    session.write_grain(batch, link, flow)?;
                }
                Ring::Grains { .. } => self.commit_grain(&Batch { end: 0, ..batch }, link, flow)?,
            }
        }
        Ok(())
    }

    pub fn on_landed(&mut self, link: &mut dyn Link, flow: &Flow) -> Result<()> {
        let Some(session) = &mut self.session else {
            return Ok(());
        };
        let Some(batch) = session.writing.pop_front() else {
            return Ok(());
        };
        if flow.grains().is_ok() {
            return self.commit_grain(&batch, link, flow);
        }
        let entry = (session.filled - 1 - session.writing.len() as u64) % session.ring.count;
        link.commit_samples(entry, batch.stamp)?;
        session.unacknowledged.push_back(batch.index);
        if batch.origin != Origin::Filler {
            self.count(&batch, flow);
        }
        Ok(())
    }

    pub fn on_acknowledged(&mut self) {
        if let Some(session) = &mut self.session {
            session.unacknowledged.pop_front();
        }
    }

    /// Has the target commit a batch: as invalid, unless the source still holds the grain.
    fn commit_grain(&mut self, batch: &Batch, link: &mut dyn Link, flow: &Flow) -> Result<()> {
        let (found, slices) = (flow.slot(batch.index), flow.grains()?.slices);
        let is_intact = found.index == batch.index
            && match batch.origin {
                Origin::Committed => !found.is_invalid && u64::from(found.valid) >= batch.end,
                Origin::Requested => true,
                Origin::Filler => false,
            };
        let slot = match is_intact {
            true => Slot {
                valid: batch.end as u16,
                ..found
            },
            false => Slot::invalid(batch.index),
        };
        link.commit_grain(flow, slot, batch.stamp)?;
        let is_finished = slot.is_invalid || slot.valid == slices;
        self.sent = Some(batch.index.saturating_add(is_finished.into()));
        if let Some(session) = &mut self.session {
            session.unacknowledged.push_back(batch.index);
            session.open.take_if(|_| slot.is_invalid);
        }
        if is_finished && !slot.is_invalid {
            self.count(batch, flow);
        }
        Ok(())
    }

    fn count(&mut self, batch: &Batch, flow: &Flow) {
        let units = batch.units(flow);
        if let Some((arrived, _)) = &mut self.ends {
            self.statistics.lose(units.start.saturating_sub(*arrived));
            *arrived = units.end;
        }
        self.statistics.count(units.end - units.start, batch.stamp);
    }

    /// Whatever was to be sent, has not arrived and is not on its way counts as lost.
    pub fn statistics(&self, flow: &Flow) -> Statistics {
        let mut statistics = self.statistics;
        if let Some((arrived, offered)) = self.ends {
            let pending = self.session.as_ref().and_then(|session| {
                let waiting = session.writing.front().or(session.queue.front());
                let growing = (session.open.map(|(index, _)| index))
                    .filter(|index| index.saturating_add(1) == offered);
                waiting.map(|batch| batch.units(flow).start).or(growing)
            });
            statistics.lose(pending.unwrap_or(offered).saturating_sub(arrived));
        }
        statistics
    }
}

/// Whether there are slices to send, and the source still has them.
fn has_payload(batch: &Batch, flow: &Flow) -> bool {
    let slot = flow.slot(batch.index);
    batch.end != 0
        && slot.index == batch.index
        && (!slot.is_invalid || batch.origin == Origin::Requested)
}

impl Session {
    /// What must go before `next`, if all before `sent` has gone.
    fn filler(&self, sent: u64, next: &Batch, flow: &Flow) -> Option<Batch> {
        let (start, ring) = (next.units(flow).start, flow.layout().ring);
        if !self.needs_fillers || next.origin != Origin::Committed || sent >= start {
            return None;
        }
        // Only what readers will be able to reach.
        let (index, end) = match ring {
            Ring::Grains { .. } => (sent.max(start.saturating_sub(self.ring.count - 1)), 0),
            Ring::Samples { .. } => {
                let per_entry = self.samples_per_entry(flow);
                let from = sent.max(start.saturating_sub(self.ring.count / 2 * per_entry));
                let count = (start - from).min(per_entry);
                (from + count, count)
            }
        };
        let filler = Batch {
            index,
            end,
            start: 0,
            stamp: next.stamp,
            origin: Origin::Filler,
        };
        (filler.units(flow).start < start).then_some(filler)
    }

    fn samples_per_entry(&self, flow: &Flow) -> u64 {
        let ring = flow.layout().ring;
        let fitting = (self.ring.entry_size - ENTRY_HEADER) / ring.unit_size();
        match ring {
            Ring::Samples { length, .. } => fitting.min(length / 2) as u64,
            Ring::Grains { .. } => 0,
        }
    }

    fn must_wait(&self, batch: &Batch, flow: &Flow) -> bool {
        let (index, count) = (batch.index, self.ring.count);
        if flow.grains().is_err() {
            return (self.writing.len() + self.unacknowledged.len()) as u64 >= count;
        }
        // One grain at a time, so that on a slow link none grows old while it waits. A commit
        // without payload must not overtake the batches before it.
        let is_behind = |other: &Batch| other.index != index || !has_payload(batch, flow);
        let shares_slot = |&other: &u64| other != index && other % count == index % count;
        self.writing.front().is_some_and(is_behind) || self.unacknowledged.iter().any(shares_slot)
    }

    fn write_grain(&mut self, batch: Batch, link: &mut dyn Link, flow: &Flow) -> Result<()> {
        let (index, grains) = (batch.index, flow.grains()?);
        let (slices, [fill, alpha]) = (grains.slices, grains.slice_sizes);
        let sent = match self.open {
            Some((open, sent)) if open == index => sent,
            _ => link.open_grain(flow, index).map(|()| 0)?,
        };
        // Slices are valid from the first on, so any that this target missed go too. At least one
        // goes, since the `shm` of libfabric 1.17 never completes an empty write.
        let end = batch.end as usize;
        let start = (batch.start.min(sent) as usize).min(end - 1);
        for (plane, size, is_last) in [
            (PAYLOAD, fill, alpha == 0),
            (PAYLOAD + fill * usize::from(slices), alpha, true),
        ] {
            if size != 0 {
                link.write_grain(
                    flow,
                    index,
                    plane + start * size..plane + end * size,
                    is_last,
                )?;
            }
        }
        let end = batch.end.max(sent);
        self.open = Some((index, end));
        self.writing.push_back(Batch { end, ..batch });
        Ok(())
    }

    /// Sends one entry's worth and queues the rest again. Gives the head that was sent, unless the
    /// source has overwritten those samples.
    fn write_samples(
        &mut self,
        batch: Batch,
        link: &mut dyn Link,
        flow: &Flow,
    ) -> Result<Option<u64>> {
        let ring @ Ring::Samples { length, .. } = flow.layout().ring else {
            return Ok(None);
        };
        let count = batch.end.min(self.samples_per_entry(flow));
        let head = batch.index.saturating_sub(batch.end - count);
        if count < batch.end {
            self.queue.push_front(Batch {
                end: batch.end - count,
                ..batch
            });
        }
        let mut bytes = EntryHeader { head, count }.as_bytes().to_vec();
        bytes.resize(ENTRY_HEADER + count as usize * ring.unit_size(), 0);
        if batch.origin != Origin::Filler {
            let planar = &mut bytes[ENTRY_HEADER..];
            let (_, pieces) = flow.pieces(head, planar.len())?;
            pieces.for_each(|(offset, range)| flow.media[0].read(offset, &mut planar[range]));
            fence(Acquire);
            if head.saturating_sub(count) < flow.head()?.saturating_sub(length as u64 / 2) {
                return Ok(None);
            }
        }
        link.write_samples(self.filled % self.ring.count, bytes)?;
        self.filled += 1;
        self.writing.push_back(Batch {
            index: head,
            end: count,
            ..batch
        });
        Ok(Some(head))
    }
}
