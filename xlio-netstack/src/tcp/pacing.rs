//! Sizes frames by the rate, and holds the sender to `SO_MAX_PACING_RATE`.

use xlio_ring::Ring;

use super::Connection;
use super::timers::Timer;
use crate::env::Env;
use crate::time::{MICROSECOND, MILLISECOND, SECOND};

/// A frame carries about this long's worth of data, and a late timer is made up for this far.
const QUANTUM: u64 = MILLISECOND;
/// A burst harms a short path little. What is allowed for that halves with each of these in the round trip.
const NEAR: u64 = 512 * MICROSECOND;

impl Connection {
    /// How much of `len` belongs in one TSO frame, as Linux sees it. Half the window at most, so
    /// that another frame is in flight to reveal its loss.
    #[inline]
    pub(super) fn size_frame(&self, len: u32, window: u32) -> u32 {
        let (mss, mut goal) = (self.snd.mss, window / 2);
        let rtt = if self.rtt.min == 0 {
            self.rtt.smoothed
        } else {
            self.rtt.min
        };
        if rtt >= NEAR {
            let tenths = if window < self.congestion.ssthresh / 2 {
                20
            } else {
                12
            };
            let paced = u64::from(window) * tenths * (QUANTUM / 10) / self.rtt.smoothed.max(rtt);
            let least = u32::from(self.options.min_tso_segments) * mss;
            let burst = paced + (1 << 16 >> (rtt / NEAR).min(17));
            goal = burst.max(least.into()).min(goal.into()) as u32;
        }
        if len <= goal {
            len
        } else {
            (goal / mss).max(1) * mss
        }
    }

    /// How many bytes may leave now. If none, the timer is set.
    pub(super) fn paced_burst(&mut self, env: &mut Env<impl Ring>, rate: u64) -> u32 {
        if env.now < self.release_at {
            self.arm(env, Timer::Pace, self.release_at);
            return 0;
        }
        let bytes = (rate / (SECOND / QUANTUM)).min(1 << 16) as u32;
        (bytes / self.snd.mss).max(1) * self.snd.mss
    }

    pub(super) fn pace(&mut self, now: u64, rate: u64, len: u32) {
        let start = self.release_at.max(now.saturating_sub(QUANTUM));
        self.release_at = start + u64::from(len) * SECOND / rate;
    }
}
