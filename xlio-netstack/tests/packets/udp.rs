//! UDP (RFC 768) and fragments (RFC 791, RFC 8200 section 4.5).

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use xlio_netstack::*;
use xlio_ring::memory::MemoryOptions;

use crate::frames::{Ends, Host, PATH, pattern};

pub fn bound(host: &mut Host, ends: Ends, buffer: u32) -> UdpId {
    let id = host.stack.udp_open(buffer, 1);
    host.stack.udp(id).bind(ends.ours, None).unwrap();
    id
}

pub fn drain(host: &mut Host, id: UdpId) -> Vec<Vec<u8>> {
    let next = || {
        let mut bytes = vec![0; host.stack.udp_pending(id)?];
        host.stack
            .udp_recv(id, &mut [IoSliceMut::new(&mut bytes)], RecvMode::Consume)
            .map(|_| bytes)
    };
    std::iter::from_fn(next).collect()
}

fn send(host: &mut Host, header: &UdpHeader, len: usize) -> Result<(), UdpError> {
    let data = pattern(0, len);
    let (first, second) = data.split_at(len / 3);
    host.stack.udp_send(
        host.now,
        header,
        &[IoSlice::new(first), IoSlice::new(second)],
    )
}

fn both(check: impl Fn(&mut Host, Ends)) {
    for v6 in [false, true] {
        let mut host = Host::default();
        check(&mut host, Ends::new(v6));
        assert_eq!(host.in_use(), 0);
    }
}

#[test]
fn a_datagram_keeps_its_bounds_and_particulars() {
    both(|host, ends| {
        let id = bound(host, ends, 10_000);
        // The link pads short frames.
        host.receive(&[ends.ip(17, 0x2a, &ends.datagram(b"hello")), vec![9; 13]].concat());
        host.receive(&ends.udp(b""));
        assert_eq!(host.events(), [(1, Readiness::READABLE)]);
        let mut bytes = [0; 3];
        let seen = host
            .stack
            .udp_recv(id, &mut [IoSliceMut::new(&mut bytes)], RecvMode::Peek)
            .unwrap();
        assert_eq!(
            (&bytes, seen.len, seen.source, seen.destination),
            (b"hel", 5, ends.peer, ends.ours)
        );
        assert_eq!((seen.hop_limit, seen.traffic_class), (61, 0x2a));
        assert_eq!(drain(host, id), [&b"hello"[..], b""]);
    });
}

#[test]
fn unicast_goes_to_the_closest_match() {
    both(|host, ends| {
        let (open, connected) = (bound(host, ends, 10_000), host.stack.udp_open(10_000, 2));
        host.stack
            .udp(connected)
            .bind(ends.ours, Some(ends.peer))
            .unwrap();
        let mut other_peer = ends;
        other_peer.peer.set_port(9);
        host.receive(&ends.udp(b"a"));
        host.receive(&other_peer.udp(b"b"));
        host.stack.udp(connected).unbind(ends.ours, Some(ends.peer));
        host.receive(&ends.udp(b"c"));
        assert_eq!(
            (drain(host, connected).concat(), drain(host, open).concat()),
            (b"a".into(), b"bc".into())
        );
        host.receive(&ends.udp(b"d"));
        host.stack.udp(open).remove();
        host.receive(&ends.udp(b"e"));
        assert_eq!((host.stack.counters().no_socket, host.sent().len()), (1, 0));
    });
}

#[test]
fn multicast_and_broadcast_go_to_every_queue_once() {
    for group in [
        "239.1.1.1:80",
        "255.255.255.255:80",
        "198.18.0.255:80",
        "[ff05::7]:80",
    ] {
        let mut host = Host::default();
        let ends = Ends {
            ours: group.parse().unwrap(),
            ..Ends::new(group.starts_with('['))
        };
        let queues = [(); 3].map(|()| bound(&mut host, ends, 10_000));
        host.stack
            .udp(queues[0])
            .bind(ends.ours, Some(ends.peer))
            .unwrap();
        let mut frame = ends.udp(&pattern(0, 1000));
        frame[..6].fill(0xff);
        host.receive(&frame);
        assert_eq!(host.in_use(), 2048, "the queues share the frame");
        for id in queues {
            assert_eq!(drain(&mut host, id), [pattern(0, 1000)]);
        }
        assert_eq!(host.in_use(), 0);
    }
}

