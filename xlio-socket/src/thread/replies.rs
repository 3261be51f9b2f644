//! One system call for the replies to several events.
//!
//! A thread that was told of many sockets at once is about to answer each. Sending the replies
//! together saves system calls here and wake-ups at the peer. Nothing is held after a wait that
//! reported one socket, or for a thread that has lately left a reply waiting.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use xlio_host::clock;
use xlio_netstack::Instant;

/// A thread that takes longer over its first reply has gone on to other work.
const FIRST_PAUSE: Duration = Duration::from_micros(500);
/// A reply that is held for longer, without another call, has been left waiting.
const PAUSE: Duration = Duration::from_micros(100);
/// The most waits after which nothing is held, for a thread that keeps doing so.
const MAX_BACKOFF: u32 = 4096;

/// The writes that are expected of one thread. Only that thread touches it.
#[derive(Debug, Default)]
pub(crate) struct ExpectedReplies {
    left: AtomicUsize,
    until: AtomicU64,
    /// Whether its last write was told to wait for others.
    is_holding: AtomicBool,
    /// Waits left whose replies leave one by one, and how many that will be the next time.
    skips: AtomicU32,
    backoff: AtomicU32,
}

impl ExpectedReplies {
    #[inline]
    pub(crate) fn expect(&self, events: usize, now: impl FnOnce() -> Instant) {
        self.left.store(0, Relaxed);
        if events <= 1 && !self.is_holding.load(Relaxed) {
            return;
        }
        self.is_prompt(now(), FIRST_PAUSE);
        if events > 1 {
            match self.skips.load(Relaxed).checked_sub(1) {
                Some(skips) => self.skips.store(skips, Relaxed),
                None => {
                    self.left.store(events, Relaxed);
                    let backoff = self.backoff.load(Relaxed);
                    self.backoff.store(backoff - backoff.div_ceil(4), Relaxed);
                }
            }
        }
    }

    /// Counts a write. Says whether others are likely to follow at once.
    #[inline]
    pub(crate) fn count(&self, now: Instant) -> bool {
        let left = self.left.load(Relaxed);
        if left == 0 {
            return false;
        }
        let left = if self.is_prompt(now, PAUSE) {
            left - 1
        } else {
            0
        };
        self.left.store(left, Relaxed);
        self.is_holding.store(left > 0, Relaxed);
        left > 0
    }

    /// Whether this call follows the last one in time. It backs off if a reply has waited for it.
    #[inline]
    fn is_prompt(&self, now: Instant, next_pause: Duration) -> bool {
        let is_prompt = now.as_nanos() < self.until.load(Relaxed);
        if self.is_holding.load(Relaxed) && !is_prompt {
            let backoff = (self.backoff.load(Relaxed) * 4).clamp(4, MAX_BACKOFF);
            self.backoff.store(backoff, Relaxed);
            self.skips.store(backoff, Relaxed);
        }
        self.is_holding.store(false, Relaxed);
        (self.until).store(clock::after(now, next_pause).as_nanos(), Relaxed);
        is_prompt
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In how many of 10,000 rounds the one reply to two events is held, if the thread then works so long.
    fn rounds_held(work: Duration) -> usize {
        let (replies, mut now) = (ExpectedReplies::default(), Instant::from_nanos(1 << 40));
        let mut round = |_: &u32| {
            replies.expect(2, || now);
            let is_held = replies.count(now);
            now = clock::after(now, work);
            is_held
        };
        (0..10_000).filter(&mut round).count()
    }

    #[test]
    fn replies_are_held_only_for_a_thread_that_comes_back_at_once() {
        assert_eq!(rounds_held(Duration::from_micros(10)), 10_000);
        assert!(rounds_held(Duration::from_millis(1)) < 12);
    }
}
