//! The sending side.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use super::route::{Route, has_fallback};
use super::sender::{Batch, Origin};
use super::source::Source;
use super::{
    Config, POLL_INTERVAL, Protocol, Statistics, Status, TargetInfo, native, provider_name, sdk,
};
use crate::error::{Error, Result, invalid, require};
use crate::{Flow, Reader, Ring, time};

/// With every target's window full, the endpoint's queue still is not.
const MAX_TARGETS: usize = 24;

/// Names one of an initiator's targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TargetId(u64);

/// What [`Initiator::follow`] sends next: a grain and how many of its slices have gone, or a sample.
#[derive(Clone, Copy)]
pub(super) struct Position {
    pub index: u64,
    pub slices: u16,
}

/// Sends a flow to up to 24 targets. A target that is not connected misses what is sent meanwhile.
pub struct Initiator {
    pub(super) routes: BTreeMap<TargetId, Route>,
    pub(super) source: Source,
    pub(super) position: Option<Position>,
    added: u64,
}

impl Initiator {
    /// Opens an endpoint for sending the reader's flow.
    pub fn new(reader: Reader, config: &Config) -> Result<Self> {
        Ok(Self {
            routes: BTreeMap::new(),
            source: Source::open(reader, config)?,
            position: None,
            added: 0,
        })
    }

    /// The flow that it reads.
    pub fn flow(&self) -> &Flow {
        &self.source.reader
    }

    /// Adds a target, ours or the SDK's. Connecting, and reconnecting, happen during progress.
    pub fn add_target(&mut self, info: &TargetInfo) -> Result<TargetId> {
        require!(
            self.routes.len() < MAX_TARGETS,
            "an initiator has at most {MAX_TARGETS} targets"
        );
        let id = TargetId(self.added + 1);
        self.prepare(id, info)?;
        self.added += 1;
        self.routes.insert(id, Route::new(info.clone()));
        Ok(id)
    }

    /// Connects anew, to a target that has moved or has other keys. Its statistics go on.
    pub fn update_target(&mut self, id: TargetId, info: &TargetInfo) -> Result<()> {
        self.prepare(id, info)?;
        let route = (self.routes.get_mut(&id)).ok_or_else(|| invalid("there is no such target"))?;
        let mut sender = std::mem::take(&mut route.sender);
        sender.disconnect();
        *route = Route::new(info.clone());
        route.sender = sender;
        Ok(())
    }

    /// Checks that target `id` can be at `info`.
    fn prepare(&mut self, id: TargetId, info: &TargetInfo) -> Result<()> {
        let ours = provider_name(&self.source.config.interface);
        require!(
            info.provider == ours,
            "the target uses {}, and the initiator {ours}",
            info.provider
        );
        require!(
            (self.routes.iter()).all(|(other, it)| *other == id || it.info.address != info.address),
            "{info} is a target already"
        );
        // Loading libfabric takes longer than a grain lasts, so it is not left until a target fails.
        if info.flow.is_none() {
            self.source.sdk()?;
        } else if has_fallback(info)
            && let Err(error) = self.source.sdk()
        {
            tracing::debug!("only the native protocol is available: {error}");
        }
        Ok(())
    }

    /// Removes a target at once, with whatever is queued for it. False if there is none.
    pub fn remove_target(&mut self, id: TargetId) -> bool {
        self.routes.remove(&id).is_some()
    }

    /// How things stand with a target, and what it has been sent. Here latency ends when the
    /// bytes have landed.
    pub fn target(&self, id: TargetId) -> Option<(&Status, Statistics)> {
        let route = self.routes.get(&id)?;
        Some((&route.status, route.sender.statistics(self.flow())))
    }

    /// What is spoken with a target that is connected.
    pub fn protocol(&self, id: TargetId) -> Option<Protocol> {
        self.routes.get(&id)?.protocol
    }

    /// Queues committed slices of a grain for every target; `0..u16::MAX` is the whole grain. An
    /// invalid grain goes as such.
    pub fn send_grain(&mut self, index: u64, slices: Range<u16>) -> Result<()> {
        let end = slices.end.min(self.flow().grains()?.slices);
        self.source.reader.grain(index, end, Duration::ZERO)?;
        self.queue_grain(index, slices.start..end, Origin::Committed)
    }

