//! Choosing how long the adapter holds interrupts back.

use std::time::{Duration, Instant};

use xlio_verbs::{Attributes, CompletionQueue};

use super::Moderation;

/// The adapter interrupts once either is reached. Zeros mean at once.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Delay {
    frames: u16,
    micros: u16,
}

/// A CQ's counts since it was made.
#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    frames: u64,
    interrupts: u32,
}

pub struct Moderator {
    wanted: Option<Moderation>,
    longest: Delay,
    applied: Delay,
    last: Sample,
}

impl Moderator {
    pub fn new(wanted: Option<Moderation>, adapter: &Attributes) -> Self {
        let (frames, micros) = adapter.moderation.unwrap_or_default();
        Self {
            wanted: adapter.moderation.and(wanted),
            longest: Delay { frames, micros },
            applied: Delay::default(),
            last: Sample {
                at: Instant::now(),
                frames: 0,
                interrupts: 0,
            },
        }
    }

    /// `frames` and `interrupts` count from the start.
    pub fn adjust(&mut self, cq: &CompletionQueue, frames: u64, interrupts: u32) {
        let (at, last) = (Instant::now(), self.last);
        let new_interrupts = interrupts.wrapping_sub(last.interrupts);
        let choice = |wanted| choose(wanted, at - last.at, frames - last.frames, new_interrupts);
        let Some(mut delay) = self.wanted.and_then(choice) else {
            return;
        };
        self.last = Sample {
            at,
            frames,
            interrupts,
        };
        delay.frames = delay.frames.min(self.longest.frames);
        delay.micros = delay.micros.min(self.longest.micros);
        if delay != self.applied && cq.moderate(delay.frames, delay.micros).is_ok() {
            self.applied = delay;
        }
    }
}

/// `None` if it is too early to say.
fn choose(wanted: Moderation, elapsed: Duration, frames: u64, interrupts: u32) -> Option<Delay> {
    match wanted {
        Moderation::Fixed { frames, micros } => Some(Delay { frames, micros }),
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
                let frames = (per_interrupt as u16).min(max_frames);
                Delay { frames, micros }
            } else {
                Delay::default()
            })
        }
    }
}

#[test]
fn only_a_fast_stream_is_held_back() {
    let wanted = super::Mlx5Options::default().moderation.unwrap();
    let in_a_second = |frames, interrupts| {
        choose(wanted, Duration::from_secs(1), frames, interrupts).map(|it| (it.frames, it.micros))
    };
    assert_eq!(in_a_second(15_000, 100), Some((0, 0)));
    assert_eq!(in_a_second(80_000, 80_000), Some((0, 0)));
    assert_eq!(in_a_second(400_000, 90_000), Some((40, 100)));
    assert_eq!(in_a_second(9_000_000, 10_000), Some((500, 100)));
    assert_eq!(choose(wanted, Duration::from_millis(500), 400_000, 0), None);
}
