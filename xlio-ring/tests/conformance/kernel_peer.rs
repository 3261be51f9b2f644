//! A ring talking to ordinary sockets, on a veth whose offloads are on.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::AsRawFd;

use etherparse::TcpOptionElement::MaximumSegmentSize;
use xlio_ring::{AnyRing, Ring, TxError, TxFrame};

use crate::Rig;
use crate::link::{FAR, GHOST, IFINDEX, NEAR, batch, ip};
use crate::support::*;

pub fn udp_both_ways(rig: Rig) {
    let mut ring = rig.near();
    for ipv6 in [false, true] {
        let (local, remote) = (at(NEAR, ipv6, 7), at(FAR, ipv6, 8));
        let peer = rig.link.far(|| kernel_socket(remote));
        ring.steer(&udp_flow(local, None)).unwrap();
        for payload in [0, 1, 300, 1451].map(noise) {
            peer.send_to(&payload, local).unwrap();
            expect_payloads(&mut ring, &[&payload]);
            queue_offloaded(&mut ring, &udp(local, remote, &payload), 0);
            ring.flush();
            assert_eq!(read(&peer), payload);
        }
    }
    send(
        &mut ring,
        &udp(at(NEAR, false, 7), at(FAR, false, 8), &noise(3000)),
    );
    let stats = ring.stats();
    assert_eq!((stats.rx_frames, stats.rx_drops), (8, 0));
    assert_eq!(
        (stats.tx_frames, stats.tx_drops),
        (8, 1),
        "the last exceeds the MTU"
    );

    let mut damaged = udp(at(FAR, false, 8), at(NEAR, false, 7), b"intact");
    damaged[44] ^= 1;
    send(&mut rig.far(), &damaged);
    assert!(!expect(&mut ring, 1)[0].checksum_ok);
}

pub fn tcp_with_offloads_both_ways(rig: Rig) {
    let mut ring = rig.near();
    for ipv6 in [false, true] {
        let (local, remote) = (at(GHOST, ipv6, 7), at(FAR, ipv6, 8));
        let listener = rig.link.far(|| TcpListener::bind(remote).unwrap());
        ring.steer(&tcp_flow(local, remote)).unwrap();

        let mut syn = Vec::new();
        let builder = network(local.ip(), remote.ip()).tcp(7, 8, 0, 0xffff).syn();
        builder
            .options(&[MaximumSegmentSize(1400)])
            .unwrap()
            .write(&mut syn, &[])
            .unwrap();
        send(&mut ring, &syn);
        let first = expect(&mut ring, 1)[0]
            .tcp()
            .sequence_number
            .wrapping_add(1);
        let request = noise(40_000);
        queue_offloaded(&mut ring, &tcp(local, remote, 1, first, &request), 1400);
        ring.flush();

        let (mut stream, _) = listener.accept().unwrap();
        stream.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        let mut bytes = vec![0; request.len()];
        stream.read_exact(&mut bytes).unwrap();
        assert!(bytes == request);

        let response = noise(2 << 20);
        let copy = response.clone();
        let writer = std::thread::spawn(move || stream.write_all(&copy).map(|()| stream));
        let (mut arrived, mut largest) = (Vec::<u8>::new(), 0);
        // Two processors send, so segments may pass each other. Without SACK, Linux is slow to repeat them.
        let mut early = BTreeMap::new();
        until(|| {
            for frame in poll(&mut ring) {
                let payload = frame.payload();
                let offset = frame.tcp().sequence_number.wrapping_sub(first) as usize;
                early.insert(offset, payload.to_vec());
                while let Some(next) = early.first_entry().filter(|it| *it.key() <= arrived.len()) {
                    let (offset, bytes) = next.remove_entry();
                    arrived.extend(bytes.get(arrived.len() - offset..).unwrap_or_default());
                }
                largest = largest.max(payload.len());
                assert!(rig.is_xdp() || payload.len() <= 1400 || frame.segment_size == 1400);
                send(
                    &mut ring,
                    &tcp(
                        local,
                        remote,
                        40_001,
                        first.wrapping_add(arrived.len() as u32),
                        &[],
                    ),
                );
            }
            arrived.len() == response.len()
        });
        assert!(arrived == response);
        assert!(
            largest > 4096 || rig.is_mlx5(),
            "no frame was coalesced: {largest}"
        );
        let stream = writer.join().unwrap().unwrap();
        ring.unsteer(&tcp_flow(local, remote)).unwrap();
        drop(stream);
        while !poll(&mut ring).is_empty() {}
    }
    assert_eq!(ring.stats().rx_drops, 0);
}

