//! Snapshots, ids and the calls that lend memory.

use std::io::IoSlice;
use std::time::Duration;

use xlio_netstack::TcpState::*;
use xlio_netstack::*;
use xlio_ring::Ring;
use xlio_ring::memory::MemoryOptions;

use crate::frames::{Ends, Host, PATH, pattern};
use crate::segment::Wire;

fn snapshot() -> TcpSnapshot {
    let wire = Wire::new(false);
    let mut snapshot = TcpSnapshot::new(wire.ends.ours, wire.ends.peer, wire.ours, wire.theirs);
    snapshot.cwnd = 20_000;
    snapshot
}

fn import(host: &mut Host, snapshot: &TcpSnapshot) -> Result<TcpId, OpenError> {
    host.stack
        .tcp_import(host.now, snapshot, PATH, &TcpOptions::default(), 1)
}

#[test]
fn every_synchronized_state_comes_out_as_it_went_in() {
    // The state, bytes queued and sent, and whether a FIN was sent and received.
    let cases = [
        (Established, 100_000, 40_000, false, false),
        (CloseWait, 10, 0, false, true),
        (FinWait1, 10, 5, false, false),
        (FinWait1, 10, 10, true, false),
        (FinWait1, 0, 0, true, false),
        (FinWait2, 0, 0, true, false),
        (Closing, 10, 10, false, true),
        (LastAck, 10, 10, true, true),
        (TimeWait, 0, 0, true, true),
        (Closed, 0, 0, true, true),
        (Closed, 0, 0, false, false),
    ];
    for (state, queued, sent, fin_sent, fin_received) in cases {
        let mut given = snapshot();
        (given.local, given.remote) = (
            "[fe80::1%3]:80".parse().unwrap(),
            "[fe80::2%3]:81".parse().unwrap(),
        );
        (given.state, given.send_queue, given.sent) = (state, pattern(0, queued), sent);
        (given.fin_sent, given.fin_received, given.read_shutdown) =
            (fin_sent, fin_received, sent == 5);
        (given.recv_queue, given.error) = (
            pattern(3, 90_000),
            (state == Closed).then_some(TcpError::Reset),
        );
        (given.window_scale, given.timestamp, given.sack, given.ecn) =
            (Some((3, 9)), Some(77), true, true);
        given.rtt = Some((Duration::from_micros(33), Duration::from_micros(4)));
        let mut host = Host::default();
        let id = import(&mut host, &given).unwrap();
        assert!(
            host.stack.tcp_export(host.now, id) == Some(given),
            "{state:?}"
        );
        host.stack.tcp(id).remove();
        assert_eq!(
            (host.in_use(), host.sent().len(), host.events().len()),
            (0, 0, 0)
        );
    }
}

#[test]
fn a_refused_import_leaves_nothing_behind() {
    let faults: [fn(&mut TcpSnapshot); 8] = [
        |snapshot| snapshot.sent = 1,
        |snapshot| snapshot.state = SynSent,
        |snapshot| snapshot.state = CloseWait,
        |snapshot| snapshot.fin_sent = true,
        |snapshot| snapshot.window_scale = Some((15, 0)),
        |snapshot| snapshot.rcv_wup += 11,
        |snapshot| snapshot.remote = Ends::new(true).peer,
        |snapshot| snapshot.send_queue = vec![0; 2 << 20],
    ];
    let mut ring = MemoryOptions::default();
    ring.pool_limit = 1 << 20;
    let mut host = Host::new(&ring);
    for (index, fault) in faults.into_iter().enumerate() {
        let mut given = snapshot();
        given.recv_queue = vec![0; 10];
        fault(&mut given);
        assert_eq!(
            import(&mut host, &given),
            Err(if index == 7 {
                OpenError::NoMemory
            } else {
                OpenError::Invalid
            })
        );
        assert_eq!((host.in_use(), host.stack.connections()), (0, 0));
    }
}

#[test]
fn a_flow_has_one_live_owner_and_a_stale_id_names_nothing() {
    let mut host = Host::default();
    let first = import(&mut host, &snapshot()).unwrap();
    assert_eq!(import(&mut host, &snapshot()), Err(OpenError::AddressInUse));
    host.receive(&Wire::new(false).build("R 0"));
    let second = import(&mut host, &snapshot()).unwrap();
    host.stack.tcp(first).remove();
    host.receive(&Wire::new(false).build(". 0:10"));
    assert_eq!(host.events(), [(1, Readiness::READABLE)]);
    host.stack.tcp(second).remove();
    import(&mut host, &snapshot()).unwrap();
    assert_eq!(
        host.stack.tcp_send(host.now, second, &[], false),
        Err(TcpError::NotConnected)
    );
}

