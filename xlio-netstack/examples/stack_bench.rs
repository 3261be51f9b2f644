//! Prints, as JSON, what a 64-byte send plus receive costs on the memory ring, and what an idle
//! connection takes.
//!
//! `stack_bench CONNECTIONS MESSAGES` only exchanges that many messages, for callgrind to count:
//! `valgrind --tool=callgrind --toggle-collect='*counted*' stack_bench 1 100000`.

#[path = "../tests/common/heap.rs"]
mod heap;
#[path = "../tests/common/pair.rs"]
mod pair;

use std::time::Instant;

use pair::Pair;
use xlio_ring::memory::MemoryOptions;

const ROUNDS: usize = 9;
const MESSAGES: usize = 400_000;

/// Connections that have all carried a message, on a ring that handles checksums as a device would.
fn warm_pair(connections: usize) -> Pair {
    let mut ring = MemoryOptions::default();
    ring.checksum_ok = true;
    let mut pair = Pair::new(&ring, connections as u32);
    pair.warm();
    pair
}

/// Takes the first `active` connections in turn.
#[inline(never)]
fn counted(pair: &mut Pair, active: usize, messages: usize) {
    let mut message = [0; 64];
    (0..active)
        .cycle()
        .take(messages / 2)
        .for_each(|connection| pair.exchange(connection, &mut message));
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<usize> = std::env::args()
        .skip(1)
        .map(|text| text.parse())
        .collect::<Result<_, _>>()?;
    match arguments[..] {
        [] => report(),
        [connections @ 1..=1_000_000, messages] => {
            counted(&mut warm_pair(connections), connections, messages)
        }
        _ => {
            return Err(
                "usage: stack_bench [CONNECTIONS MESSAGES], with 1 to 1000000 connections".into(),
            );
        }
    }
    Ok(())
}

fn report() {
    let mut cases = [1, 10, 100, 1000, 10_000, 100_000].map(|connections| {
        let before = heap::usage().1;
        let pair = warm_pair(connections);
        let idle_bytes = (heap::usage().1 - before) as usize / (2 * connections);
        (pair, idle_bytes, [[0.0; ROUNDS]; 2])
    });
    // The cases alternate, so that noise hits them alike.
    for round in 0..ROUNDS {
        for (pair, _, times) in &mut cases {
            for (active, times) in [1, pair.ids.len()].into_iter().zip(times) {
                pair.settle();
                let start = Instant::now();
                counted(pair, active, MESSAGES);
                times[round] = start.elapsed().as_secs_f64() * 1e9 / MESSAGES as f64;
            }
        }
    }
    let rows = cases.each_mut().map(|(pair, _, times)| {
        let [one, all] = times
            .each_mut()
            .map(|times| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1);
        format!(
            r#"    {{"connections": {}, "ns_one_active": {one:.1}, "ns_all_active": {all:.1}}}"#,
            pair.ids.len()
        )
    });
    let [.., (_, idle_bytes, _)] = cases;
    println!(
        "{{\n  \"message_bytes\": 64,\n  \"send_plus_receive\": [\n{}\n  ],",
        rows.join(",\n")
    );
    println!("  \"bytes_per_idle_connection\": {idle_bytes}\n}}");
}
