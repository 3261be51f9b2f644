//! The monotonic clock.

use std::time::Duration;

use xlio_netstack::Instant;

pub(crate) const NEVER: Instant = Instant::from_nanos(u64::MAX);

#[inline]
pub(crate) fn now() -> Instant {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid, and this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &raw mut time) };
    Instant::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

#[inline]
pub(crate) fn after(start: Instant, delay: Duration) -> Instant {
    Instant::from_nanos(
        start
            .as_nanos()
            .saturating_add(delay.as_nanos().try_into().unwrap_or(u64::MAX)),
    )
}

pub(crate) fn between(start: Instant, end: Instant) -> Duration {
    Duration::from_nanos(end.as_nanos().saturating_sub(start.as_nanos()))
}
