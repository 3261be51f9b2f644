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

/// The moving mean of the calls that connections made once they were due, times [`SMOOTHING`].
pub(crate) struct Lifetimes(AtomicU32);

impl Default for Lifetimes {
    fn default() -> Self {
        Self(AtomicU32::new(LONG * SMOOTHING))
    }
}

impl Lifetimes {
    /// Counts a connection that closes so many calls after it was due. Of two at once, one may be missed.
    pub(crate) fn count(&self, calls: u32) {
        let sum = self.0.load(Relaxed);
        (self.0).store(sum - sum / SMOOTHING + calls.min(LONG), Relaxed);
    }

    /// Whether a connection that has been due for so many calls had better stay on the kernel.
    pub(crate) fn is_likely_to_end(&self, calls: u32) -> bool {
        calls < LONG && self.0.load(Relaxed) < BREAK_EVEN * SMOOTHING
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
