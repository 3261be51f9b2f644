//! The receiving side.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use xlio_fabric::{Access, Address, Peer, Region};

use super::message::{ENTRY_HEADER, Event, Message, Station, VERSION};
use super::{Config, TargetInfo, provider_name};
use crate::domain::random;
use crate::files::Slot;
use crate::{Result, Ring, Writer, time};

/// An initiator that has been silent for this long gives way to another.
const TAKEOVER: Duration = Duration::from_secs(2);
/// How many callers' addresses are kept, so that answers to them can leave.
const MAX_CALLERS: usize = 64;

/// What a target has committed to its flow, or learned.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Arrival {
    /// A grain, or more of it.
    #[non_exhaustive]
    Grain {
        /// Its index.
        index: u64,
        /// How many slices are there now.
        valid_slices: u16,
        /// It is marked invalid.
        is_invalid: bool,
    },
    /// Samples.
    #[non_exhaustive]
    Samples {
        /// One past the newest.
        head: u64,
        /// How many.
        count: u64,
    },
    /// An initiator has connected.
    Connected(Address),
    /// An initiator was turned away, for this reason.
    Refused(String),
    /// The initiator has gone.
    Disconnected,
}

/// Counts since the start. A unit is a whole grain, or one sample of every channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Grains, or batches of samples.
    pub transfers: u64,
    /// Units that arrived.
    pub units: u64,
    /// Units that did not, or were invalid.
    pub lost: u64,
    /// The sum over all transfers of the time from the source's commit to the target's. Between
    /// hosts it is only as good as their clocks.
    pub latency: Duration,
    /// The longest of those times.
    pub worst_latency: Duration,
}

impl Statistics {
    pub(super) fn count(&mut self, units: u64, stamp: u64) {
        let latency = Duration::from_nanos(time::now().saturating_sub(stamp));
        self.transfers += 1;
        self.units += units;
        self.latency = self.latency.saturating_add(latency);
        self.worst_latency = self.worst_latency.max(latency);
    }

    pub(super) fn lose(&mut self, units: u64) {
        self.lost = self.lost.saturating_add(units);
    }
}

struct Session {
    id: u64,
    peer: Peer,
    heard: Instant,
}

/// Receives a flow from one initiator at a time, and commits it. Video and data land directly in
/// the flow's grain files.
pub struct Target {
    regions: Vec<Region>,
    station: Station,
    writer: Writer,
    info: TargetInfo,
    session: Option<Session>,
    /// An initiator has had the present keys.
    are_keys_used: bool,
    callers: VecDeque<Peer>,
    /// The newest index that arrived, and whether that grain still lacks slices.
    newest: Option<(u64, bool)>,
    statistics: Statistics,
}

/// The same for the same flow in the same place, by FNV-1a.
fn usual_service(writer: &Writer, config: &Config) -> String {
    let path = writer.directory.as_os_str().as_encoded_bytes();
    let hash = path.iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    match config.interface.node.parse::<std::net::IpAddr>() {
        // Below the ports that Linux hands out.
        Ok(_) => (20_000 + hash % 12_000).to_string(),
        Err(_) => format!("mxl-{hash:016x}"),
    }
}

impl Target {
    /// Listens, and exposes the writer's flow.
    pub fn new(writer: Writer, config: &Config) -> Result<Self> {
        let station = Station::open(config, Some(&usual_service(&writer, config)))?;
        let bounce = match writer.layout().ring {
            Ring::Grains { .. } => None,
            Ring::Samples { length, .. } => {
                let samples = (writer.layout().sync_batch as usize)
                    .max(length / 64)
                    .min(length / 2);
                Some((
                    length.div_ceil(samples) as u64,
                    (ENTRY_HEADER + samples * writer.layout().ring.unit_size()) as u64,
                ))
            }
        };
        let address = station.endpoint.address().clone();
        let info = TargetInfo {
            id: 0,
            flow: writer.definition().id(),
            provider: provider_name(&config.interface),
            node: config
                .interface
                .node
                .parse()
                .ok()
                .filter(|_| address.socket_address().is_none()),
            address,
            regions: Vec::new(),
            bounce,
        };
        let mut target = Self {
            regions: Vec::new(),
            station,
            writer,
            info,
            session: None,
            are_keys_used: false,
            callers: VecDeque::new(),
            newest: None,
            statistics: Statistics::default(),
        };
        target.expose()?;
        Ok(target)
    }

