//! Floods stay inside the limits that docs/stack.md states.

use std::io::IoSliceMut;
use std::time::Duration;

use xlio_netstack::*;
use xlio_ring::memory::MemoryOptions;

use crate::frames::{Ends, Host, PATH, pattern};
use crate::segment::Wire;
use crate::udp::{bound, drain};

fn import(host: &mut Host, wire: &Wire, window: u32) -> TcpId {
    let mut snapshot = TcpSnapshot::new(wire.ends.ours, wire.ends.peer, wire.ours, wire.theirs);
    (snapshot.sack, snapshot.window_scale, snapshot.rcv_wnd) = (true, Some((7, 7)), window);
    let mut options = TcpOptions::default();
    options.recv_buffer = window;
    host.stack
        .tcp_import(host.now, &snapshot, PATH, &options, 1)
        .unwrap()
}

#[test]
fn syns_take_no_more_than_the_backlog_and_keep_nobody_out() {
    let (mut host, mut wire) = (Host::default(), Wire::new(false));
    let listener = host
        .stack
        .tcp_listen(wire.ends.ours, 100, PATH, &TcpOptions::default(), 1)
        .unwrap();
    for port in 1..=20_000 {
        wire.ends.peer.set_port(port);
        host.receive(&wire.build("S -1 mss=1460"));
        wire.read(&host.sent()[0]);
    }
    assert_eq!((host.stack.connections(), host.in_use()), (100, 0));
    host.receive(&wire.build(". 0 ack=0"));
    assert_eq!(
        host.stack.tcp_accept(listener, 2).unwrap().1,
        wire.ends.peer
    );
    host.wait(Duration::from_secs(64));
    assert_eq!(host.stack.connections(), 1);
}

#[test]
fn time_wait_holds_a_bounded_number_of_released_connections() {
    let (mut host, mut wire) = (Host::default(), Wire::new(false));
    for port in 1..=33_000 {
        wire.ends.peer.set_port(port);
        let id = import(&mut host, &wire, 1000);
        host.stack.tcp(id).release(host.now, false);
        host.sent();
        host.receive(&wire.build("F. 0 ack=1"));
        assert_eq!(host.sent().len(), 1, "the last ACK");
    }
    assert_eq!(host.stack.connections(), 32_768);
    host.wait(Duration::from_secs(61));
    assert_eq!(host.stack.connections(), 0);
}

#[test]
fn fragments_are_held_for_64_packets_at_most() {
    for (size, count) in [(8, 200), (520, 120), (1480, 44)] {
        let (mut host, ends) = (Host::default(), Ends::new(false));
        let id = bound(&mut host, ends, 1 << 20);
        for name in 0..200 {
            (1..count).for_each(|part| {
                host.receive(&ends.fragment(name, part * size, true, &vec![0; size]))
            });
            assert!(host.in_use() <= 64 * 128 * 2048);
        }
        let whole = ends.datagram(&[5; 100]);
        host.receive(&ends.fragment(999, 0, true, &whole[..64]));
        host.receive(&ends.fragment(999, 64, false, &whole[64..]));
        assert_eq!(drain(&mut host, id), [[5; 100]]);
        host.wait(Duration::from_secs(30));
        assert_eq!(host.in_use(), 0);
    }
}

#[test]
fn scattered_bytes_pin_few_blocks() {
    let (mut host, wire) = (Host::default(), Wire::new(false));
    let id = import(&mut host, &wire, 1 << 20);
    let byte = |host: &mut Host, at: i64| {
        host.receive(&wire.build(&format!(". {at}:{}", at + 1)));
        host.sent();
    };
    (0..5000).for_each(|at| byte(&mut host, 100_000 + 2 * at));
    assert_eq!(host.in_use(), 256 * 256, "256 runs of one small block");
    // Closing gaps one by one must not leave a block behind for each.
    host.stack.tcp(id).remove();
    let id = import(&mut host, &wire, 1 << 20);
    (0..10_000).for_each(|at| byte(&mut host, at ^ 1));
    assert!(host.in_use() < 20_000, "{}", host.in_use());
    let mut bytes = vec![0; 20_000];
    let len = host
        .stack
        .tcp_recv(
            host.now,
            id,
            &mut [IoSliceMut::new(&mut bytes)],
            RecvMode::Consume,
        )
        .unwrap();
    assert!(bytes[..len] == pattern(0, 10_000));
}

#[test]
fn no_mix_of_sizes_pins_more_than_eight_times_the_window() {
    for sizes in [
        [1, 1],
        [1, 512],
        [1, 64],
        [2100, 1],
        [4096, 1],
        [17_500, 1],
        [8200, 513],
    ] {
        let (mut host, wire, mut at) = (Host::default(), Wire::new(true), 0);
        let id = import(&mut host, &wire, 100_000);
        for size in sizes.into_iter().cycle().take(4000) {
            host.receive(&wire.build(&format!(". {at}:{}", at + size)));
            host.sent();
            at = (at + size).min(200_000);
        }
        let unread = host.stack.tcp_info(host.now, id).unwrap().unread as usize;
        assert!(
            unread <= 125_128 && host.in_use() <= 8 * unread,
            "{sizes:?}: {unread} in {}",
            host.in_use()
        );
    }
}

#[test]
fn unread_connections_leave_the_ring_room_to_receive() {
    let mut ring = MemoryOptions::default();
    ring.pool_limit = 2 << 20;
    let (mut host, mut wire) = (Host::new(&ring), Wire::new(false));
    let mut last = None;
    for port in 1..=8 {
        wire.ends.peer.set_port(port);
        last = Some(import(&mut host, &wire, 1 << 20));
        for at in (0..1_000_000).step_by(50_000) {
            host.receive(&wire.build(&format!(". {at}:{}", at + 50_000)));
            host.sent();
        }
    }
    assert_eq!(host.stack.counters().frames_in, 160);
    assert!(host.stack.counters().no_memory > 0);
    assert!(
        host.stack
            .tcp_readiness(last.unwrap())
            .contains(Readiness::READABLE)
    );
}

#[test]
fn a_writer_that_fills_the_pool_is_not_called_writable() {
    let mut ring = MemoryOptions::default();
    ring.pool_limit = 4 << 20;
    let (mut host, ends, mut options) = (Host::new(&ring), Ends::new(false), TcpOptions::default());
    options.send_buffer = 64 << 20;
    let (stack, now) = (&mut host.stack, host.now);
    let snapshot = TcpSnapshot::new(ends.ours, ends.peer, 0, 0);
    let id = stack.tcp_import(now, &snapshot, PATH, &options, 1).unwrap();
    let mut queued = 0;
    while stack.tcp_readiness(id).contains(Readiness::WRITABLE) {
        let data = [std::io::IoSlice::new(&[0; 512])];
        queued += stack.tcp_send(now, id, &data, false).unwrap();
    }
    assert!((2 << 20..4 << 20).contains(&queued), "{queued}");
}
