//! The sending side.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::time::{Duration, Instant};

use xlio_fabric::{Access, Region};

use super::follow::Position;
use super::message::{Event, Station};
use super::route::{Job, Route};
use super::{Config, Statistics, Status, TargetInfo};
use crate::error::{Error, Result, require};
use crate::{Flow, Reader, Ring, time};

/// With every target's window full, the endpoint's queue still is not.
const MAX_TARGETS: usize = 24;
/// How often targets that are down get attention.
const TICK: Duration = Duration::from_millis(50);

/// Names one of an initiator's targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TargetId(u64);

pub(super) struct Source {
    pub reader: Reader,
    /// Each grain's file, which is sent from where it lies.
    pub regions: Vec<Region>,
}

impl Source {
    pub fn new(reader: Reader, station: &Station) -> Result<Self> {
        let grains = reader.media.iter().filter(|_| reader.grains().is_ok());
        let register = |grain: &crate::mapped::Mapped| {
            let map = |file: &File| station.domain.map_file(file, grain.len, Access::empty());
            // Before Linux 6.2 an adapter cannot pin a shared mapping that is read-only.
            map(&grain.file).or_else(|error| {
                match File::options().read(true).write(true).open(&grain.path) {
                    Ok(file) => map(&file),
                    Err(_) => Err(error),
                }
            })
        };
        let regions = grains.map(register).collect::<xlio_fabric::Result<_>>()?;
        Ok(Self { reader, regions })
    }
}

/// Sends a flow to up to 24 targets. A target that is not connected misses what is sent meanwhile.
pub struct Initiator {
    pub(super) routes: BTreeMap<TargetId, Route>,
    pub(super) station: Station,
    pub(super) source: Source,
    pub(super) position: Option<Position>,
    added: u64,
}

impl Initiator {
    /// Opens an endpoint for sending the reader's flow.
    pub fn new(reader: Reader, config: &Config) -> Result<Self> {
        let station = Station::open(config, None)?;
        Ok(Self {
            routes: BTreeMap::new(),
            source: Source::new(reader, &station)?,
            station,
            position: None,
            added: 0,
        })
    }

    /// The flow that it reads.
    pub fn flow(&self) -> &Flow {
        &self.source.reader
    }

    /// Adds a target. Connecting, and reconnecting, happen during progress.
    pub fn add_target(&mut self, info: &TargetInfo) -> Result<TargetId> {
        let ours = self.station.endpoint.address().provider();
        require!(
            info.address.provider() == ours,
            "the target uses {}, and the initiator {ours}",
            info.provider
        );
        require!(
            self.routes
                .values()
                .all(|route| route.info.address != info.address),
            "{} is a target already",
            info.address
        );
        require!(
            self.routes.len() < MAX_TARGETS,
            "an initiator has at most {MAX_TARGETS} targets"
        );
        self.added += 1;
        self.routes
            .insert(TargetId(self.added), Route::new(info.clone()));
        Ok(TargetId(self.added))
    }

    /// Removes a target at once, with whatever is queued for it. False if there is none.
    pub fn remove_target(&mut self, id: TargetId) -> bool {
        let Some(mut route) = self.routes.remove(&id) else {
            return false;
        };
        route.say_goodbye(&self.station);
        route.hang_up(&self.station, "removed");
        true
    }

    /// How things stand with a target, and what it has been sent. Here latency ends when the
    /// bytes have landed.
    pub fn target(&self, id: TargetId) -> Option<(&Status, Statistics)> {
        self.routes
            .get(&id)
            .map(|route| (&route.status, route.statistics()))
    }

    /// Queues slices of a grain for every target; `0..u16::MAX` is the whole grain. An invalid
    /// grain goes as such.
    pub fn send_grain(&mut self, index: u64, slices: Range<u16>) -> Result<()> {
        let reader = &self.source.reader;
        let (end, now) = (slices.end.min(reader.grains()?.1), time::now());
        require!(
            slices.start <= end,
            "{slices:?} is not a range of a grain's slices"
        );
        reader.grain(index, end, Duration::ZERO)?;
        let stamp = if reader.head()? == index {
            reader.last_write_and_read().0
        } else {
            reader.definition().rate().time_of(index)
        };
        self.send(index, slices.start.into()..end.into(), stamp.min(now));
        Ok(())
    }

    /// Queues the `count` samples before `head` for every target.
    pub fn send_samples(&mut self, head: u64, count: usize) -> Result<()> {
        let Ring::Samples { length, .. } = self.flow().layout().ring else {
            return Err(Error::Invalid("only an audio flow has samples".into()));
        };
        require!(
            (1..=length / 2).contains(&count) && count as u64 <= head,
            "{count} samples are none, or more than half the ring"
        );
        match self.flow().head()? {
            newest if head > newest => return Err(Error::TooEarly),
            newest if newest - (head - count as u64) > length as u64 / 2 => {
                return Err(Error::TooLate);
            }
            _ => self.send(head, 0..count as u64, time::now()),
        }
        Ok(())
    }

    fn send(&mut self, index: u64, range: Range<u64>, stamp: u64) {
        for route in self.routes.values_mut() {
            route.enqueue(
                Job {
                    index,
                    range: range.clone(),
                    stamp,
                },
                self.source.reader.layout().ring,
            );
            route.tend(&self.station, &self.source);
        }
    }

    /// Makes progress until every target that is up has committed all that was queued, and says
    /// whether that is so. With a `timeout` of zero it never sleeps.
    pub fn progress(&mut self, timeout: Duration) -> Result<bool> {
        self.progress_until(timeout, Route::is_idle)
    }

    pub(super) fn progress_until(
        &mut self,
        timeout: Duration,
        is_done: impl Fn(&Route) -> bool,
    ) -> Result<bool> {
        let start = Instant::now();
        loop {
            self.routes
                .values_mut()
                .for_each(|route| route.tend(&self.station, &self.source));
            let is_done = self.routes.values().all(&is_done);
            let left = if is_done {
                Duration::ZERO
            } else {
                timeout.saturating_sub(start.elapsed())
            };
            let Some(event) = self.station.next(left.min(TICK))? else {
                if left.is_zero() {
                    return Ok(is_done);
                }
                continue;
            };
            let session = match &event {
                Event::Message(session, _) => *session,
                Event::Done(done) => done.context,
            };
            match (
                self.routes
                    .values_mut()
                    .find(|route| route.session == session),
                event,
            ) {
                (Some(route), Event::Message(_, message)) => {
                    route.on_message(message, &self.station, &self.source)
                }
                (Some(route), Event::Done(done)) => {
                    route.on_done(&done, &self.station, &self.source)
                }
                (None, _) => {}
            }
        }
    }
}

impl Drop for Initiator {
    fn drop(&mut self) {
        self.routes
            .values()
            .for_each(|route| route.say_goodbye(&self.station));
    }
}
