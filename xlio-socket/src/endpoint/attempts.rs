//! When a socket that is on the kernel is next tried for adoption, counted in its sends and receives.

use std::time::Duration;

use xlio_engine::BulkMeter;
use xlio_host::{Shadow, clock};
use xlio_netstack::Instant;

/// Most calls between two tries.
const MAX_BACKOFF: u32 = 2048;
/// The same while its ring is being opened.
const MAX_RING_WAIT: u32 = 32;
/// Calls between two looks at a same-host peer that has begun to pair.
const PEER_WAIT: u32 = 32;
/// Tries for a ring that are this far apart need no backoff, and an open ring waits only so long for them.
const SLOW_RING_TRIES: Duration = Duration::from_millis(20);
/// Calls that wait in user space after a try that found another thread waiting in the kernel.
const YIELDING_CALLS: u32 = 64;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Attempts {
    /// Calls left before the next try.
    countdown: u32,
    /// Grows with each try that fails.
    backoff: u32,
    /// Grows with each try that finds its ring being opened, which is no failure.
    ring_wait: u32,
    last_ring_try: Instant,
    /// Calls left that wait in user space rather than in the kernel, to open a gap for adoption.
    yielding: u32,
    /// Whether the socket is new, and has had no try.
    is_first: bool,
    /// All calls since it came to the kernel.
    pub(super) calls: u32,
    /// Those that came before the last try.
    tried_calls: u32,
    bulk: BulkMeter,
}

impl Attempts {
    /// For a new socket.
    pub(super) fn first(calls: u32) -> Self {
        Self {
            is_first: true,
            ..Self::after(calls)
        }
    }

    /// For one that has come back to the kernel.
    pub(super) fn after(calls: u32) -> Self {
        Self {
            countdown: calls,
            ..Self::default()
        }
    }

    #[inline]
    pub(super) fn count_calls(&mut self, calls: u32) {
        self.calls = self.calls.wrapping_add(calls);
        self.countdown = self.countdown.saturating_sub(calls);
        self.yielding = self.yielding.saturating_sub(calls);
    }

    #[inline]
    pub(super) fn calls_before_try(&self) -> u32 {
        self.countdown
    }

    /// Whether the next call is simply the kernel's.
    #[inline]
    pub(super) fn is_counting(&self) -> bool {
        self.countdown > 0 && self.yielding == 0
    }

    #[inline]
    pub(super) fn is_yielding(&self) -> bool {
        self.yielding > 0
    }

    pub(super) fn is_due(&self, has_calls_in_kernel: bool) -> bool {
        if self.is_yielding() {
            !has_calls_in_kernel
        } else {
            self.countdown == 0
        }
    }

    /// Whether a connection's calls so far are those of a bulk transfer.
    pub(super) fn is_bulk(&mut self, shadow: Shadow<'_>) -> bool {
        (shadow.transferred())
            .is_some_and(|bytes| self.bulk.suits_kernel(clock::now(), bytes, self.calls))
    }

    pub(super) fn make_due(&mut self) {
        self.countdown = 0;
    }

    /// Starts a try, and says whether it is the socket's first.
    pub(super) fn begin(&mut self) -> bool {
        self.yielding = 0;
        std::mem::take(&mut self.is_first)
    }

    /// The calls since this was last asked.
    pub(super) fn take_new_calls(&mut self) -> u32 {
        (self.calls).wrapping_sub(std::mem::replace(&mut self.tried_calls, self.calls))
    }

    /// About how many tries have failed.
    pub(super) fn failures(&self) -> u32 {
        self.backoff
    }

    /// The very next call may have a better moment.
    pub(super) fn retry_at_once(&mut self) {
        self.backoff += 1;
    }

    pub(super) fn back_off(&mut self) {
        self.backoff = (self.backoff * 2).clamp(1, MAX_BACKOFF);
        self.countdown = self.backoff / 2;
    }

    /// While a peer on this host has the next turn in pairing, which is no failure.
    pub(super) fn wait_for_peer(&mut self) {
        self.countdown = PEER_WAIT;
    }

    /// For a cause that is costly to find, and seldom ends soon.
    pub(super) fn back_off_fully(&mut self) {
        (self.backoff, self.countdown) = (MAX_BACKOFF, MAX_BACKOFF);
    }

    pub(super) fn back_off_for(&mut self, calls: u32) {
        self.countdown = calls.min(MAX_BACKOFF);
    }

    /// After a try that found its ring being opened.
    pub(super) fn back_off_for_ring(&mut self, now: Instant) {
        if clock::between(std::mem::replace(&mut self.last_ring_try, now), now) >= SLOW_RING_TRIES {
            self.ring_wait = 0;
        }
        self.ring_wait = (self.ring_wait * 2).clamp(2, MAX_RING_WAIT);
        self.countdown = self.ring_wait;
    }

    /// After a try that found a thread waiting in the kernel.
    pub(super) fn back_off_for_waiter(&mut self, has_calls_in_kernel: bool) {
        // A reader and a writer that each block in the kernel might never both be out of it.
        self.yielding = if has_calls_in_kernel {
            YIELDING_CALLS
        } else {
            0
        };
        self.countdown = (self.backoff * self.backoff).min(MAX_BACKOFF) + self.yielding;
        self.backoff = (self.backoff + 1).min(MAX_BACKOFF);
    }
}
