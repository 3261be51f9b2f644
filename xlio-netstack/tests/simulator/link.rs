//! One direction of a network that loses, delays, repeats, reorders, marks and corrupts frames.

use std::collections::BTreeMap;

use fastrand::Rng;

pub struct Link {
    rng: Rng,
    pub delay: u64,
    jitter: u64,
    loss: f64,
    /// The chance that a loss takes the next frame too.
    burst: f64,
    duplication: f64,
    corruption: f64,
    marking: f64,
    losing: bool,
    pub cut_at: u64,
    frames: BTreeMap<(u64, u64), Vec<u8>>,
    count: u64,
}

impl Link {
    pub fn new(rng: &mut Rng) -> Self {
        let mut pick = |choices: &[f64]| choices[rng.usize(..choices.len())];
        let delay = pick(&[5e3, 1e5, 2e6, 5e7, 3e8]);
        Self {
            delay: delay as u64,
            jitter: (delay * pick(&[0.0, 0.0, 0.1, 1.0, 3.0])) as u64,
            loss: pick(&[0.0, 0.0, 0.005, 0.02, 0.1]),
            burst: pick(&[0.0, 0.0, 0.3]),
            duplication: pick(&[0.0, 0.0, 0.02, 0.2]),
            corruption: pick(&[0.0, 0.0, 0.02]),
            marking: pick(&[0.0, 0.05]),
            losing: false,
            cut_at: u64::MAX,
            frames: BTreeMap::new(),
            count: 0,
            rng: rng.fork(),
        }
    }

    pub fn send(&mut self, now: u64, mut frame: Vec<u8>) {
        self.losing = self.rng.f64() < if self.losing { self.burst } else { self.loss };
        if self.losing || now >= self.cut_at {
            return;
        }
        // IPv6 has no header checksum to mend.
        if frame[12..14] == [0x86, 0xdd] && frame[15] & 0x30 != 0 && self.rng.f64() < self.marking {
            frame[15] |= 0x30;
        }
        if self.rng.f64() < self.corruption {
            let at = self.rng.usize(..frame.len());
            frame[at] ^= 1 << self.rng.u8(..8);
        }
        if self.rng.f64() < self.duplication {
            self.enqueue(now, frame.clone());
        }
        self.enqueue(now, frame);
    }

    fn enqueue(&mut self, now: u64, frame: Vec<u8>) {
        self.count += 1;
        let arrival = now + self.delay + self.rng.u64(..=self.jitter);
        self.frames.insert((arrival, self.count), frame);
    }

    pub fn next_arrival(&self) -> Option<u64> {
        self.frames.first_key_value().map(|(key, _)| key.0)
    }

    pub fn receive(&mut self, now: u64) -> Option<Vec<u8>> {
        Some(
            self.frames
                .first_entry()
                .filter(|entry| entry.key().0 <= now)?
                .remove(),
        )
    }
}
