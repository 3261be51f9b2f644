//! No allocation per packet, and little memory per connection.

#[path = "common/heap.rs"]
mod heap;
#[path = "common/pair.rs"]
mod pair;

use std::io::{IoSlice, IoSliceMut};

use pair::{PATH, Pair};
use xlio_netstack::*;
use xlio_ring::Ring;
use xlio_ring::memory::MemoryOptions;

/// Allocations in a second run, after the first has set every high-water mark.
fn allocations(mut work: impl FnMut()) -> u64 {
    (0..3).for_each(|_| work());
    let before = heap::usage().0;
    work();
    heap::usage().0 - before
}

#[test]
fn a_dialogue_allocates_nothing_and_takes_one_frame_each_way() {
    let mut pair = Pair::new(&MemoryOptions::default(), 10);
    let talk = |pair: &mut Pair| (0..1000).for_each(|turn| pair.exchange(turn % 10, &mut [0; 64]));
    assert_eq!(allocations(|| talk(&mut pair)), 0);
    let frames =
        |pair: &Pair| pair.stacks[0].counters().frames_out + pair.stacks[1].counters().frames_out;
    let before = frames(&pair);
    talk(&mut pair);
    assert_eq!(frames(&pair) - before, 2000);
}

#[test]
fn a_stream_with_losses_allocates_nothing() {
    let mut pair = Pair::new(&MemoryOptions::default(), 1);
    let ([from, to], mut bytes) = (pair.ids[0], vec![0; 30_000]);
    let mut batch = Vec::with_capacity(1);
    let count = allocations(|| {
        for turn in 0..2000 {
            pair.now = pair.now + std::time::Duration::from_millis(1);
            let ([sender, receiver], now) = (&mut pair.stacks, pair.now);
            let _ = sender.tcp_send(now, from, &[IoSlice::new(&bytes)], false);
            sender.poll(now);
            if turn % 10 == 0 {
                let ring = receiver.ring_mut();
                ring.receive(&mut batch);
                batch
                    .drain(..)
                    .for_each(|piece| ring.pool_mut().release(piece.buf));
            }
            receiver.poll(now);
            let _ = receiver.tcp_recv(
                now,
                to,
                &mut [IoSliceMut::new(&mut bytes)],
                RecvMode::Consume,
            );
            while sender.next_event().or(receiver.next_event()).is_some() {}
        }
    });
    assert!(pair.stacks[0].counters().tcp_recoveries > 100);
    assert_eq!(count, 0);
}

#[test]
fn datagrams_and_their_fragments_allocate_nothing() {
    let Pair {
        stacks: [mut sender, mut receiver],
        now,
        ..
    } = Pair::new(&MemoryOptions::default(), 0);
    let header = UdpHeader::new(
        ([198, 18, 0, 1], 1).into(),
        ([198, 18, 0, 2], 2).into(),
        PATH,
    );
    let (id, mut bytes) = (receiver.udp_open(1 << 20, 0), [0; 9000]);
    receiver.udp(id).bind(header.destination, None).unwrap();
    let count = allocations(|| {
        for len in [64, 9000].into_iter().cycle().take(100) {
            sender
                .udp_send(now, &header, &[IoSlice::new(&bytes[..len])])
                .unwrap();
            sender.flush(now);
            receiver.poll(now);
            assert_eq!(
                receiver
                    .udp_recv(id, &mut [IoSliceMut::new(&mut bytes)], RecvMode::Consume)
                    .unwrap()
                    .len,
                len
            );
        }
    });
    assert_eq!(count, 0);
}

#[test]
fn closed_connections_leave_little_even_if_the_newest_lasts() {
    let (before, count) = (heap::usage().1, 10_000);
    let mut pair = Pair::new(&MemoryOptions::default(), count as u32);
    for ids in pair.ids.drain(..count - 1) {
        (pair.stacks.iter_mut().zip(ids)).for_each(|(stack, id)| stack.tcp(id).remove());
    }
    let each = (heap::usage().1 - before) as usize / (2 * count);
    assert!(each < 100, "{each} bytes");
    assert_eq!(pair.stacks[0].connections(), 1);
}

#[test]
fn an_idle_connection_takes_under_a_kilobyte_and_no_block() {
    let warm_pair = |count: usize| {
        let before = heap::usage().1;
        let mut pair = Pair::new(&MemoryOptions::default(), count as u32);
        pair.warm();
        ((heap::usage().1 - before) as usize, pair)
    };
    // Without the ring's `packet` feature, the pool's first region is on the heap too.
    let ((fixed, _), (bytes, pair)) = (warm_pair(1), warm_pair(100_000));
    let each = (bytes - fixed) / (2 * pair.ids.len());
    assert!(each < 1024, "{each} bytes");
    assert!(
        pair.stacks
            .iter()
            .all(|stack| stack.ring().pool().in_use() == 0)
    );
}
