//! Fewer acknowledgments for a sender that floods us with small segments.
//!
//! A reader that spins sees each segment alone, and would answer each. Every answer costs both hosts a
//! frame and locks the sender's socket, which slows it. Linux is spared that by GRO and by the time its
//! reader takes to wake. An acknowledgment is held only while the sender shows that it is not waiting for it.

use crate::time::MICROSECOND;

/// The time between two acknowledgments in a flood.
const INTERVAL: u64 = 32 * MICROSECOND;
/// How many come closer together than that before one is held, at least and at most.
const MIN_BACKOFF: u16 = 32;
const MAX_BACKOFF: u16 = 16_384;
/// Bulk data is acknowledged as ever.
pub(super) const MAX_HELD_SEGMENTS: u32 = 8;

pub(super) struct AckCoalescing {
    /// When the interval since the last acknowledgment ends.
    next: u64,
    /// Early acknowledgments still to be sent before one is held.
    left: u16,
    backoff: u16,
    is_holding: bool,
}

impl Default for AckCoalescing {
    fn default() -> Self {
        Self {
            next: 0,
            left: MIN_BACKOFF,
            backoff: MIN_BACKOFF,
            is_holding: false,
        }
    }
}

impl AckCoalescing {
    /// An acknowledgment is due. If it is to wait for the next one, gives the time at which it must leave.
    pub fn hold(&mut self, now: u64) -> Option<u64> {
        if now >= self.next {
            if std::mem::take(&mut self.is_holding) {
                self.backoff -= self.backoff / MIN_BACKOFF;
            }
        } else if self.left > 0 {
            self.left -= 1;
        } else {
            self.is_holding = true;
            return Some(self.next + INTERVAL);
        }
        self.next = now + INTERVAL;
        None
    }

    /// No next one came. The sender may have been waiting, under Nagle's algorithm or with a full window.
    pub fn on_timeout(&mut self) {
        if std::mem::take(&mut self.is_holding) {
            self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
            self.left = self.backoff;
        }
    }
}
