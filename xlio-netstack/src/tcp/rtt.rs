//! Round-trip time and the retransmission timeout (RFC 6298).

use crate::time::{MILLISECOND, SECOND};

const INITIAL_RTO: u64 = SECOND;
/// As in Linux, the floor is 200 ms and applies to the variance term.
pub(super) const MIN_RTO: u64 = 200 * MILLISECOND;
pub(super) const MAX_RTO: u64 = 120 * SECOND;
/// The minimum is forgotten every 2^38 ns, about five minutes, in case the route has changed.
const MIN_EPOCH_BITS: u32 = 38;

/// All times are 0 until they are measured.
#[derive(Default)]
pub(super) struct Rtt {
    pub smoothed: u64,
    pub variation: u64,
    pub min: u64,
    min_epoch: u32,
    /// Doublings of the timeout. Only a new sample clears them (RFC 6298 section 5).
    pub backoff: u8,
}

impl Rtt {
    #[inline(always)]
    pub fn sample(&mut self, rtt: u64, now: u64) {
        let rtt = rtt.max(1);
        self.track_minimum(rtt, now);
        self.smooth(rtt);
    }

    /// The same, where there has been a sample and no backoff since.
    #[inline(always)]
    pub fn sample_again(&mut self, rtt: u64, now: u64) {
        let rtt = rtt.max(1);
        self.track_minimum(rtt, now);
        self.average(rtt);
    }

    #[inline(always)]
    fn track_minimum(&mut self, rtt: u64, now: u64) {
        let epoch = (now >> MIN_EPOCH_BITS) as u32 + 1;
        if rtt < self.min || epoch != self.min_epoch {
            (self.min, self.min_epoch) = (rtt, epoch);
        }
    }

    /// Section 2.3.
    #[inline(always)]
    fn average(&mut self, rtt: u64) {
        let error = rtt.wrapping_sub(self.smoothed) as i64;
        self.variation = (3 * self.variation + error.unsigned_abs()) / 4;
        self.smoothed = self.smoothed.wrapping_add_signed(error >> 3);
    }

    /// Takes a sample that is too coarse for the minimum.
    #[inline(always)]
    pub fn smooth(&mut self, rtt: u64) {
        self.backoff = 0;
        if self.smoothed == 0 {
            (self.smoothed, self.variation) = (rtt, rtt / 2);
        } else {
            self.average(rtt);
        }
    }

    #[inline]
    pub fn rto(&self) -> u64 {
        let base = if self.smoothed == 0 {
            INITIAL_RTO
        } else {
            (self.smoothed + (4 * self.variation).max(MIN_RTO)).min(MAX_RTO)
        };
        (base << self.backoff).min(MAX_RTO)
    }

    pub fn back_off(&mut self) {
        self.backoff = (self.backoff + 1).min(16);
    }
}
