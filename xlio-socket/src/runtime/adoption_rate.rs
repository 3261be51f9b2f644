//! Spreading adoptions over time.
//!
//! An event loop's connections tend to become due in the same pass. Adopting fifty in a row would
//! hold every reply back for some 15 ms, so each adoption is followed by a pause of its own length.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use xlio_host::clock;
use xlio_netstack::Instant;

/// An adoption that took longer was preempted, or has opened a ring.
const MAX_PAUSE: Duration = Duration::from_micros(500);

#[derive(Default)]
pub(crate) struct AdoptionRate {
    pause_end: AtomicU64,
}

impl AdoptionRate {
    pub(crate) fn allows_next(&self) -> bool {
        self.allows_at(clock::now())
    }

    fn allows_at(&self, now: Instant) -> bool {
        now.as_nanos() >= self.pause_end.load(Relaxed)
    }

    pub(crate) fn count(&self, start: Instant, end: Instant) {
        let pause = clock::between(start, end).min(MAX_PAUSE);
        (self.pause_end).store(clock::after(end, pause).as_nanos(), Relaxed);
    }
}

#[test]
fn a_pause_is_as_long_as_the_adoption_before_it_up_to_a_limit() {
    let at = |micros: u64| Instant::from_nanos(micros * 1000);
    let rate = AdoptionRate::default();
    assert!(rate.allows_at(at(0)));
    rate.count(at(0), at(300));
    assert!(!rate.allows_at(at(599)) && rate.allows_at(at(600)));
    rate.count(at(1000), at(41_000));
    assert!(!rate.allows_at(at(41_499)) && rate.allows_at(at(41_500)));
}
