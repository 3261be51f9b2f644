//! How often a one-way stream is acknowledged, with and without coalescing.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::time::Duration;

use xlio_netstack::*;
use xlio_ring::memory::{MemoryOptions, MemoryRing};

const STEP: Duration = Duration::from_micros(4);
const WRITES: u64 = 20_000;

struct Outcome {
    acks: u64,
    /// Steps that ended with bytes written but unread.
    late_steps: u64,
    /// Steps after the last write until everything was acknowledged.
    last_steps: u64,
}

/// Writes `len` bytes at each step, to a reader that takes them at once.
fn stream(coalesces_acks: bool, nodelay: bool, len: usize) -> Outcome {
    let (mut now, mut options) = (Instant::from_nanos(0), TcpOptions::default());
    options.nodelay = nodelay;
    let mut stack_options = StackOptions::new([7; 16]);
    stack_options.coalesces_acks = coalesces_acks;
    let mut ends: [SocketAddr; 2] = ["198.18.0.1:1", "198.18.0.2:2"].map(|it| it.parse().unwrap());
    let rings = <[_; 2]>::from(MemoryRing::pair(&MemoryOptions::default()));
    let [(mut sender, from), (mut receiver, to)] = rings.map(|ring| {
        ends.reverse();
        let mut stack = NetStack::new(ring, stack_options.clone(), now);
        let mut snapshot = TcpSnapshot::new(ends[0], ends[1], 0, 0);
        snapshot.window_scale = Some((7, 7));
        let path = Path::new([2; 6], [4; 6], 1500);
        let id = stack.tcp_import(now, &snapshot, path, &options, 0).unwrap();
        (stack, id)
    });
    let (mut bytes, mut written, mut read, mut late_steps) = (vec![0; 1 << 17], 0, 0, 0);
    for step in 0.. {
        now = now + STEP;
        if step < WRITES {
            let data = [IoSlice::new(&bytes[..len])];
            written += sender.tcp_send(now, from, &data, false).unwrap();
        }
        sender.poll(now);
        receiver.poll(now);
        let into = &mut [IoSliceMut::new(&mut bytes)];
        read += (receiver.tcp_recv(now, to, into, RecvMode::Consume)).unwrap_or(0);
        receiver.flush(now);
        late_steps += u64::from(read < written);
        if step >= WRITES && sender.tcp_info(now, from).unwrap().unacked == 0 {
            assert_eq!(read, WRITES as usize * len);
            return Outcome {
                acks: receiver.counters().frames_out,
                late_steps,
                last_steps: step - WRITES,
            };
        }
    }
    unreachable!()
}

#[test]
fn a_flood_gets_few_acknowledgments_and_is_never_held_up() {
    assert_eq!(stream(false, true, 64).acks, WRITES);
    let outcome = stream(true, true, 64);
    assert!(outcome.acks < WRITES / 7, "{}", outcome.acks);
    assert_eq!(outcome.late_steps, 0);
    assert!(STEP * outcome.last_steps as u32 <= Duration::from_micros(136));
}

#[test]
fn a_sender_under_nagle_seldom_waits() {
    assert_eq!(stream(false, false, 64).late_steps, 0);
    let late_steps = stream(true, false, 64).late_steps;
    assert!((1..WRITES / 40).contains(&late_steps), "{late_steps}");
}

#[test]
fn bulk_data_is_acknowledged_as_without_it() {
    let len = 8 * 1460;
    assert_eq!(stream(true, true, len).acks, stream(false, true, len).acks);
}
