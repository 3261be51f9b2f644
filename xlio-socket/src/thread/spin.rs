//! Whether a waiting thread should spin or yield before it sleeps, judged by how that went lately.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use xlio_host::clock;
use xlio_netstack::Instant;

use super::{Caller, Thread};

/// A futile spin takes the processor from others for many times what a useful one gains. So it counts
/// as this many, and a thread spins less once a third of its spins are futile.
const FUTILE_WEIGHT: u32 = 2;
/// The count that is put down to chance.
const TOLERATED_FUTILE_SPINS: u32 = 3 * FUTILE_WEIGHT;
/// At worst one wait in two to this power spins.
const MAX_BACKOFF_SHIFT: u32 = 9;
/// After a yield this long, the processor went to something else. A sleeper would have got it back.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// Waits that do not yield after that, at first and at most.
const YIELD_BACKOFF: (u32, u32) = (16, 1 << 16);

impl Thread {
    /// Whether its recent spins have ended with what it waited for.
    #[inline]
    pub fn spinning_pays(&self) -> bool {
        self.futile_spins.load(Relaxed) == 0
    }

    /// Whether a wait that may spin for this long is to.
    #[inline]
    pub(crate) fn begin_spin(&self, spin: Duration) -> bool {
        let left = self.spin_backoff.load(Relaxed);
        if !spin.is_zero() && left > 0 {
            self.spin_backoff.store(left - 1, Relaxed);
        }
        !spin.is_zero() && left == 0
    }

    #[inline]
    pub(crate) fn record_spin(&self, paid: bool) {
        let futile = self.futile_spins.load(Relaxed);
        let futile = if paid {
            futile.saturating_sub(1)
        } else {
            (futile + FUTILE_WEIGHT).min(TOLERATED_FUTILE_SPINS + MAX_BACKOFF_SHIFT)
        };
        self.futile_spins.store(futile, Relaxed);
        if !paid && futile > TOLERATED_FUTILE_SPINS {
            let waits = 1 << (futile - TOLERATED_FUTILE_SPINS);
            self.spin_backoff.store(waits, Relaxed);
        }
    }

    /// Yields the processor unless that has lately been slow, and says whether it did.
    pub(crate) fn try_yielding(&self, caller: &Caller, now: Instant) -> bool {
        if let Some(left) = self.yield_backoff.load(Relaxed).checked_sub(1) {
            self.yield_backoff.store(left, Relaxed);
            return false;
        }
        caller.outside(rustix::thread::sched_yield);
        let (least, most) = YIELD_BACKOFF;
        let penalty = self.yield_penalty.load(Relaxed);
        let penalty = if clock::between(now, clock::now()) < SLOW_YIELD {
            penalty.saturating_sub(1)
        } else {
            self.yield_backoff.store(penalty.max(least), Relaxed);
            (penalty * 4).clamp(least, most)
        };
        self.yield_penalty.store(penalty, Relaxed);
        true
    }
}