    /// Replaces the keys, so that no earlier initiator can still write.
    fn expose(&mut self) -> Result<()> {
        self.regions.clear();
        let domain = &self.station.domain;
        self.regions = match self.info.bounce {
            Some((count, size)) => {
                vec![domain.allocate((count * size) as usize, Access::REMOTE_WRITE)?]
            }
            None => self
                .writer
                .media
                .iter()
                .map(|grain| domain.map_file(&grain.file, grain.len, Access::REMOTE_WRITE))
                .collect::<xlio_fabric::Result<_>>()?,
        };
        self.info.id = random();
        self.info.regions = self
            .regions
            .iter()
            .map(|region| (region.size() as u64, region.key()))
            .collect();
        Ok(())
    }

    /// What initiators need. An older one stays good while the address does.
    pub fn info(&self) -> &TargetInfo {
        &self.info
    }

    /// The flow that it writes.
    pub fn flow(&self) -> &crate::Flow {
        &self.writer
    }

    /// What has arrived and what was lost.
    pub fn statistics(&self) -> Statistics {
        self.statistics
    }

    /// Makes progress until something has arrived. Gives `None` after `timeout`, which may be
    /// zero, or when a signal handler has run.
    pub fn progress(&mut self, timeout: Duration) -> Result<Option<Arrival>> {
        let start = Instant::now();
        while let Some(event) = self.station.next(timeout.saturating_sub(start.elapsed()))? {
            let current = self.session.as_ref().map(|session| session.id);
            let arrival = match event {
                Event::Message(id, message) if Some(id) == current => self.take(message)?,
                Event::Message(id, hello @ Message::Hello { .. }) => self.greet(id, hello)?,
                Event::Done(done) if Some(done.context) == current && done.fault.is_some() => {
                    Some(self.part())
                }
                _ => None,
            };
            if arrival.is_some() {
                return Ok(arrival);
            }
        }
        Ok(None)
    }

    fn part(&mut self) -> Arrival {
        if let Some(session) = self.session.take() {
            let _ = self.station.endpoint.cancel(session.id);
            self.callers.push_back(session.peer);
        }
        Arrival::Disconnected
    }

    fn greet(&mut self, id: u64, hello: Message) -> Result<Option<Arrival>> {
        let Message::Hello {
            version,
            address,
            flow,
            keys,
            format,
            rate,
        } = hello
        else {
            return Ok(None);
        };
        let Ok((peer, address)) = address
            .parse()
            .and_then(|address| Ok((self.station.peers.insert(&address)?, address)))
        else {
            return Ok(None);
        };
        while self.callers.len() >= MAX_CALLERS
            && let Some(oldest) = self.callers.pop_front()
        {
            self.station.peers.remove(oldest)?;
        }
        let ours = self.writer.definition();
        let is_mismatch = (format, rate) != (ours.format(), ours.rate());
        let refusal = if version != VERSION {
            Some(format!(
                "the initiator speaks version {version}, and the target {VERSION}"
            ))
        } else if flow != ours.id().to_string() {
            Some(format!(
                "the target at this address now has the flow {}",
                ours.id()
            ))
        } else if is_mismatch {
            Some(format!(
                "the flows differ: the source is {format} at {rate}, the target {} at {}",
                ours.format(),
                ours.rate()
            ))
        } else if self
            .session
            .as_ref()
            .is_some_and(|session| session.peer != peer && session.heard.elapsed() < TAKEOVER)
        {
            Some("the target is taken by another initiator".into())
        } else {
            None
        };
        if let Some(reason) = refusal {
            self.callers.push_back(peer);
            // A caller that does not read its answers gets no more of them.
            let _ = self.station.send(
                peer,
                id,
                &Message::Refusal {
                    reason: reason.clone(),
                    is_mismatch,
                },
            );
            return Ok(Some(Arrival::Refused(reason)));
        }
        self.part();
        if std::mem::replace(&mut self.are_keys_used, true) {
            self.expose()?;
        }
        self.session = Some(Session {
            id,
            peer,
            heard: Instant::now(),
        });
        let welcome = Message::Welcome {
            info: (keys != self.info.id).then(|| self.info.to_json()),
        };
        Ok(Some(
            match self
                .station
                .watch(peer, id)
                .and_then(|()| self.station.send(peer, id, &welcome))
            {
                Ok(()) => Arrival::Connected(address),
                Err(_) => self.part(),
            },
        ))
    }

