//! The congestion window, in bytes (RFC 5681).

mod cubic;
mod hystart;

use cubic::Cubic;
use hystart::HyStart;

use super::MAX_BUFFER;
use crate::Congestion;
use crate::wire::Seq;

/// RFC 6928.
pub(super) const INITIAL_SEGMENTS: u32 = 10;

/// The window itself was the limit.
const FILLED: u32 = u32::MAX;

/// An acknowledgment of new data.
pub(super) struct Progress {
    pub now: u64,
    pub bytes: u32,
    pub mss: u32,
    pub una: Seq,
    pub nxt: Seq,
    pub srtt: u64,
    pub sample: Option<u64>,
}

pub(super) struct Controller {
    pub algorithm: Congestion,
    pub cwnd: u32,
    pub ssthresh: u32,
    /// The most that was in flight lately, or `FILLED`. It stands until `used_until` is acknowledged.
    used: u32,
    used_until: Seq,
    /// Bytes acknowledged towards NewReno's next increase.
    credit: u32,
}

/// What CUBIC remembers. It does not change while the window is not used.
#[derive(Default)]
pub(super) struct Growth {
    pub cubic: Cubic,
    hystart: HyStart,
}

impl Controller {
    pub fn new(algorithm: Congestion) -> Self {
        Self {
            algorithm,
            cwnd: 0,
            ssthresh: MAX_BUFFER,
            used: 0,
            used_until: Seq(0),
            credit: 0,
        }
    }

    /// How many bytes may be in flight.
    #[inline]
    pub fn window(&self) -> u32 {
        if self.algorithm == Congestion::None {
            MAX_BUFFER
        } else {
            self.cwnd
        }
    }

    #[inline]
    pub fn on_sent(&mut self, in_flight: u32, una: Seq, nxt: Seq, mss: u32) {
        let used = if in_flight + mss > self.cwnd {
            FILLED
        } else {
            in_flight
        };
        if used >= self.used || una >= self.used_until {
            (self.used, self.used_until) = (used, nxt);
        }
    }

    /// Only a window that is used grows (RFC 7661 section 4.4). Slow start may reach twice the use.
    #[inline]
    pub fn may_grow(&self) -> bool {
        self.used > self.cwnd / 2 && (self.used == FILLED || self.cwnd < self.ssthresh)
    }

    pub fn grow(&mut self, state: &mut Growth, progress: &Progress) {
        let mut bytes = progress.bytes;
        if self.cwnd < self.ssthresh {
            if self.algorithm == Congestion::Cubic && self.ssthresh == MAX_BUFFER {
                match state.hystart.growth(progress) {
                    Some(growth) => bytes = growth,
                    None => self.ssthresh = self.cwnd,
                }
            }
            let growth = bytes.min(self.ssthresh - self.cwnd);
            self.cwnd += growth;
            bytes -= growth;
        }
        if bytes == 0 {
            return;
        }
        let growth = if self.algorithm == Congestion::Cubic {
            state.cubic.growth(self.cwnd, bytes, progress)
        } else {
            // RFC 3465 section 2.1: one segment for each window of acknowledged bytes.
            self.credit += bytes;
            let windows = self.credit / self.cwnd;
            self.credit %= self.cwnd;
            windows * progress.mss
        };
        self.cwnd = self.cwnd.saturating_add(growth).min(MAX_BUFFER);
    }

    /// Lowers the threshold for a loss or an ECN mark. The caller moves the window.
    pub fn on_congestion(&mut self, state: &mut Growth, mss: u32) {
        let threshold = match self.algorithm {
            Congestion::Cubic => state.cubic.on_congestion(self.cwnd),
            _ => self.cwnd / 2,
        };
        self.ssthresh = threshold.max(2 * mss);
        self.credit = 0;
    }

    /// RFC 5681 section 4.1, decaying as in RFC 2861: halves the window for each idle timeout.
    #[cold]
    pub fn on_idle(&mut self, state: &mut Growth, timeouts: u64, mss: u32) {
        self.ssthresh = self.ssthresh.max(self.cwnd / 4 * 3);
        self.cwnd = (self.cwnd >> timeouts.min(31)).max(INITIAL_SEGMENTS * mss);
        state.cubic.end_epoch();
    }
}
