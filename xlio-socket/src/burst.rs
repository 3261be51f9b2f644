//! One kick of the ring for the replies to several events.
//!
//! A thread that was told of many sockets at once is about to answer each. Sending the answers
//! together saves system calls here and wake-ups at the peer. After a wait that reported one
//! socket, nothing is held.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use xlio_netstack::Instant;

use crate::clock;

const MAX_FRAMES: u32 = 16;
/// How long the first frame waits while the thread goes on making calls.
const GATHER: Duration = Duration::from_micros(100);
/// A longer write pays for its own kick.
pub(crate) const SMALL: usize = 4096;

/// A thread that takes longer over its next answer has gone on to other work.
const PAUSE: Duration = Duration::from_micros(500);

/// The writes that are expected of one thread. Only that thread touches it.
#[derive(Debug, Default)]
pub(crate) struct Answers {
    left: AtomicUsize,
    until: AtomicU64,
}

impl Answers {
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

#[derive(Default)]
pub(crate) struct Burst {
    held: u32,
    due: Instant,
    /// Set only within one call, so that every other use of the engine sends what is held.
    pub(crate) corked: bool,
}

impl Burst {
    /// Whether one more frame may wait.
    #[inline]
    pub(crate) fn admit(&mut self, now: Instant) -> bool {
        if self.held == 0 {
            self.due = clock::after(now, GATHER);
        }
        self.held += 1;
        self.held < MAX_FRAMES && now < self.due
    }

    /// Whether frames are waiting, and may go on doing so.
    #[inline]
    pub(crate) fn lasts(&self, now: Instant) -> bool {
        self.held > 0 && now < self.due
    }

    /// Whether the ring is to be kicked now.
    #[inline]
    pub(crate) fn ends(&mut self) -> bool {
        if !self.corked {
            self.held = 0;
        }
        !self.corked
    }
}