#[test]
fn a_full_queue_counts_its_drops() {
    both(|host, ends| {
        let id = bound(host, ends, 2 * (1000 + 128));
        (0..5).for_each(|_| host.receive(&ends.udp(&[0; 1000])));
        assert_eq!(
            (drain(host, id).len(), host.stack.counters().udp_overflows),
            (2, 3)
        );
        host.stack.udp(id).set_buffer(0);
        host.receive(&ends.udp(&[0; 1000]));
        assert_eq!(
            host.stack
                .udp_recv(id, &mut [], RecvMode::Discard)
                .unwrap()
                .drops,
            3
        );
    });
}

/// RFC 768, RFC 8200 section 8.1.
#[test]
fn only_ipv4_may_leave_the_checksum_out() {
    both(|host, ends| {
        let id = bound(host, ends, 10_000);
        for field in [0, 1] {
            let mut datagram = ends.datagram(b"x");
            datagram[6..8].fill(field);
            host.receive(&ends.ip(17, 0, &datagram));
        }
        let delivered = drain(host, id).len() as u64;
        assert_eq!(
            (delivered, host.stack.counters().bad_checksum),
            (ends.ours.is_ipv4().into(), 2 - delivered)
        );
    });
}

#[test]
fn sent_datagrams_fit_the_mtu_and_reassemble() {
    both(|host, ends| {
        let largest = if ends.ours.is_ipv4() { 65_507 } else { 65_527 };
        let mut header = UdpHeader::new(ends.ours, ends.peer, PATH);
        for len in [0, 1, 1452, 1453, 1472, 1473, 9000, largest] {
            send(host, &header, len).unwrap();
            let (frames, mut whole) = (host.sent(), Vec::<u8>::new());
            for (index, frame) in frames.iter().enumerate() {
                let word = |at| usize::from(u16::from_be_bytes([frame[at], frame[at + 1]]));
                let (offset, more, start) = match (ends.ours.is_ipv4(), frame[20]) {
                    (true, _) => (word(20) % 0x2000 * 8, word(20) & 0x2000 != 0, 34),
                    (false, 44) => (word(56) & !7, word(56) & 1 != 0, 62),
                    (false, _) => (0, false, 54),
                };
                assert!(
                    frame.len() <= 1514 && etherparse::SlicedPacket::from_ethernet(frame).is_ok()
                );
                assert_eq!((offset, more), (whole.len(), index + 1 < frames.len()));
                whole.extend(&frame[start..]);
            }
            assert!(
                whole == ends.reversed().datagram(&pattern(0, len)),
                "{len} bytes"
            );
        }
        assert_eq!(send(host, &header, largest + 1), Err(UdpError::TooLarge));
        header.dont_fragment = true;
        assert_eq!(send(host, &header, 1473), Err(UdpError::TooLarge));
        header.destination = Ends::new(ends.ours.is_ipv4()).peer;
        assert_eq!(send(host, &header, 1), Err(UdpError::Invalid));
    });
}

#[test]
fn a_segment_size_cuts_one_call_into_datagrams() {
    both(|host, ends| {
        let mut header = UdpHeader::new(ends.ours, ends.peer, PATH);
        let id = bound(host, ends.reversed(), 10_000);
        header.segment_size = 400;
        send(host, &header, 1000).unwrap();
        host.sent().iter().for_each(|frame| host.receive(frame));
        assert_eq!(
            drain(host, id),
            [pattern(0, 400), pattern(400, 400), pattern(800, 200)]
        );
        assert_eq!(send(host, &header, 400 * 128 + 1), Err(UdpError::Invalid));
        header.segment_size = 1473;
        assert_eq!(send(host, &header, 3000), Err(UdpError::Invalid));
    });
}

#[test]
fn a_full_ring_is_followed_by_a_writable_event() {
    let mut ring = MemoryOptions::default();
    ring.queue_depth = 1;
    let (mut host, ends) = (Host::new(&ring), Ends::new(false));
    bound(&mut host, ends, 0);
    let header = UdpHeader::new(ends.ours, ends.peer, PATH);
    assert_eq!(
        [0; 2].map(|_| send(&mut host, &header, 1)),
        [Ok(()), Err(UdpError::WouldBlock)]
    );
    host.wait(Duration::from_millis(1));
    assert_eq!(host.events(), [(1, Readiness::WRITABLE)]);
}

