//! The floor under a same-host stream: 64 bytes to another core and back, with nothing else.
//!
//! Usage: `bare_ring CPU CPU`.

use std::error::Error;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Instant;

use rustix::thread::{CpuSet, sched_setaffinity};

const ROUNDS: u64 = 200_000;
const SLOTS: usize = 64;

#[repr(align(128))]
struct Line([AtomicU64; 8]);

/// A count of messages, and their slots.
struct Ring(Line, [Line; SLOTS]);

impl Ring {
    const fn new() -> Self {
        Self(
            Line([const { AtomicU64::new(0) }; 8]),
            [const { Line([const { AtomicU64::new(0) }; 8]) }; SLOTS],
        )
    }

    fn send(&self, round: u64, message: [u64; 8]) {
        self.1[round as usize % SLOTS]
            .0
            .iter()
            .zip(message)
            .for_each(|(slot, word)| slot.store(word, Relaxed));
        self.0.0[0].store(round, Release);
    }

    fn receive(&self, round: u64) -> [u64; 8] {
        while self.0.0[0].load(Acquire) != round {
            std::hint::spin_loop();
        }
        self.1[round as usize % SLOTS]
            .0
            .each_ref()
            .map(|slot| slot.load(Relaxed))
    }
}

fn pin(cpu: usize) -> rustix::io::Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    sched_setaffinity(None, &set)
}

fn main() -> Result<(), Box<dyn Error>> {
    static RINGS: [Ring; 2] = [Ring::new(), Ring::new()];
    let cpus = std::env::args()
        .skip(1)
        .map(|cpu| cpu.parse())
        .collect::<Result<Vec<usize>, _>>()?;
    let (Ok([client, server]), true) = (
        <[usize; 2]>::try_from(&cpus[..]),
        cpus.first() != cpus.last(),
    ) else {
        return Err("usage: bare_ring CPU ANOTHER_CPU".into());
    };
    pin(server)?;
    std::thread::spawn(|| {
        (1..=ROUNDS).for_each(|round| RINGS[1].send(round, RINGS[0].receive(round)))
    });
    pin(client)?;
    let time = |round| {
        let start = Instant::now();
        RINGS[0].send(round, [round; 8]);
        assert_eq!(RINGS[1].receive(round), [round; 8]);
        start.elapsed()
    };
    let mut samples: Vec<_> = (1..=ROUNDS).map(time).collect();
    samples.sort_unstable();
    println!(
        "p50_us={:.3}",
        samples[samples.len() / 2].as_secs_f64() * 1e6
    );
    Ok(())
}
