//! Prints, as JSON, what a 64-byte send plus receive costs on the memory ring, here and in
//! smoltcp, and what an idle connection takes.
//!
//! `stack_bench OPEN IN_USE MESSAGES` only exchanges that many messages, for callgrind to count:
//! `valgrind --tool=callgrind --toggle-collect='*counted*' stack_bench 1 1 100000`.

#[path = "../../tests/common/heap.rs"]
mod heap;
#[path = "../../tests/common/pair.rs"]
mod pair;
mod yardstick;

use std::process::Command;
use std::time::Instant;

use pair::Pair;
use xlio_ring::memory::MemoryOptions;

const ROUNDS: usize = 9;
const MESSAGES: usize = 200_000;
/// More for many connections: enough for their timers to fall due, as they would in a long run.
const MESSAGES_EACH: usize = 8;
/// Long enough to hide the milliseconds that the scheduler takes to give each thread a core.
const MESSAGES_IN_PARALLEL: usize = 2_000_000;
/// How many connections send at once in the batched case.
const BATCH: usize = 10;

/// A ring that handles checksums as a device would.
fn ring() -> MemoryOptions {
    let mut ring = MemoryOptions::default();
    ring.checksum_ok = true;
    ring
}

/// Nanoseconds for each message.
fn timed(active: usize, work: impl FnOnce(usize)) -> f64 {
    let (messages, start) = (MESSAGES.max(MESSAGES_EACH * active), Instant::now());
    work(messages);
    start.elapsed().as_secs_f64() * 1e9 / messages as f64
}

fn median(mut times: [f64; ROUNDS]) -> f64 {
    *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1
}

/// Connections that have all carried a message.
fn warm_pair(connections: usize) -> Pair {
    let mut pair = Pair::new(&ring(), connections as u32);
    pair.warm();
    pair
}

/// Takes the first `active` connections in turn.
#[inline(never)]
fn counted(pair: &mut Pair, active: usize, messages: usize) {
    // As in a real program, the stack does not know the length beforehand.
    let mut bytes = [0; 64];
    let message = std::hint::black_box(&mut bytes[..]);
    (0..active)
        .cycle()
        .take(messages / 2)
        .for_each(|connection| pair.exchange(connection, message));
}

/// Takes all connections in turn, several at a time.
fn batched(pair: &mut Pair, messages: usize) {
    let (mut bytes, open) = ([0; 64], pair.ids.len());
    let (message, batch) = (std::hint::black_box(&mut bytes[..]), BATCH.min(open));
    for first in (0..open).step_by(batch).cycle().take(messages / 2 / batch) {
        pair.exchange_all(first..first + batch, message);
    }
}

/// Rounds after a pause, which leave timers and the pool as a busy program has them.
fn resume(pair: &mut Pair, active: usize) {
    (0..2 * active).for_each(|turn| pair.exchange(turn % active, &mut [0; 64]));
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<usize> = std::env::args()
        .skip(1)
        .map(|text| text.parse())
        .collect::<Result<_, _>>()?;
    match arguments[..] {
        [] => report(),
        [open @ 1..=1_000_000, in_use, messages] if (1..=open).contains(&in_use) => {
            let mut pair = warm_pair(open);
            resume(&mut pair, in_use);
            let before = heap::usage().0;
            counted(&mut pair, in_use, messages);
            println!("{{\"allocations\": {}}}", heap::usage().0 - before);
        }
        _ => {
            return Err("usage: stack_bench [OPEN IN_USE MESSAGES], with 1 to 1000000 open".into());
        }
    }
    Ok(())
}

/// Exchanges messages on rings and stacks of its own.
fn work_in_thread() {
    counted(&mut warm_pair(1), 1, MESSAGES_IN_PARALLEL);
}

/// The same in another process, which shares nothing. That shows what the machine allows.
fn work_in_process() {
    let mut child = Command::new(std::env::current_exe().unwrap());
    let arguments = [1, 1, MESSAGES_IN_PARALLEL].map(|number| number.to_string());
    assert!(child.args(arguments).output().unwrap().status.success());
}

/// How many times more messages two at once carry than one alone.
fn gain_of_two(work: fn()) -> f64 {
    let seconds = |count: usize| {
        let start = Instant::now();
        std::thread::scope(|scope| (0..count).for_each(|_| _ = scope.spawn(work)));
        start.elapsed().as_secs_f64()
    };
    2.0 * seconds(1) / seconds(2)
}

fn report() {
    let mut cases = [1, 10, 100, 1000, 10_000, 100_000].map(|connections| {
        let before = heap::usage().1;
        let pair = warm_pair(connections);
        let idle_bytes = (heap::usage().1 - before) as usize / (2 * connections);
        (pair, idle_bytes, [[0.0; ROUNDS]; 3])
    });
    let (mut smoltcp, mut theirs) = (yardstick::Pair::new(&ring()), [0.0; ROUNDS]);
    // The cases alternate, so that noise hits them alike.
    for round in 0..ROUNDS {
        theirs[round] = timed(1, |messages| {
            let mut bytes = [0; 64];
            (0..messages / 2).for_each(|_| smoltcp.exchange(std::hint::black_box(&mut bytes)));
        });
        for (pair, _, times) in &mut cases {
            for (active, times) in [1, pair.ids.len()].into_iter().zip(&mut *times) {
                pair.settle();
                resume(pair, active);
                times[round] = timed(active, |messages| counted(pair, active, messages));
            }
            times[2][round] = timed(pair.ids.len(), |messages| batched(pair, messages));
        }
    }
    let rows = cases.each_mut().map(|(pair, _, times)| {
        let [one, all, batched] = times.map(median);
        format!(
            r#"    {{"connections": {}, "ns_one_active": {one:.1}, "ns_all_active": {all:.1}, "ns_batched": {batched:.1}}}"#,
            pair.ids.len()
        )
    });
    let [.., (_, idle_bytes, _)] = cases;
    println!(
        "{{\n  \"message_bytes\": 64,\n  \"send_plus_receive\": [\n{}\n  ],",
        rows.join(",\n")
    );
    println!("  \"ns_smoltcp\": {:.1},", median(theirs));
    let gains = [(); ROUNDS].map(|()| [work_in_thread, work_in_process].map(gain_of_two));
    let [threads, processes] = [0, 1].map(|kind| median(gains.map(|round| round[kind])));
    println!("  \"two_threads_gain\": {threads:.2},");
    println!("  \"two_processes_gain\": {processes:.2},");
    println!("  \"bytes_per_idle_connection\": {idle_bytes}\n}}");
}