fn steered(rig: &Rig, mut near: AnyRing) -> (AnyRing, impl FnMut(&[u8]) + use<>) {
    let (from, to) = (at(FAR, false, 1), at(GHOST, false, 2));
    near.steer(&tcp_flow(to, from)).unwrap();
    let mut far = rig.far();
    (near, move |payload: &[u8]| {
        queue_offloaded(&mut far, &tcp(from, to, 1, 1, payload), 1400);
        far.flush();
    })
}

pub fn bursts_are_not_dropped(rig: Rig) {
    let (mut ring, mut send) = steered(&rig, rig.near());
    // Four queues share the memory that one has alone.
    let share = if rig.kind == crate::Kind::XdpQueues {
        4
    } else {
        1
    };
    let window = if rig.has_buffers() { 65 } else { 2 };
    for (len, count) in [
        (64, 2000 / share),
        (1400, 2000 / share),
        (65_000, window / share),
    ] {
        let payload = noise(len);
        (0..count).for_each(|_| send(&payload));
        assert!(
            expect(&mut ring, count)
                .iter()
                .all(|frame| frame.payload() == payload)
        );
        // Lent memory returns to the device with the next frame.
        send(b"");
        expect(&mut ring, 1);
    }
    assert_eq!(ring.stats().rx_drops, 0);
}

pub fn overflow_is_counted_and_passes(rig: Rig) {
    let (mut ring, mut send) = steered(&rig, rig.near());
    let mut total = 0;
    for (len, count) in [(64, 3000), (65_000, 400)] {
        let (payload, drops) = (noise(len), ring.stats().rx_drops);
        (0..count).for_each(|_| send(&payload));
        total += count;
        until(|| {
            assert!(
                poll(&mut ring)
                    .iter()
                    .all(|frame| frame.payload() == payload)
            );
            let stats = ring.stats();
            stats.rx_frames + stats.rx_drops == total
        });
        assert!(ring.stats().rx_drops > drops);
    }
    let payload = noise(30_000);
    send(&payload);
    expect_payloads(&mut ring, &[&payload]);
}

pub fn an_empty_pool_drops_and_recovers(rig: Rig) {
    let mut options = rig.options(IFINDEX[0]);
    options.pool_limit = xlio_ring::Pool::MAX_BLOCK;
    let (mut ring, mut send) = steered(&rig, rig.open(&options));
    let all = ring.pool_mut().alloc(usize::MAX).unwrap();
    [10, 1000, 30_000]
        .map(noise)
        .iter()
        .for_each(|payload| send(payload));
    until(|| {
        assert!(poll(&mut ring).is_empty());
        ring.stats().rx_drops == 3
    });
    ring.pool_mut().release(all);
    let payload = noise(31_000);
    send(&payload);
    expect_payloads(&mut ring, &[&payload]);
}

pub fn is_readable(fd: i32, milliseconds: i32) -> bool {
    let mut entry = libc::pollfd {
        fd,
        events: libc::POLLIN,
        revents: 0,
    };
    // SAFETY: one entry.
    unsafe { libc::poll(&mut entry, 1, milliseconds) == 1 }
}

pub fn sleep_ends_with_a_frame(rig: Rig) {
    let mut ring = rig.near();
    let local = at(NEAR, false, 7);
    ring.steer(&udp_flow(local, None)).unwrap();
    // Many sources, to reach every queue.
    for port in 100..132 {
        let peer = rig.link.far(|| kernel_socket(at(FAR, false, port)));
        let fd = ring.arm().unwrap();
        assert!(!is_readable(fd, 0));
        let waker = std::thread::spawn(move || peer.send_to(b"wake", local).unwrap());
        assert!(is_readable(fd, 10_000));
        assert_eq!(ring.arm(), None);
        expect_payloads(&mut ring, &[b"wake"]);
        waker.join().unwrap();
    }
}