#[test]
fn fragments_reassemble_in_any_order() {
    crate::seeds::each(100, |seed| {
        both(|host, ends| {
            let (mut rng, id) = (fastrand::Rng::with_seed(seed), bound(host, ends, 1 << 20));
            let mut expected =
                [rng.usize(1500..=65_507), 65_507].map(|len| pattern(len as i64, len));
            let mut frames = Vec::new();
            for (name, data) in (0..).zip(&expected) {
                let (whole, size) = (ends.datagram(data), 8 * rng.usize(69..180));
                let parts = whole.chunks(size).zip((0..).step_by(size));
                frames.extend(
                    parts.map(|(part, at)| ends.fragment(name, at, at + size < whole.len(), part)),
                );
            }
            rng.shuffle(&mut frames);
            frames.insert(1, frames[0].clone());
            frames.iter().for_each(|frame| host.receive(frame));
            let mut received = drain(host, id);
            received.sort();
            expected.sort();
            assert!(received == expected);
        });
    });
}

/// RFC 5722 section 4, RFC 8200 section 4.5.
#[test]
fn fragments_that_overlap_or_linger_are_dropped() {
    both(|host, ends| {
        let (id, whole) = (bound(host, ends, 1 << 20), ends.datagram(&[1; 40]));
        let part = |name, start, end| ends.fragment(name, start, end < 48, &whole[start..end]);
        for frame in [
            part(1, 0, 16),
            part(1, 8, 24),
            part(1, 16, 48),
            part(2, 0, 16),
            part(3, 0, 13),
        ] {
            host.receive(&frame);
        }
        host.receive(&ends.fragment(4, 65_528, false, &[0; 8]));
        host.wait(Duration::from_secs(30));
        assert_eq!(host.in_use(), 0);
        host.receive(&part(2, 16, 48));
        host.wait(Duration::from_secs(30));
        let counters = host.stack.counters();
        assert_eq!(
            (
                drain(host, id).len(),
                counters.fragments_dropped,
                counters.malformed
            ),
            (0, 5, 2)
        );
    });
}

/// The length and the segment size of each coalesced read into `room` bytes, and all the bytes.
fn drain_trains(host: &mut Host, id: UdpId, room: usize) -> (Vec<(usize, u16)>, Vec<u8>) {
    let (mut trains, mut all, mut bytes) = (Vec::new(), Vec::new(), vec![0; room]);
    loop {
        let (front, back) = bytes.split_at_mut(room / 3);
        let into = &mut [front, back].map(IoSliceMut::new);
        let [seen, taken] = [RecvMode::Peek, RecvMode::Consume]
            .map(|mode| host.stack.udp_recv_coalesced(id, into, mode));
        assert_eq!(seen, taken);
        let Some(train) = taken else {
            return (trains, all);
        };
        trains.push((train.len, train.segment_size));
        all.extend(&bytes[..train.len]);
    }
}

#[test]
fn a_train_ends_at_another_size_or_a_limit() {
    type Case = (&'static [usize], usize, &'static [(usize, u16)]);
    const CASES: [Case; 6] = [
        (&[100, 100, 40, 40], 1000, &[(240, 100), (40, 0)]),
        (&[100, 200, 200], 1000, &[(100, 0), (400, 200)]),
        (&[100, 0, 0], 1000, &[(100, 0), (0, 0), (0, 0)]),
        (&[100; 3], 299, &[(200, 100), (100, 0)]),
        (&[10; 66], 1000, &[(640, 10), (20, 10)]),
        (&[1400; 48], 99_999, &[(64_400, 1400), (2800, 1400)]),
    ];
    both(|host, ends| {
        let id = bound(host, ends, 1 << 20);
        for (sizes, room, trains) in CASES {
            let mut sent = Vec::new();
            for &size in sizes {
                let payload = pattern(sent.len() as i64, size);
                host.receive(&ends.udp(&payload));
                sent.extend(payload);
            }
            assert_eq!(drain_trains(host, id, room), (trains.to_vec(), sent));
        }
    });
}

#[test]
fn a_train_has_one_sender_class_and_time() {
    both(|host, ends| {
        let (id, mut other_peer) = (bound(host, ends, 10_000), ends);
        other_peer.peer.set_port(9);
        host.receive(&other_peer.udp(b"a"));
        host.receive(&ends.udp(b"b"));
        let marked = ends.ip(17, 3, &ends.datagram(b"c"));
        host.receive(&marked);
        host.wait(Duration::from_millis(2));
        host.receive(&marked);
        assert_eq!(drain_trains(host, id, 100).0, [(1, 0); 4]);
    });
}
