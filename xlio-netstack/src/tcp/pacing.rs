//! Holds the sender to `SO_MAX_PACING_RATE`.

use xlio_ring::Ring;

use super::Connection;
use super::timers::Timer;
use crate::env::Env;
use crate::time::{MILLISECOND, SECOND};

/// A frame carries about this long's worth of data, and a late timer is made up for this far.
const QUANTUM: u64 = MILLISECOND;

impl Connection {
    /// How many bytes may leave now. If none, the timer is set.
    pub(super) fn paced_burst(&mut self, env: &mut Env<impl Ring>, rate: u64) -> u32 {
        if env.now < self.snd.release_at {
            self.arm(env, Timer::Pace, self.snd.release_at);
            return 0;
        }
        let bytes = (rate / (SECOND / QUANTUM)).min(1 << 16) as u32;
        (bytes / self.snd.mss).max(1) * self.snd.mss
    }

    pub(super) fn pace(&mut self, now: u64, rate: u64, len: u32) {
        let start = self.snd.release_at.max(now.saturating_sub(QUANTUM));
        self.snd.release_at = start + u64::from(len) * SECOND / rate;
    }
}
