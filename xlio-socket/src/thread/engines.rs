//! Which engines a thread has to drive when each busy thread has its own.
//!
//! Those are the engines of the sockets that it waits for, and of those that it has used lately, whose
//! acknowledgments and held frames depend on it. A set of engines is a bit for each one's number.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use xlio_host::clock;
use xlio_host::sync::lock;
use xlio_netstack::Instant;

use super::Caller;

/// The most engines on one interface, without workers. The other bits stand for same-host poll sets.
pub(crate) const MAX_ENGINES: usize = u64::BITS as usize - xlio_local::POLL_SETS;
/// An engine is driven for one to two of these after its last use. Housekeeping has taken over by then.
const PERIOD: Duration = Duration::from_millis(100);
/// One thread often sets an event loop up for another. More changes than these mean a pool.
const MAX_WAITER_CHANGES: u32 = 3;

/// The numbers in a set of engines.
#[inline]
pub(crate) fn numbers_in(mut engines: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let number = (engines != 0).then(|| engines.trailing_zeros())?;
        engines &= engines - 1;
        Some(number as usize)
    })
}

/// The engines that one thread has used lately. Only that thread touches it.
#[derive(Debug, Default)]
pub(crate) struct UsedEngines {
    in_this_period: AtomicU64,
    in_last_period: AtomicU64,
    period_end: AtomicU64,
}

impl UsedEngines {
    #[inline]
    pub(crate) fn add(&self, engines: u64) {
        (self.in_this_period).store(self.in_this_period.load(Relaxed) | engines, Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self, now: Instant) -> u64 {
        let recent = self.in_this_period.load(Relaxed);
        if now.as_nanos() >= self.period_end.load(Relaxed) {
            (self.period_end).store(clock::after(now, PERIOD).as_nanos(), Relaxed);
            self.in_last_period.store(recent, Relaxed);
            self.in_this_period.store(0, Relaxed);
        }
        recent | self.in_last_period.load(Relaxed)
    }
}

/// The engines that the sockets of one epoll set, or the like, are on. Its [watchers](crate::Watcher::engines)
/// keep it up to date.
#[derive(Debug, Default)]
pub struct WatchedEngines {
    /// By the engine's number.
    sockets: Mutex<Vec<u32>>,
    engines: AtomicU64,
    waiter: AtomicUsize,
    waiter_changes: AtomicU32,
}

impl WatchedEngines {
    /// Has the calling thread drive them. Call it before each look at the set's sockets, and each wait.
    #[inline]
    pub fn attend(&self, caller: &Caller) {
        let thread = caller.thread();
        thread.used_engines.add(self.engines.load(Relaxed));
        if self.waiter.load(Relaxed) != thread.id() && !self.is_shared() {
            self.waiter.store(thread.id(), Relaxed);
            self.waiter_changes.fetch_add(1, Relaxed);
        }
    }

    fn is_shared(&self) -> bool {
        self.waiter_changes.load(Relaxed) > MAX_WAITER_CHANGES
    }

    /// The thread that waits on the set, unless several do.
    pub(crate) fn only_waiter(&self) -> Option<usize> {
        (!self.is_shared()).then(|| self.waiter.load(Relaxed))
    }

    /// Counts a socket that comes to an engine, or with -1 one that leaves it.
    pub(crate) fn count(&self, engine: usize, change: i32) {
        let mut sockets = lock(&self.sockets);
        if sockets.len() <= engine {
            sockets.resize(engine + 1, 0);
        }
        sockets[engine] = sockets[engine].saturating_add_signed(change);
        let others = self.engines.load(Relaxed) & !(1 << engine);
        (self.engines).store(others | u64::from(sockets[engine] > 0) << engine, Relaxed);
    }
}
