//! Whether a process's connections last long enough to repay their adoption onto a ring.
//!
//! A connection gives no sign of how long it will last, but the process's recent ones do. A client that
//! makes twenty requests on each would otherwise adopt every connection just before closing it.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Sends and receives on a ring that save as much time as adopting and closing cost.
const BREAK_EVEN: u32 = 96;
/// A connection that has been due for this many calls is adopted whatever the others did.
pub(crate) const LONG: u32 = 4 * BREAK_EVEN;
/// Each connection moves the mean by one part in so many.
const SMOOTHING: u32 = 8;

/// The calls that repay a process's own ring, keeper and threads, which take some milliseconds to start.
pub(crate) const FORK_BREAK_EVEN: u32 = 2048;
/// A server that has accepted more than this, and leaves the next to a child, probably forks for each.
const FEW_CONNECTIONS: u32 = 8;

pub(crate) struct Lifetimes {
    /// The moving mean of the calls that connections made once they were due, times [`SMOOTHING`].
    mean: AtomicU32,
    /// The connections that this process and its ancestors have accepted, until they are more than few.
    accepted: AtomicU32,
}

impl Default for Lifetimes {
    fn default() -> Self {
        Self {
            mean: AtomicU32::new(LONG * SMOOTHING),
            accepted: AtomicU32::new(0),
        }
    }
}

impl Lifetimes {
    /// Counts a connection that closes so many calls after it was due. Of two at once, one may be missed.
    pub(crate) fn count(&self, calls: u32) {
        let sum = self.mean.load(Relaxed);
        (self.mean).store(sum - sum / SMOOTHING + calls.min(LONG), Relaxed);
    }

    /// Whether a connection that has been due for so many calls had better stay on the kernel.
    pub(crate) fn is_likely_to_end(&self, calls: u32) -> bool {
        calls < LONG && self.mean.load(Relaxed) < BREAK_EVEN * SMOOTHING
    }

    pub(crate) fn count_accepted(&self) {
        if self.accepted.load(Relaxed) <= FEW_CONNECTIONS {
            self.accepted.fetch_add(1, Relaxed);
        }
    }

    /// Whether the same holds for a connection that the parent process accepted.
    pub(crate) fn is_early_for_fork(&self, calls: u32) -> bool {
        calls < FORK_BREAK_EVEN && self.accepted.load(Relaxed) > FEW_CONNECTIONS
    }
}

#[test]
fn a_dozen_short_connections_stop_adoption_and_a_few_long_ones_resume_it() {
    let lifetimes = Lifetimes::default();
    (0..8).for_each(|_| lifetimes.count(8));
    assert!(!lifetimes.is_likely_to_end(0));
    (0..4).for_each(|_| lifetimes.count(8));
    assert!(lifetimes.is_likely_to_end(LONG - 1) && !lifetimes.is_likely_to_end(LONG));
    (0..1000).for_each(|_| lifetimes.count(0));
    (0..3).for_each(|_| lifetimes.count(u32::MAX));
    assert!(!lifetimes.is_likely_to_end(0));
}
