//! Which frames a ring takes, and which the kernel keeps.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use etherparse::{Icmpv4Type, Icmpv6Type, icmpv4};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use socket2::SockRef;
use xlio_ring::{AnyRing, Backend, Flow, Ring, RingOptions, XdpAttachment, XdpMode};

use crate::kernel_peer::{is_readable, set_option};
use crate::link::{FAR, GHOST, IFINDEX, NEAR, ip, settle};
use crate::support::*;
use crate::{Kind, Rig};

pub fn only_steered_flows_arrive(rig: Rig) {
    let mut ring = rig.near();
    let exclusive = ring.capabilities().exclusive;
    assert_eq!(exclusive, !matches!(rig.kind, Kind::Shared | Kind::Classic));
    for ipv6 in [false, true] {
        let (local, remote) = (at(NEAR, ipv6, 7), at(FAR, ipv6, 8));
        let own = kernel_socket(local);
        let [peer, stranger] =
            [8, 9].map(|port| rig.link.far(|| kernel_socket(at(FAR, ipv6, port))));
        let flow = udp_flow(local, Some(remote));
        ring.steer(&flow).unwrap();
        ring.steer(&tcp_flow(local, at(FAR, ipv6, 9))).unwrap();

        peer.send_to(b"other port", at(NEAR, ipv6, 6)).unwrap();
        peer.send_to(b"other address", at(GHOST, ipv6, 7)).unwrap();
        stranger.send_to(b"other source", local).unwrap();
        assert_eq!(read(&own), b"other source");
        peer.send_to(b"steered", local).unwrap();
        expect_payloads(&mut ring, &[b"steered"]);
        if !exclusive {
            assert_eq!(read(&own), b"steered");
        }
        ring.unsteer(&flow).unwrap();
        peer.send_to(b"given back", local).unwrap();
        assert_eq!(read(&own), b"given back");
        assert!(poll(&mut ring).is_empty());
    }
    for (local, remote) in [
        ("0.0.0.0:1", "198.18.0.2:1"),
        ("[::ffff:198.18.0.1]:1", "[fd00::2]:1"),
        ("198.18.0.1:1", "[fd00::2]:1"),
    ] {
        let flow = tcp_flow(local.parse().unwrap(), remote.parse().unwrap());
        assert_eq!(
            ring.steer(&flow).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
}

pub fn a_change_of_steering_neither_loses_nor_repeats(rig: Rig) {
    change_steering_under_load(&rig, rig.near(), set_steered);
}

pub fn a_change_of_native_steering_neither_loses_nor_repeats(rig: Rig) {
    let ring = rig.open(&native_options(&rig));
    assert_eq!(ring.xdp_mode(), Some(XdpMode::Native));
    change_steering_under_load(&rig, ring, set_steered);
}

pub fn a_change_of_split_native_steering_neither_loses_nor_repeats(rig: Rig) {
    let (parts, mut steering) = AnyRing::open_split(&native_options(&rig)).unwrap();
    // SAFETY: the parts have no other user.
    let assemble = || unsafe { AnyRing::from_parts(parts, &rig.options(IFINDEX[0])) };
    let ring = without(&[BPF, NET_ADMIN, SYS_ADMIN], assemble).unwrap();
    assert_eq!(ring.xdp_mode(), Some(XdpMode::Native));
    change_steering_under_load(&rig, ring, |ring, flow, is_steered| match is_steered {
        true => steering.steer(flow).unwrap(),
        false => {
            steering.unsteer(flow).unwrap();
            ring.finish_unsteering(flow);
        }
    });
}

/// Pins the thread to the `nth` of its CPUs, if it has so many.
fn stay_on_cpu(nth: usize) {
    let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
    if let Some(cpu) = (0..CpuSet::MAX_CPU)
        .filter(|&it| allowed.is_set(it))
        .nth(nth)
    {
        one.set(cpu);
        sched_setaffinity(None, &one).unwrap();
    }
}

fn set_steered(ring: &mut AnyRing, flow: &Flow, is_steered: bool) {
    match is_steered {
        true => ring.steer(flow).unwrap(),
        false => ring.unsteer(flow).unwrap(),
    }
}

/// A ring never chooses native mode on veth, but it takes over a program that is attached in that mode.
fn native_options(rig: &Rig) -> RingOptions {
    const PROG_LOAD: u32 = 5;
    const LINK_CREATE: u32 = 28;
    const PROG_TYPE_XDP: u64 = 6;
    const ATTACH_XDP: u64 = 37;
    const DRV_MODE: u64 = 1 << 2;
    let pair = |low: u64, high: u64| low | high << 32;
    let bpf = |command: u32, attributes: &[u64]| {
        // SAFETY: the attributes' pointers outlive the call, and the result is a new descriptor.
        unsafe {
            let fd = libc::syscall(
                libc::SYS_bpf,
                command,
                attributes.as_ptr(),
                size_of_val(attributes),
            );
            assert!(fd >= 0, "{}", std::io::Error::last_os_error());
            OwnedFd::from_raw_fd(fd as i32)
        }
    };
    // r0 = XDP_PASS; exit
    let code = [pair(0xb7, 2), 0x95];
    // `union bpf_attr`, up to the expected attach type.
    let mut load = [0; 9];
    load[..3].copy_from_slice(&[
        pair(PROG_TYPE_XDP, 2),
        code.as_ptr() as u64,
        c"".as_ptr() as u64,
    ]);
    load[8] = pair(0, ATTACH_XDP);
    let program = bpf(PROG_LOAD, &load);
    let target = pair(program.as_raw_fd() as u64, IFINDEX[0].into());
    let link = bpf(LINK_CREATE, &[target, pair(ATTACH_XDP, DRV_MODE)]);
    let mut options = rig.options(IFINDEX[0]);
    options.xdp_attachment = Some(XdpAttachment::from_link(link, IFINDEX[0]).unwrap());
    options
}

/// As a socket that is handed back, it ignores what reaches the ring after the last look.
fn change_steering_under_load(
    rig: &Rig,
    mut ring: AnyRing,
    mut set_steered: impl FnMut(&mut AnyRing, &Flow, bool),
) {
    const COUNT: u32 = 20_000;
    /// So many fit the kernel's socket buffer.
    const WINDOW: u32 = 64;
    let flow = udp_flow(at(NEAR, false, 7), None);
    let own = kernel_socket(flow.local);
    own.set_nonblocking(true).unwrap();
    let peer = rig.link.far(|| kernel_socket(at(FAR, false, 8)));
    // In native mode, veth cuts a batch up and receives it in one long poll.
    let batch = match ring.xdp_mode() {
        Some(XdpMode::Native) => 32,
        _ => 1,
    };
    assert!(set_option(&peer, libc::SOL_UDP, libc::UDP_SEGMENT, &4));
    let (mut arrivals, mut bytes) = (vec![0; COUNT as usize], [0; 4]);
    let highest = AtomicU32::new(0);
    let mut note = |bytes: &[u8]| {
        let number = u32::from_ne_bytes(bytes.try_into().unwrap());
        arrivals[number as usize] += 1;
        highest.fetch_max(number, SeqCst);
    };
    set_steered(&mut ring, &flow, true);
    std::thread::scope(|scope| {
        let sender = scope.spawn(|| {
            // Frames are received on their sender's CPU, and only another's can meet a change.
            stay_on_cpu(1);
            for first in (0..COUNT).step_by(batch as usize) {
                until(|| first <= highest.load(SeqCst) + WINDOW);
                let numbers = Vec::from_iter((first..first + batch).flat_map(u32::to_ne_bytes));
                peer.send_to(&numbers, flow.local).unwrap();
            }
        });
        until(|| ring.arm().is_none());
        stay_on_cpu(0);
        let mut is_last_round = false;
        while !is_last_round {
            is_last_round = sender.is_finished();
            set_steered(&mut ring, &flow, false);
            std::iter::repeat_with(|| poll(&mut ring))
                .take_while(|frames| !frames.is_empty())
                .flatten()
                // `payload` would refuse the checksum, which veth leaves unfinished.
                .for_each(|frame| note(&frame.bytes[frame.bytes.len() - 4..]));
            while own.recv(&mut bytes).is_ok() {
                note(&bytes);
            }
            std::thread::yield_now();
            assert!(poll(&mut ring).is_empty(), "a frame came after `unsteer`");
            set_steered(&mut ring, &flow, true);
        }
    });
    let wrong = Vec::from_iter(arrivals.iter().enumerate().filter(|it| *it.1 != 1));
    assert!(
        wrong.is_empty(),
        "numbers, and how often they came: {wrong:?}"
    );
}

pub fn other_hosts_and_vlans_are_left_alone(rig: Rig) {
    let (mut far, mut ring) = (rig.far(), rig.near());
    let (local, remote) = (at(NEAR, false, 7), at(FAR, false, 8));
    ring.steer(&udp_flow(local, None)).unwrap();
    ring.steer(&udp_flow(remote, None)).unwrap();
    send(&mut ring, &udp(local, remote, b"outgoing"));

    let frame = udp(remote, local, b"not ours");
    send(&mut far, &[&[2, 0, 0, 0, 0, 9], &frame[6..]].concat());
    send(
        &mut far,
        &[&frame[..12], &[0x81, 0, 0, 5], &frame[12..]].concat(),
    );
    (14..38).for_each(|len| send(&mut far, &frame[..len]));
    send(&mut far, &udp(remote, local, b"ours"));
    expect_payloads(&mut ring, &[b"ours"]);
}

pub fn ip_options_are_skipped(rig: Rig) {
    let mut ring = rig.near();
    for ipv6 in [false, true] {
        let local = at(NEAR, ipv6, 7);
        let peer = rig.link.far(|| kernel_socket(at(FAR, ipv6, 8)));
        ring.steer(&udp_flow(local, None)).unwrap();
        let padding = [0u8, 0, 1, 4, 0, 0, 0, 0];
        assert!(match ipv6 {
            true => [libc::IPV6_HOPOPTS, libc::IPV6_DSTOPTS]
                .iter()
                .all(|&name| set_option(&peer, libc::SOL_IPV6, name, &padding)),
            false => set_option(&peer, libc::SOL_IP, libc::IP_OPTIONS, &[1u8; 8]),
        });
        peer.send_to(b"behind options", local).unwrap();
        expect_payloads(&mut ring, &[b"behind options"]);
    }
}

pub fn icmp_errors_follow_their_flow(rig: Rig) {
    let (mut far, mut ring) = (rig.far(), rig.near());
    for ipv6 in [false, true] {
        // The error comes from a router, not from the flow's other end.
        let (local, remote) = (at(GHOST, ipv6, 7), at(77, ipv6, 8));
        ring.steer(&tcp_flow(local, remote)).unwrap();
        let icmp = |error: bool, about| {
            let (mut frame, quote) = (Vec::new(), &tcp(local, about, 1, 1, &[])[14..]);
            let ip = network(at(FAR, ipv6, 0).ip(), local.ip());
            let too_big = icmpv4::DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: 1300 };
            match (ipv6, error) {
                (false, true) => ip
                    .icmpv4(Icmpv4Type::DestinationUnreachable(too_big))
                    .write(&mut frame, quote),
                (true, true) => ip
                    .icmpv6(Icmpv6Type::PacketTooBig { mtu: 1300 })
                    .write(&mut frame, quote),
                (false, false) => ip.icmpv4_echo_request(1, 1).write(&mut frame, quote),
                (true, false) => ip.icmpv6_echo_request(1, 1).write(&mut frame, quote),
            }
            .unwrap();
            frame
        };
        send(&mut far, &icmp(false, remote));
        // A classic filter and an adapter let all errors in.
        if rig.kind != Kind::Classic && !rig.is_mlx5() {
            send(&mut far, &icmp(true, at(77, ipv6, 9)));
        }
        send(&mut far, &icmp(true, remote));
        assert_eq!(expect(&mut ring, 1)[0].bytes, icmp(true, remote));
    }
}

pub fn fragments_go_where_promised(rig: Rig) {
    let mut ring = rig.near();
    for ipv6 in [false, true] {
        let local = at(NEAR, ipv6, 7);
        let (own, peer) = (
            kernel_socket(local),
            rig.link.far(|| kernel_socket(at(FAR, ipv6, 8))),
        );
        let flows = [7, 6].map(|port| udp_flow(at(NEAR, ipv6, port), None));
        flows.iter().for_each(|flow| ring.steer(flow).unwrap());
        let copies = if ring.capabilities().exclusive { 0 } else { 3 };
        // The address keeps its fragments until its last flow is gone.
        for (flow, count) in [(flows[1], copies), (flows[0], 0)] {
            ring.unsteer(&flow).unwrap();
            peer.send_to(&noise(4000), local).unwrap();
            // An adapter may give the ring the first fragment, which it then passes on.
            until(|| {
                !rig.is_mlx5() || poll(&mut ring).is_empty() && is_readable(own.as_raw_fd(), 0)
            });
            assert_eq!(read(&own), noise(4000));
            expect(&mut ring, count);
        }
    }
}

pub fn multicast_and_broadcast_stay_with_the_kernel(rig: Rig) {
    let mut ring = rig.near();
    for group in ["239.1.2.3", "ff05::123", "198.18.0.255", "255.255.255.255"] {
        let group = SocketAddr::new(group.parse().unwrap(), 7);
        let steered = ring.steer(&udp_flow(group, None));
        if rig.is_xdp() {
            assert_eq!(steered.unwrap_err().kind(), ErrorKind::Unsupported);
        } else {
            steered.unwrap();
        }
        let own = kernel_socket(group);
        match group.ip() {
            IpAddr::V4(ip) if ip.is_multicast() => {
                own.join_multicast_v4(&ip, &[198, 18, 0, 1].into()).unwrap()
            }
            IpAddr::V6(ip) => own.join_multicast_v6(&ip, IFINDEX[0]).unwrap(),
            IpAddr::V4(_) => {}
        }
        let peer = rig.link.far(|| kernel_socket(at(FAR, group.is_ipv6(), 8)));
        peer.set_broadcast(true).unwrap();
        SockRef::from(&peer).bind_device(Some(b"far")).unwrap();
        for (payload, frames) in [(noise(100), 1), (noise(4000), 3)] {
            peer.send_to(&payload, group).unwrap();
            assert_eq!(read(&own), payload);
            expect(&mut ring, if rig.is_xdp() { 0 } else { frames });
        }
    }
}

pub fn ten_thousand_flows(rig: Rig) {
    let (mut far, mut ring) = (rig.far(), rig.near());
    // Little room for classic filters. Where the file is not this namespace's own, it is not there.
    let _ = std::fs::write("/proc/sys/net/core/optmem_max", "20480");
    // A server's flows, a client's, and ones with no port in common.
    let shapes: [fn(u16) -> (u16, u16); 3] = [
        |n| (80, 20_000 + n),
        |n| (20_000 + n, 80),
        |n| (20_000 + n, 40_000 + n),
    ];
    for shape in shapes {
        let flow = |n: u16| {
            let ((local, remote), ipv6) = (shape(n), n % 2 == 1);
            tcp_flow(at(GHOST, ipv6, local), at(FAR, ipv6, remote))
        };
        let frame = |n| {
            tcp(
                flow(n).remote.unwrap(),
                flow(n).local,
                1,
                1,
                &n.to_be_bytes(),
            )
        };
        let mut check = |ring: &mut AnyRing, gone: Option<u16>, n: u16| {
            gone.into_iter()
                .chain([n])
                .for_each(|n| send(&mut far, &frame(n)));
            expect_payloads(ring, &[&n.to_be_bytes()]);
        };
        for n in 0..10_000 {
            ring.steer(&flow(n)).unwrap();
            if n < 50 || n % 500 == 0 {
                check(&mut ring, None, n);
                check(&mut ring, None, n / 2);
            }
        }
        for n in (1..10_000).rev() {
            ring.unsteer(&flow(n)).unwrap();
            if n < 50 || n % 500 == 0 {
                check(
                    &mut ring,
                    (n <= 4 || rig.kind != Kind::Classic).then_some(n),
                    n - 1,
                );
            }
        }
        ring.unsteer(&flow(0)).unwrap();
    }
}

pub fn a_packet_ring_works_beside_it(rig: Rig) {
    let mut options = rig.options(IFINDEX[0]);
    let first = rig.open(&options);
    options.backend = rig.is_mlx5().then_some(Backend::Packet);
    let mut rings = [first, rig.open(&options)];
    assert_eq!(rings[1].backend(), Backend::Packet);
    let peer = rig.link.far(|| kernel_socket(at(FAR, false, 8)));
    for (port, ring) in (1..).zip(&mut rings) {
        ring.steer(&udp_flow(at(NEAR, false, port), None)).unwrap();
    }
    peer.send_to(b"first", at(NEAR, false, 1)).unwrap();
    peer.send_to(b"second", at(NEAR, false, 2)).unwrap();
    expect_payloads(&mut rings[0], &[b"first"]);
    expect_payloads(&mut rings[1], &[b"second"]);
}

pub fn a_stacked_device_has_its_own_frames(rig: Rig) {
    ip("link add link near name upper index 20 address 02:00:00:00:00:04 up type macvlan");
    settle("upper");
    rig.link
        .far(|| ip("neigh add 198.18.0.4 lladdr 02:00:00:00:00:04 dev far"));
    let (local, remote) = (at(4, false, 7), at(FAR, false, 8));
    let fastest = AnyRing::open(&xlio_ring::RingOptions::new(20)).unwrap();
    assert_eq!(fastest.backend(), Backend::Packet);
    let [mut lower, mut upper] = [IFINDEX[0], 20].map(|index| rig.open(&rig.options(index)));
    lower.steer(&udp_flow(local, None)).unwrap();
    upper.steer(&udp_flow(local, None)).unwrap();

    let peer = rig.link.far(|| kernel_socket(remote));
    peer.send_to(b"ping", local).unwrap();
    expect_payloads(&mut upper, &[b"ping"]);
    assert!(poll(&mut lower).is_empty());
    queue_offloaded(&mut upper, &udp(local, remote, b"pong"), 0);
    upper.flush();
    assert_eq!(read(&peer), b"pong");
}
