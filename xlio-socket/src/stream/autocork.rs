//! Gathering a sustained flood of small writes into large frames.
//!
//! The last write of a flood waits for housekeeping, so a lone write or a burst must never be held. A
//! connection earns credit by the time that it floods, and loses it faster by pausing.

use std::time::Duration;

use xlio_host::clock::{self, OffProcessor};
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
const MAX_CREDIT: i64 = 128_000_000;
/// A write that was held has been left waiting if the next comes this much later.
const PAUSE: Duration = Duration::from_micros(20);
/// So a writer that pauses for over a fifth of the time is never held.
const PAUSE_WEIGHT: i64 = 4;
/// A pause this long is no interrupt. Leaving a write to it costs this much more, so that a writer of
/// long bursts has few of them held.
const LONG_PAUSE: Duration = Duration::from_micros(100);
const LONG_PAUSE_COST: i64 = 32_000_000;

#[derive(Default)]
pub(super) struct Autocork {
    streak: u32,
    is_holding: bool,
    credit: i64,
    /// The thread's, at the last pause in a flood.
    off_processor: OffProcessor,
    /// When the program's last write ended, and when its last frame left.
    last_write: Instant,
    last_frame: Instant,
}

impl Autocork {
    /// Whether a write of `len` bytes may stay queued for now.
    #[inline]
    pub(super) fn holds(
        &mut self,
        now: Instant,
        len: usize,
        off_processor: impl FnOnce() -> OffProcessor,
    ) -> bool {
        let gap = clock::between(std::mem::replace(&mut self.last_write, now), now);
        if len <= SMALL && (self.streak <= 1 || gap < GAP) {
            self.streak = self.streak.saturating_add(1);
        } else {
            self.end_streak(gap, off_processor);
        }
        self.is_holding = self.streak > FLOOD
            && self.credit > SUSTAINED
            && clock::between(self.last_frame, now) < GATHER;
        self.is_holding
    }

    fn end_streak(&mut self, gap: Duration, off_processor: impl FnOnce() -> OffProcessor) {
        let was_flood = std::mem::take(&mut self.streak) > FLOOD;
        if gap <= PAUSE || (was_flood && self.was_preempted(gap, off_processor())) {
            return;
        }
        let mut cost = PAUSE_WEIGHT * nanos(gap);
        if self.is_holding && gap > LONG_PAUSE {
            cost += LONG_PAUSE_COST;
        }
        // Only a writer that has left a write waiting runs into debt.
        let floor = match self.is_holding || self.credit < 0 {
            true => -MAX_CREDIT,
            false => 0,
        };
        self.credit = (self.credit - cost).max(floor);
    }

    /// A pause that the scheduler forced says nothing of the program. Counting preemptions would not
    /// do, since housekeeping causes one when it sends a write that was left waiting.
    fn was_preempted(&mut self, gap: Duration, now: OffProcessor) -> bool {
        let before = std::mem::replace(&mut self.off_processor, now);
        now.sleeps == before.sleeps && now.time.saturating_sub(before.time) >= gap / 2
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
        held_if_preempted(bursts, |_| Duration::from_micros(10))
    }

    /// The same if the scheduler takes this much of each pause.
    fn held_if_preempted(
        bursts: &[(usize, Duration)],
        lost: fn(Duration) -> Duration,
    ) -> Vec<usize> {
        let mut off_processor = OffProcessor::default();
        let (mut autocork, mut now) = (Autocork::default(), Instant::from_nanos(1 << 40));
        let mut burst = |&(writes, pause): &(usize, Duration)| {
            let mut write = |_: &usize| {
                let holds = autocork.holds(now, 64, || off_processor);
                now = clock::after(now, Duration::from_nanos(if holds { 100 } else { 4000 }));
                if !holds {
                    autocork.sent(|| now);
                }
                holds
            };
            let held = (0..writes).filter(&mut write).count();
            now = clock::after(now, pause);
            off_processor.time += lost(pause);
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
    fn few_bursts_are_held_even_if_they_take_most_of_the_time() {
        let held = held(&[(2000, Duration::from_micros(300)); 500]);
        let ends_held = held.iter().filter(|&&held| held > 0).count();
        assert!(ends_held < 130, "{ends_held}");
    }

    #[test]
    fn a_flood_stays_gathered_on_a_shared_processor() {
        let held = held_if_preempted(&[(20_000, Duration::from_millis(3)); 20], |pause| pause);
        assert!(held[1..].iter().all(|&held| held > 19_000), "{held:?}");
    }

    #[test]
    fn a_flood_stays_gathered_through_hiccups() {
        let held = held(&[(400_000, Duration::from_millis(1)); 5]);
        assert!(held.iter().all(|&held| held > 396_000), "{held:?}");
    }
}
