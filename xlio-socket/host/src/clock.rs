//! The monotonic clock, in the stack's terms.

use std::time::Duration;

use xlio_netstack::Instant;

/// A deadline that never comes.
pub const NEVER: Instant = Instant::from_nanos(u64::MAX);

/// `CLOCK_MONOTONIC`, from libc: rustix would look for the vDSO where valgrind has unmapped it.
#[inline]
pub fn now() -> Instant {
    read(libc::CLOCK_MONOTONIC)
}

/// The same as of the kernel's last tick, at most 10 ms ago. It reads no hardware counter.
#[inline]
pub fn coarse() -> Instant {
    read(libc::CLOCK_MONOTONIC_COARSE)
}

#[inline]
fn read(clock: libc::clockid_t) -> Instant {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: `time` is valid, and both clocks always exist.
    unsafe { libc::clock_gettime(clock, &raw mut time) };
    Instant::from_nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// `start` plus `delay`, or [`NEVER`] if that is too far off.
#[inline]
pub fn after(start: Instant, delay: Duration) -> Instant {
    let delay = delay.as_nanos().try_into().unwrap_or(u64::MAX);
    Instant::from_nanos(start.as_nanos().saturating_add(delay))
}

/// The time from `start` to `end`, or zero if `end` is earlier.
pub fn between(start: Instant, end: Instant) -> Duration {
    Duration::from_nanos(end.as_nanos().saturating_sub(start.as_nanos()))
}

/// Runs `task`, and says how much processor time it took. The clock would also count being preempted.
pub fn cost_of<T>(task: impl FnOnce() -> T) -> (T, Duration) {
    let before = read(libc::CLOCK_THREAD_CPUTIME_ID);
    let result = task();
    (result, between(before, read(libc::CLOCK_THREAD_CPUTIME_ID)))
}

/// How a thread has been off its processor. Only differences mean anything.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct OffProcessor {
    /// For how long, whatever the cause.
    pub time: Duration,
    /// How often by its own choice.
    pub sleeps: u64,
}

/// The calling thread's, for two system calls.
pub fn off_processor() -> OffProcessor {
    // SAFETY: all zeros is valid for both structures, and each call only writes its own.
    let (used, usage) = unsafe {
        let (mut used, mut usage): (libc::timespec, libc::rusage) = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &raw mut used);
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        (
            Duration::new(used.tv_sec as u64, used.tv_nsec as u32),
            usage,
        )
    };
    OffProcessor {
        time: Duration::from_nanos(now().as_nanos()).saturating_sub(used),
        sleeps: usage.ru_nvcsw as u64,
    }
}