#[test]
fn the_exported_clock_is_never_behind_a_sent_timestamp() {
    let (mut host, mut given, mut wire) = (Host::default(), snapshot(), Wire::new(false));
    given.timestamp = Some(5);
    let (id, earlier) = (import(&mut host, &given).unwrap(), host.now);
    host.wait(Duration::from_millis(20));
    host.stack
        .tcp_send(host.now, id, &[IoSlice::new(&[0])], false)
        .unwrap();
    wire.read(&host.sent()[0]);
    assert_eq!(
        (
            wire.clock,
            host.stack.tcp_export(earlier, id).unwrap().timestamp
        ),
        (25, Some(25))
    );
}

/// RFC 6528 section 3.
#[test]
fn initial_sequence_numbers_follow_the_clock_and_hide_behind_the_flow() {
    let mut host = Host::default();
    let iss = |host: &mut Host, port| {
        let mut wire = Wire::new(false);
        wire.ends.peer.set_port(port);
        let id = host.stack.tcp_connect(
            host.now,
            wire.ends.ours,
            wire.ends.peer,
            PATH,
            &TcpOptions::default(),
            1,
        );
        wire.read(&host.sent()[0]);
        host.stack.tcp(id.unwrap()).remove();
        wire.ours
    };
    let (first, neighbour) = (iss(&mut host, 1), iss(&mut host, 2));
    host.wait(Duration::from_micros(64));
    assert_eq!(iss(&mut host, 1).wrapping_sub(first), 1000);
    assert!(first.abs_diff(neighbour) > 1 << 16);
    host.stack = NetStack::new(
        xlio_ring::memory::MemoryRing::new(&MemoryOptions::default()),
        StackOptions::new([8; 16]),
        host.now,
    );
    assert!(first.abs_diff(iss(&mut host, 1)) > 1 << 16);
}

#[test]
fn lent_bytes_are_never_copied() {
    let (mut host, wire, mut options) = (Host::default(), Wire::new(false), TcpOptions::default());
    options.zero_copy = true;
    let id = host
        .stack
        .tcp_import(host.now, &snapshot(), PATH, &options, 1)
        .unwrap();
    for text in [". 0:10", ". 10:20"] {
        host.receive(&wire.build(text));
    }
    for offset in [0, 10] {
        let buf = host.stack.tcp_recv_buf(host.now, id).unwrap().unwrap();
        assert_eq!(
            host.stack.ring().pool().bytes(buf.span()),
            pattern(offset, 10)
        );
        assert_eq!(
            host.stack.tcp_send_span(host.now, id, buf.span(), false),
            Ok(10)
        );
        host.stack.ring_mut().pool_mut().release(buf);
        assert_eq!(host.in_use(), 2 * 256, "only the two frames are held");
    }
    assert!({ wire }.read(&host.sent()[0]).starts_with("P. 0:20"));
    host.events();
    host.receive(&wire.build(". 20 ack=20"));
    assert_eq!(
        (host.events(), host.in_use()),
        (vec![(1, Readiness::ACKNOWLEDGED)], 0)
    );
}

#[test]
fn a_writer_without_memory_is_woken_when_another_frees_some() {
    let mut ring = MemoryOptions::default();
    ring.pool_limit = 1 << 20;
    let mut host = Host::new(&ring);
    let id = import(&mut host, &snapshot()).unwrap();
    let held: Vec<_> =
        std::iter::from_fn(|| host.stack.ring_mut().pool_mut().alloc(2048)).collect();
    assert_eq!(
        host.stack
            .tcp_send(host.now, id, &[IoSlice::new(&[0; 3000])], false),
        Err(TcpError::WouldBlock)
    );
    host.wait(Duration::from_secs(1));
    assert_eq!(
        (host.events(), host.stack.tcp_readiness(id)),
        (vec![], Readiness::empty())
    );
    held.into_iter()
        .for_each(|buf| host.stack.ring_mut().pool_mut().release(buf));
    host.wait(Duration::from_millis(201));
    assert_eq!(host.events(), [(1, Readiness::WRITABLE)]);
}

#[test]
fn a_reset_outlives_its_connection_in_a_full_ring() {
    let mut ring = MemoryOptions::default();
    ring.queue_depth = 1;
    let mut host = Host::new(&ring);
    let id = import(&mut host, &snapshot()).unwrap();
    host.stack
        .tcp_send(host.now, id, &[IoSlice::new(&[0])], false)
        .unwrap();
    host.stack.flush(host.now);
    host.stack.tcp(id).release(host.now, true);
    assert_eq!((host.sent().len(), host.stack.connections()), (1, 0));
    host.wait(Duration::from_millis(1));
    assert!(Wire::new(false).read(&host.sent()[0]).starts_with("R. 1"));
}
