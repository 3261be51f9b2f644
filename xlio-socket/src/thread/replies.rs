//! One system call for the replies to several events.
//!
//! A thread that was told of many sockets at once is about to answer each. Sending the replies
//! together saves system calls here and wake-ups at the peer. After a wait that reported one
//! socket, nothing is held.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use xlio_host::clock;
use xlio_netstack::Instant;

/// A thread that takes longer over its next reply has gone on to other work.
const PAUSE: Duration = Duration::from_micros(500);

/// The writes that are expected of one thread. Only that thread touches it.
#[derive(Debug, Default)]
pub(crate) struct ExpectedReplies {
    left: AtomicUsize,
    until: AtomicU64,
}

impl ExpectedReplies {
    #[inline]
    pub(crate) fn expect(&self, events: usize) {
        self.left.store(events, Relaxed);
        if events > 1 {
            self.extend(clock::now());
        }
    }

    /// Counts a write. Says whether others are likely to follow at once.
    #[inline]
    pub(crate) fn count(&self, now: Instant) -> bool {
        let is_prompt = now.as_nanos() < self.until.load(Relaxed);
        let left = self.left.load(Relaxed).saturating_sub(1) * usize::from(is_prompt);
        self.left.store(left, Relaxed);
        self.extend(now);
        left > 0
    }

    #[inline]
    fn extend(&self, now: Instant) {
        self.until
            .store(clock::after(now, PAUSE).as_nanos(), Relaxed);
    }
}
