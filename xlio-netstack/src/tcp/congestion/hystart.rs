//! HyStart++ (RFC 9406): leaves the first slow start when delay rises, before anything is lost.

use std::num::NonZeroU32;

use super::Progress;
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
pub(crate) struct HyStart {
    round_end: Option<Seq>,
    last_min: Option<NonZeroU32>,
    current_min: Option<NonZeroU32>,
    samples: u8,
    /// The delay that began conservative slow start, while that lasts.
    baseline: Option<NonZeroU32>,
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
            let sample = NonZeroU32::MIN.saturating_add((sample / MICROSECOND).min(1 << 30) as u32);
            self.current_min = Some(self.current_min.map_or(sample, |min| min.min(sample)));
            self.samples = self.samples.saturating_add(1);
        }
        if let (Some(current), N_RTT_SAMPLE..) = (self.current_min, self.samples) {
            let threshold =
                |last: u32| last + (last / MIN_RTT_DIVISOR).clamp(MIN_RTT_THRESH, MAX_RTT_THRESH);
            match self.baseline {
                None if self
                    .last_min
                    .is_some_and(|last| current.get() >= threshold(last.get())) =>
                {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::MILLISECOND;

    /// The growth for the last of ten acknowledgments in each round.
    fn rounds(delays: &[u64]) -> Vec<Option<u32>> {
        let mut hystart = HyStart::default();
        let each = (0..).zip(delays).map(|(round, delay)| {
            let (nxt, sample) = (Seq(round * 10 + 10), Some(delay * MILLISECOND));
            let ack = |at| Progress {
                now: 0,
                bytes: 1000,
                mss: 1000,
                una: Seq(round * 10 + at),
                nxt,
                srtt: 0,
                sample,
            };
            (1..=10).try_fold(0, |_, at| hystart.growth(&ack(at)))
        });
        each.collect()
    }

    /// Section 4.2.
    #[test]
    fn rising_delay_slows_growth_and_then_ends_it() {
        let (full, quarter) = (Some(1000), Some(250));
        assert_eq!(rounds(&[40, 44, 48]), [full; 3]);
        assert_eq!(rounds(&[40, 45, 41, 41]), [full, quarter, full, full]);
        assert_eq!(
            rounds(&[40, 45, 45, 45, 45, 45, 45]),
            [full, quarter, quarter, quarter, quarter, quarter, None]
        );
    }
}