    fn take(&mut self, message: Message) -> Result<Option<Arrival>> {
        let Some(session) = &mut self.session else {
            return Ok(None);
        };
        session.heard = Instant::now();
        let (peer, id) = (session.peer, session.id);
        let arrival = match message {
            Message::Grain {
                index,
                valid,
                is_invalid,
                stamp,
            } => self.commit_grain(
                Slot {
                    index,
                    is_invalid,
                    valid,
                },
                stamp,
            )?,
            Message::Samples { entry, stamp } => self.commit_samples(entry, stamp)?,
            Message::Beat | Message::Hello { .. } => return Ok(None),
            _ => None,
        };
        if arrival.is_none() || self.station.send(peer, id, &Message::Acknowledge).is_err() {
            let _ = self.station.send(peer, id, &Message::Goodbye);
            return Ok(Some(self.part()));
        }
        Ok(arrival)
    }

    /// `None` if it does not fit the flow.
    fn commit_grain(&mut self, slot: Slot, stamp: u64) -> Result<Option<Arrival>> {
        let Some((_, slices, _)) = self
            .writer
            .grains()
            .ok()
            .filter(|(_, slices, _)| slot.valid <= *slices)
        else {
            return Ok(None);
        };
        let head = self.writer.head()?;
        self.writer.grain_file(head).check()?;
        let last = self.writer.slot(head);
        // Its other slices will never come.
        if head != slot.index && head != 0 && last.index == head && last.valid < slices {
            self.writer.set_slot(Slot {
                is_invalid: true,
                valid: 0,
                ..last
            });
        }
        if let Some((newest, is_partial)) = self.newest.filter(|(newest, _)| *newest != slot.index)
        {
            self.statistics
                .lose(slot.index.saturating_sub(newest).saturating_sub(1) + u64::from(is_partial));
        }
        self.writer.commit(slot)?;
        self.newest = Some((slot.index, !slot.is_invalid && slot.valid < slices));
        if slot.is_invalid {
            self.statistics.lose(1);
        } else if slot.valid == slices {
            self.statistics.count(1, stamp);
        }
        Ok(Some(Arrival::Grain {
            index: slot.index,
            valid_slices: slot.valid,
            is_invalid: slot.is_invalid,
        }))
    }

    fn commit_samples(&mut self, entry: u64, stamp: u64) -> Result<Option<Arrival>> {
        let Some((_, size)) = self.info.bounce.filter(|(count, _)| entry < *count) else {
            return Ok(None);
        };
        let (start, unit, mut header) = (
            (entry * size) as usize,
            self.writer.layout().ring.unit_size(),
            [[0; 8]; 2],
        );
        self.regions[0].read(start, header.as_flattened_mut())?;
        let [head, count] = header.map(u64::from_le_bytes);
        if count > head || count > ((size as usize - ENTRY_HEADER) / unit) as u64 {
            return Ok(None);
        }
        let samples = start + ENTRY_HEADER;
        self.writer.write_samples(
            head,
            &self.regions[0].to_vec(samples..samples + count as usize * unit)?,
        )?;
        if let Some((newest, _)) = self.newest.replace((head, false)) {
            self.statistics.lose((head - count).saturating_sub(newest));
        }
        self.statistics.count(count, stamp);
        Ok(Some(Arrival::Samples { head, count }))
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if let Some(session) = &self.session {
            let _ = self
                .station
                .send(session.peer, session.id, &Message::Goodbye);
        }
    }
}