pub fn set_option<T>(socket: &impl AsRawFd, level: i32, name: i32, value: &T) -> bool {
    let (start, len) = (std::ptr::from_ref(value).cast(), size_of::<T>() as u32);
    // SAFETY: the value is readable for its size.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, start, len) == 0 }
}

pub fn coalesced_datagrams_keep_their_bounds(rig: Rig) {
    let mut ring = rig.near();
    let local = at(NEAR, false, 7);
    let peer = rig.link.far(|| kernel_socket(at(FAR, false, 8)));
    ring.steer(&udp_flow(local, None)).unwrap();
    // The second batch is below the MTU, so nothing in its bytes tells it from one datagram.
    for (size, count) in [(1000u16, 5), (100, 10)] {
        assert!(set_option(
            &peer,
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            &i32::from(size)
        ));
        let payload = noise(usize::from(size) * count);
        peer.send_to(&payload, local).unwrap();
        let frame = expect(&mut ring, 1).remove(0);
        assert_eq!(
            (frame.segment_size, &frame.bytes[42..]),
            (size, &payload[..])
        );
    }
}

pub fn loopback_reaches_rings_and_sockets(rig: Rig) {
    let [mut a, mut b] = [(); 2].map(|()| rig.open(&rig.options(1)));
    for ip in ["127.0.0.1", "::1", "198.18.0.1", "fd00::1"] {
        let [ours, steered, plain] =
            [1, 2, 3].map(|port| SocketAddr::new(ip.parse().unwrap(), port));
        let socket = kernel_socket(plain);
        a.steer(&udp_flow(ours, None)).unwrap();
        b.steer(&udp_flow(steered, None)).unwrap();
        for payload in [0, 100, 65_000].map(noise) {
            for to in [steered, plain] {
                let mut frame = udp(ours, to, &payload);
                frame[..12].fill(0);
                queue_offloaded(&mut a, &frame, 0);
                a.flush();
            }
            expect_payloads(&mut b, &[&payload]);
            assert!(read(&socket) == payload);
            socket.send_to(&payload, ours).unwrap();
            expect_payloads(&mut a, &[&payload]);
        }
    }
}

pub fn jumbo_frames_both_ways(rig: Rig) {
    ip("link set near mtu 9000");
    rig.link.far(|| ip("link set far mtu 9000"));
    let mut ring = rig.near();
    let (local, remote) = (at(NEAR, false, 7), at(FAR, false, 8));
    let peer = rig.link.far(|| kernel_socket(remote));
    ring.steer(&udp_flow(local, None)).unwrap();
    // Across the end of a slot, and of a received and a sent chunk.
    for payload in (1900..2010)
        .chain(3790..3810)
        .chain(4050..4060)
        .chain([8972])
        .map(noise)
    {
        peer.send_to(&payload, local).unwrap();
        expect_payloads(&mut ring, &[&payload]);
        queue_offloaded(&mut ring, &udp(local, remote, &payload), 0);
        ring.flush();
        assert!(read(&peer) == payload);
    }
}

pub fn a_slow_link_pushes_back(rig: Rig) {
    ip("link set near mtu 9000");
    rig.link.far(|| ip("link set far mtu 9000"));
    batch(
        "tc",
        "qdisc add dev near root tbf rate 8bit burst 10k limit 50m",
    );
    let mut ring = rig.near();
    let head = &udp(at(NEAR, false, 7), at(FAR, false, 8), &noise(8000));
    let frame = TxFrame::new(head, &[], None);
    let queued = (0..5000)
        .take_while(|_| ring.transmit(&frame).is_ok())
        .count() as u64;
    assert_eq!(ring.transmit(&frame), Err(TxError::Full));
    assert_eq!(ring.arm(), None);

    batch("tc", "qdisc delete dev near root");
    until(|| poll(&mut ring).is_empty() && ring.arm().is_some());
    assert_eq!((ring.stats().tx_frames, ring.stats().tx_drops), (queued, 0));
}