    /// Queues slices of a grain whether or not they have been committed, as the SDK's
    /// `mxlFabricsInitiatorTransferGrain` does. If its slot holds another grain, it goes as invalid.
    /// It is never skipped: when 4096 batches wait for a target, this gives [`Error::QueueFull`].
    pub fn transfer_grain(&mut self, index: u64, slices: Range<u16>) -> Result<()> {
        self.flow().grains()?;
        self.flow().grain_file(index).check()?;
        self.queue_grain(index, slices, Origin::Requested)
    }

    fn queue_grain(&mut self, index: u64, slices: Range<u16>, origin: Origin) -> Result<()> {
        let flow = self.flow();
        let total = flow.grains()?.slices;
        require!(
            slices.start <= slices.end && slices.end <= total,
            "{slices:?} is not a range of a grain's {total} slices"
        );
        let stamp = match flow.head()? == index {
            true => flow.last_write_and_read().0,
            false => flow.definition().rate().time_of(index),
        };
        self.queue(Batch {
            index,
            start: slices.start.into(),
            end: slices.end.into(),
            stamp: stamp.min(time::now()),
            origin,
        })
    }

    /// Queues the `count` committed samples before `head` for every target.
    pub fn send_samples(&mut self, head: u64, count: usize) -> Result<()> {
        let readable = self.check_count(count)?;
        require!(
            count as u64 <= head,
            "{count} samples are more than the head"
        );
        match self.flow().head()? {
            newest if head > newest => Err(Error::TooEarly),
            newest if newest - (head - count as u64) > readable => Err(Error::TooLate),
            _ => self.queue_samples(head, count, Origin::Committed),
        }
    }

    /// Queues them whether or not they have been committed, as the SDK's
    /// `mxlFabricsInitiatorTransferSamples` does. Those that have been overwritten are not sent.
    pub fn transfer_samples(&mut self, head: u64, count: usize) -> Result<()> {
        self.check_count(count)?;
        self.queue_samples(head, count, Origin::Requested)
    }

    /// Gives the most samples that can be read at once.
    fn check_count(&self, count: usize) -> Result<u64> {
        let Ring::Samples { length, .. } = self.flow().layout().ring else {
            return Err(Error::Invalid("only an audio flow has samples".into()));
        };
        require!(
            (1..=length / 2).contains(&count),
            "{count} samples are none, or more than half the ring"
        );
        Ok(length as u64 / 2)
    }

    fn queue_samples(&mut self, head: u64, count: usize, origin: Origin) -> Result<()> {
        self.queue(Batch {
            index: head,
            start: 0,
            end: count as u64,
            stamp: time::now(),
            origin,
        })
    }

    fn queue(&mut self, batch: Batch) -> Result<()> {
        if self.routes.values().any(Route::is_full) {
            return Err(Error::QueueFull);
        }
        for route in self.routes.values_mut() {
            route.sender.enqueue(batch.clone(), &self.source.reader);
            route.progress(&mut self.source);
        }
        Ok(())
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
            (self.routes.values_mut()).for_each(|route| route.progress(&mut self.source));
            let is_done = self.routes.values().all(&is_done);
            let left = match is_done {
                true => Duration::ZERO,
                false => timeout.saturating_sub(start.elapsed()).min(POLL_INTERVAL),
            };
            let waits_for_sdk = self.routes.values().any(Route::waits_for_sdk);
            let wait = if waits_for_sdk { Duration::ZERO } else { left };
            match self.source.native.next_event(wait)? {
                Some(event) => self.dispatch(event),
                None if left.is_zero() => return Ok(is_done),
                None if waits_for_sdk => self.sleep_on_sdk(left),
                None => {}
            }
        }
    }

    fn dispatch(&mut self, event: native::Event) {
        let is_for = |route: &&mut Route| route.native.as_ref().is_some_and(|it| it.owns(&event));
        if let Some(route) = self.routes.values_mut().find(is_for) {
            route.on_native_event(event, &mut self.source);
        }
    }

    fn sleep_on_sdk(&self, limit: Duration) {
        let mut sleep = sdk::Sleep::new(limit);
        for route in self.routes.values().filter(|route| !route.is_idle()) {
            match route.sdk.as_ref().filter(|_| route.waits_for_sdk()) {
                Some(link) => link.arm(&mut sleep),
                None => sleep.shorten(),
            }
        }
        sleep.run();
    }
}
