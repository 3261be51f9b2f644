//! HyStart++ (RFC 9406): leaves the first slow start when delay rises, before anything is lost.

use super::congestion::Progress;
use crate::time::MICROSECOND;
use crate::wire::Seq;

// Section 4.3. Times are in microseconds.
const MIN_RTT_THRESH: u32 = 4_000;
const MAX_RTT_THRESH: u32 = 16_000;
const MIN_RTT_DIVISOR: u32 = 8;
const N_RTT_SAMPLE: u8 = 8;
const CSS_GROWTH_DIVISOR: u32 = 4;
const CSS_ROUNDS: u8 = 5;

#[derive(Default)]
pub(super) struct HyStart {
    round_end: Option<Seq>,
    last_min: Option<u32>,
    current_min: Option<u32>,
    samples: u8,
    /// The delay that began conservative slow start, while that lasts.
    baseline: Option<u32>,
    conservative_rounds: u8,
}

impl HyStart {
    /// How much the window grows, or `None` to end slow start.
    pub fn growth(&mut self, progress: &Progress) -> Option<u32> {
        if self.round_end.is_none_or(|end| progress.una > end) {
            self.round_end = Some(progress.nxt);
            (self.last_min, self.samples) = (self.current_min.take(), 0);
            self.conservative_rounds += u8::from(self.baseline.is_some());
            if self.conservative_rounds >= CSS_ROUNDS {
                return None;
            }
        }
        if let Some(sample) = progress.sample {
            let sample = (sample / MICROSECOND).min(1 << 30) as u32;
            self.current_min = Some(self.current_min.map_or(sample, |min| min.min(sample)));
            self.samples = self.samples.saturating_add(1);
        }
        if let (Some(current), N_RTT_SAMPLE..) = (self.current_min, self.samples) {
            let threshold =
                |last: u32| last + (last / MIN_RTT_DIVISOR).clamp(MIN_RTT_THRESH, MAX_RTT_THRESH);
            match self.baseline {
                None if self.last_min.is_some_and(|last| current >= threshold(last)) => {
                    self.baseline = Some(current)
                }
                Some(baseline) if current < baseline => {
                    (self.baseline, self.conservative_rounds) = (None, 0)
                }
                _ => {}
            }
        }
        Some(
            progress.bytes
                / if self.baseline.is_some() {
                    CSS_GROWTH_DIVISOR
                } else {
                    1
                },
        )
    }
}
