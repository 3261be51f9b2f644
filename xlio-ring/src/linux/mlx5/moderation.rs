//! Choosing how long the adapter holds interrupts back.

use std::time::{Duration, Instant};

use xlio_verbs::CompletionQueue;

use super::Moderation;

pub struct Moderator {
    wanted: Option<Moderation>,
    /// The adapter's ceilings on frames and microseconds.
    limits: (u16, u16),
    applied: (u16, u16),
    /// When it last looked, and the frames and interrupts until then.
    last: (Instant, u64, u32),
}

impl Moderator {
    pub fn new(wanted: Option<Moderation>, limits: Option<(u16, u16)>) -> Self {
        Self {
            wanted: limits.and(wanted),
            limits: limits.unwrap_or_default(),
            applied: (0, 0),
            last: (Instant::now(), 0, 0),
        }
    }

    /// `frames` and `interrupts` count from the start.
    pub fn adjust(&mut self, queue: &CompletionQueue, frames: u64, interrupts: u32) {
        let (now, (then, frames_then, interrupts_then)) = (Instant::now(), self.last);
        let choice = self.wanted.and_then(|wanted| {
            choose(
                wanted,
                now - then,
                frames - frames_then,
                interrupts.wrapping_sub(interrupts_then),
            )
        });
        let Some((count, micros)) = choice else {
            return;
        };
        self.last = (now, frames, interrupts);
        let choice = (count.min(self.limits.0), micros.min(self.limits.1));
        if choice != self.applied && queue.moderate(choice.0, choice.1).is_ok() {
            self.applied = choice;
        }
    }
}

/// Frames and microseconds to wait for, or `None` if it is too early to say.
fn choose(
    wanted: Moderation,
    elapsed: Duration,
    frames: u64,
    interrupts: u32,
) -> Option<(u16, u16)> {
    match wanted {
        Moderation::Fixed { frames, micros } => Some((frames, micros)),
        Moderation::Adaptive { interval, .. } if elapsed < interval => None,
        Moderation::Adaptive {
            interrupts_per_second,
            max_frames,
            max_micros,
            ..
        } => {
            let target = interrupts_per_second.max(1);
            let per_interrupt = frames as f64 / elapsed.as_secs_f64() / f64::from(target);
            // Where each frame is the answer to our last, waiting for a second only adds latency.
            let is_stream = per_interrupt >= 2.0 && frames >= 2 * u64::from(interrupts);
            let micros = (1_000_000 / target).min(max_micros.into()) as u16;
            Some(if is_stream {
                ((per_interrupt as u16).min(max_frames), micros)
            } else {
                (0, 0)
            })
        }
    }
}

#[test]
fn only_a_fast_stream_is_held_back() {
    let wanted = super::Mlx5Options::default().moderation.unwrap();
    let in_a_second =
        |frames, interrupts| choose(wanted, Duration::from_secs(1), frames, interrupts);
    assert_eq!(in_a_second(15_000, 100), Some((0, 0)));
    assert_eq!(in_a_second(80_000, 80_000), Some((0, 0)));
    assert_eq!(in_a_second(400_000, 90_000), Some((40, 100)));
    assert_eq!(in_a_second(9_000_000, 10_000), Some((500, 100)));
    assert_eq!(choose(wanted, Duration::from_millis(500), 400_000, 0), None);
}
