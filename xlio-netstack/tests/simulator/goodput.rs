//! Reordering is no congestion, so it must not keep a sender from filling a link (RFC 8985 section 6.2).

use std::collections::BTreeMap;
use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::time::Duration;

use xlio_netstack::*;
use xlio_ring::memory::{MemoryOptions, MemoryRing};

/// In nanoseconds: 200 Mb/s behind a queue, and one frame in twenty late.
const BYTE_TIME: u64 = 40;
const QUEUE: u64 = 10_000_000;
const DELAY: u64 = 5_000_000;
const MAX_LATE: u64 = 3_000_000;
/// The hosts are busy, so each poll finds a batch.
const TICK: u64 = 1_000_000;
const LENGTH: u64 = 1_000_000_000;

/// The percentage of the link's rate that is delivered.
fn share(seed: u64) -> u64 {
    let mut random = fastrand::Rng::with_seed(seed);
    let ends: [SocketAddr; 2] = [1, 2].map(|host| ([198, 18, 0, host], 80).into());
    let mut hosts = [0, 1].map(|side| {
        let (ring, now) = (
            MemoryRing::new(&MemoryOptions::default()),
            Instant::default(),
        );
        let mut stack = NetStack::new(ring, StackOptions::new([7; 16]), now);
        let mut snapshot = TcpSnapshot::new(ends[side], ends[1 - side], 0, 0);
        (snapshot.sack, snapshot.timestamp, snapshot.window_scale) = (true, Some(1), Some((7, 7)));
        snapshot.rtt = Some([2 * DELAY, DELAY].map(Duration::from_nanos).into());
        let path = Path::new([2; 6], [4; 6], 1500);
        let id = stack.tcp_import(now, &snapshot, path, &TcpOptions::default(), 0);
        (stack, id.unwrap(), 0)
    });
    let (mut travelling, mut serial) = (BTreeMap::<_, Vec<u8>>::new(), 0);
    let (mut bytes, mut delivered) = (vec![0; 1 << 16], 0);
    for nanos in (0..LENGTH).step_by(TICK as usize) {
        let now = Instant::from_nanos(nanos);
        for ((_, _, side), frame) in travelling.extract_if(..(nanos, 0, 0), |_, _| true) {
            hosts[side].0.ring_mut().inject(&frame);
        }
        for (side, (stack, id, idle_at)) in hosts.iter_mut().enumerate() {
            while stack.poll(now) > 0 {}
            if side == 0 {
                let _ = stack.tcp_send(now, *id, &[IoSlice::new(&bytes)], false);
            }
            let into = &mut [IoSliceMut::new(&mut bytes)];
            delivered += stack
                .tcp_recv(now, *id, into, RecvMode::Discard)
                .unwrap_or(0) as u64;
            stack.flush(now);
            while let Some(frame) = stack.ring_mut().take_sent() {
                if *idle_at <= nanos + QUEUE {
                    *idle_at = nanos.max(*idle_at) + BYTE_TIME * frame.len() as u64;
                    let late = random.u64(..MAX_LATE) * u64::from(random.u8(..20) == 0);
                    serial += 1;
                    travelling.insert((*idle_at + DELAY + late, serial, 1 - side), frame);
                }
            }
        }
    }
    100 * delivered * BYTE_TIME / LENGTH
}

#[test]
fn reordering_never_costs_half_the_link() {
    let shares: Vec<_> = (0..15).map(share).collect();
    assert!(shares.iter().all(|&share| share >= 50), "{shares:?}");
}
