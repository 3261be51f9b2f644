//! CUBIC's congestion avoidance (RFC 9438).

use std::num::NonZeroU64;

use super::Progress;
use crate::time::{MILLISECOND, SECOND};

const C: f64 = 0.4;
const BETA: f64 = 0.7;
/// Section 4.3: the additive increase that matches Reno's average rate.
const ALPHA: f64 = 3.0 * (1.0 - BETA) / (1.0 + BETA);

#[derive(Default)]
pub(crate) struct Cubic {
    /// The window before the last reduction.
    pub w_max: u32,
    /// When the curve reaches `w_max`, once an epoch has begun.
    plateau_at: Option<NonZeroU64>,
    last_ack: u64,
    /// What Reno's window would be.
    w_est: f64,
    /// Growth of less than a byte, carried over.
    fraction: f32,
}

impl Cubic {
    /// How much `cwnd` grows for `acked` bytes.
    pub fn growth(&mut self, cwnd: u32, acked: u32, progress: &Progress) -> u32 {
        let (now, mss, window) = (progress.now, f64::from(progress.mss), f64::from(cwnd));
        let plateau_at = match self.plateau_at {
            // Section 5.8: time in which the window was not used does not count.
            Some(at) => {
                at.get()
                    + (now - self.last_ack).saturating_sub(2 * progress.srtt + 10 * MILLISECOND)
            }
            None => {
                self.w_max = self.w_max.max(cwnd);
                self.w_est = window;
                let cubed_millis = f64::from(self.w_max - cwnd) / mss / C * 1e9;
                now + cube_root(cubed_millis as u64) * MILLISECOND
            }
        };
        (self.plateau_at, self.last_ack) = (NonZeroU64::new(plateau_at), now);

        let share = f64::from(acked) / window;
        let w_max = f64::from(self.w_max);
        self.w_est += if self.w_est < w_max { ALPHA } else { 1.0 } * mss * share;
        let t = (now + progress.srtt).wrapping_sub(plateau_at) as i64 as f64 / SECOND as f64;
        let target = (C * t * t * t * mss + w_max).clamp(window, 1.5 * window);
        let growth = ((target - window) * share.min(1.0) + f64::from(self.fraction))
            .max(self.w_est - window);
        self.fraction = (growth - f64::from(growth as u32)) as f32;
        growth as u32
    }

    /// Sections 4.6 and 4.7. Returns the new threshold.
    pub fn on_congestion(&mut self, cwnd: u32) -> u32 {
        let window = f64::from(cwnd);
        self.w_max = if cwnd < self.w_max {
            (window * (1.0 + BETA) / 2.0) as u32
        } else {
            cwnd
        };
        self.end_epoch();
        (window * BETA + 0.5) as u32
    }

    pub fn end_epoch(&mut self) {
        self.plateau_at = None;
    }
}

/// Rounded down. In integers, so that the library needs no libm.
fn cube_root(value: u64) -> u64 {
    (0..21).rev().fold(0, |root: u64, bit| {
        let tried = root | 1 << bit;
        if tried.pow(3) <= value { tried } else { root }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Seq;

    /// The window in segments, each second after a loss at `segments`.
    fn trajectory(segments: u32, rtt: u64) -> Vec<u32> {
        let mut cubic = Cubic::default();
        let mut cwnd = cubic.on_congestion(segments * 1000);
        let mut each_second = Vec::new();
        for now in (0..20 * SECOND).step_by(rtt as usize / 10) {
            if now % SECOND == 0 {
                each_second.push(cwnd / 1000);
            }
            let progress = Progress {
                now,
                bytes: 0,
                mss: 1000,
                una: Seq(0),
                nxt: Seq(0),
                srtt: rtt,
                sample: None,
            };
            cwnd += cubic.growth(cwnd, cwnd / 10, &progress);
        }
        each_second
    }

    /// Section 4.2.
    #[test]
    fn it_follows_the_cubic_on_a_long_path() {
        let k = (1000.0 * (1.0 - BETA) / C).cbrt();
        for (t, window) in (0..).zip(trajectory(1000, 100 * MILLISECOND)) {
            let expected = C * (f64::from(t) - k).powi(3) + 1000.0;
            assert!(
                (f64::from(window) - expected).abs() < 10.0,
                "{window} at {t} s"
            );
        }
    }

    /// Section 4.3.
    #[test]
    fn it_keeps_up_with_reno_on_a_short_path() {
        let after_1000_rounds = trajectory(10, MILLISECOND)[1];
        assert!((990..1010).contains(&after_1000_rounds));
    }
}
