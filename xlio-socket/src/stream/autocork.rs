//! Gathering a sustained flood of small writes into large frames.
//!
//! The last write of a flood waits for housekeeping, so a lone write or a burst must never be held. A
//! connection earns credit by the time that it floods, and loses it faster by pausing.

use std::time::Duration;

use xlio_host::clock;
use xlio_netstack::Instant;

/// Writes in a row, with no read between them, that make a flood.
const FLOOD: u32 = 32;
/// A program that takes longer between two writes has time for a frame each.
const GAP: Duration = Duration::from_micros(2);
const SMALL: usize = 1024;
/// How long a frame gathers while the flood lasts.
const GATHER: Duration = Duration::from_micros(40);
/// The nanoseconds of flooding after which writes are held, and the most credit or debt.
const SUSTAINED: i64 = 1_000_000;
const MAX_CREDIT: i64 = 64_000_000;
/// A write that was held has been left waiting if the next comes this much later.
const PAUSE: Duration = Duration::from_micros(20);
/// So a writer that pauses for over a fifth of the time is never held.
const PAUSE_WEIGHT: i64 = 4;

#[derive(Default)]
pub(super) struct Autocork {
    streak: u32,
    is_holding: bool,
    credit: i64,
    /// The thread's count of them at the last pause after a held write.
    preemptions: u32,
    /// When the program's last write ended, and when its last frame left.
    last_write: Instant,
    last_frame: Instant,
}

impl Autocork {
    /// Whether a write of `len` bytes may stay queued for now.
    #[inline]
    pub(super) fn holds(&mut self, now: Instant, len: usize, preemptions: fn() -> u32) -> bool {
        let gap = clock::between(std::mem::replace(&mut self.last_write, now), now);
        if len <= SMALL && (self.streak <= 1 || gap < GAP) {
            self.streak = self.streak.saturating_add(1);
        } else {
            self.end_streak(gap, preemptions);
        }
        self.is_holding = self.streak > FLOOD
            && self.credit > SUSTAINED
            && clock::between(self.last_frame, now) < GATHER;
        self.is_holding
    }

    fn end_streak(&mut self, gap: Duration, preemptions: fn() -> u32) {
        self.streak = 0;
        // A pause that the scheduler forced says nothing of the program.
        let mut was_preempted =
            || std::mem::replace(&mut self.preemptions, preemptions()) != self.preemptions;
        if gap > PAUSE && !(self.is_holding && was_preempted()) {
            // Only a writer that has left a write waiting runs into debt.
            let floor = match self.is_holding || self.credit < 0 {
                true => -MAX_CREDIT,
                false => 0,
            };
            self.credit = (self.credit - PAUSE_WEIGHT * nanos(gap)).max(floor);
        }
    }

    /// After a write that was not held. The time that sending took is not the program's.
    #[inline]
    pub(super) fn sent(&mut self, now: impl FnOnce() -> Instant) {
        self.is_holding = false;
        if self.streak > 1 {
            let now = now();
            if self.streak > 2 {
                let flooded = clock::between(self.last_frame, now).min(2 * GATHER);
                self.credit = (self.credit + nanos(flooded)).min(MAX_CREDIT);
            }
            (self.last_write, self.last_frame) = (now, now);
        }
    }

    /// A read sends what is held.
    #[inline]
    pub(super) fn interrupt(&mut self) {
        (self.streak, self.credit) = (0, self.credit.min(0));
    }
}

fn nanos(time: Duration) -> i64 {
    time.as_nanos().min(MAX_CREDIT as u128) as i64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// For each burst, how many of its writes were held. A frame takes 4 µs, and a held write 0.1.
    fn held(bursts: &[(usize, Duration)]) -> Vec<usize> {
        let (mut autocork, mut now) = (Autocork::default(), Instant::from_nanos(1 << 40));
        let mut burst = |&(writes, pause): &(usize, Duration)| {
            let mut write = |_: &usize| {
                let holds = autocork.holds(now, 64, || 0);
                now = clock::after(now, Duration::from_nanos(if holds { 100 } else { 4000 }));
                if !holds {
                    autocork.sent(|| now);
                }
                holds
            };
            let held = (0..writes).filter(&mut write).count();
            now = clock::after(now, pause);
            held
        };
        bursts.iter().map(&mut burst).collect()
    }

    #[test]
    fn short_bursts_are_never_held() {
        for pause in [200, 10_000].map(Duration::from_micros) {
            assert_eq!(held(&[(100, pause); 500]), [0; 500]);
        }
    }

    #[test]
    fn long_bursts_are_held_only_until_one_is_left_waiting() {
        let held = held(&[(1000, Duration::from_millis(10)); 50]);
        assert!(held[0] > 0);
        assert_eq!(held[1..], [0; 49]);
    }

    #[test]
    fn a_flood_stays_gathered_through_hiccups() {
        let held = held(&[(200_000, Duration::from_millis(1)); 5]);
        assert!(held.iter().all(|&held| held > 198_000), "{held:?}");
    }
}
