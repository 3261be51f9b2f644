//! Steering rules, and who makes them.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};

use xlio_ring::{ForeignRule, RuleDelegate, RuleMaker, RuleRequest};

use super::*;

pub fn prepared_flows_are_copied_and_then_taken(rig: Rig) {
    let (mut far, mut near) = (rig.far(), rig.near());
    let (local, remote) = (at(GHOST, false, 7), at(FAR, false, 8));
    let flow = tcp_flow(local, remote);
    let rules = || {
        rig.adapters()
            .look(0, |record| (record.copying_rules, record.taking_rules))
    };
    assert!(
        near.rules().updates().is_none()
            && !near.rules().prepare(&flow)
            && !near.rules().prepare(&flow)
            && rules() == (0, 0)
    );
    let updates = near.rules().updates().unwrap();
    std::thread::spawn(|| updates.run()).join().unwrap();
    // The second is for ICMP.
    assert!(near.rules().prepare(&flow) && rules() == (2, 0));

    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Rule, libc::EIO))
    });
    near.steer(&flow).expect("this must not reach the firmware");
    rig.adapters().inject(0, |faults| faults.refuse = None);
    assert!(
        !near.rules().state(&flow).is_exclusive && near.rules().updates().is_none(),
        "it has received nothing yet"
    );
    for taken in [false, true] {
        send(&mut far, &tcp(remote, local, 1, 1, b"once"));
        let piece = next_piece(&mut near);
        // The kernel's copy would have a tag for its mark.
        assert!(
            (piece.flow_tag != 0) == taken && Some(piece.flow_tag) == near.rules().state(&flow).tag
        );
        assert!(near.rules().state(&flow).is_exclusive == taken && poll(&mut near).is_empty());
        near.rules()
            .updates()
            .into_iter()
            .for_each(xlio_ring::SteeringUpdates::run);
        assert_eq!(rules(), (1, 1));
    }
    near.unsteer(&flow).unwrap();
    assert_eq!((rules().1, near.rules().state(&flow).tag), (0, None));

    // Updates that come too late leave nothing behind, and a refusal reaches whoever steers.
    assert!(!near.rules().prepare(&flow));
    let late = near.rules().updates().unwrap();
    near.steer(&flow)
        .and_then(|()| near.unsteer(&flow))
        .unwrap();
    late.run();
    assert_eq!(rules(), (1, 0));
    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Rule, libc::ENOMEM))
    });
    assert!(!near.rules().prepare(&flow));
    near.rules().updates().unwrap().run();
    assert!(near.rules().prepare(&flow));
    assert_eq!(
        near.steer(&flow).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
}

pub fn datagrams_are_copied_only_until_the_ring_is_proven(rig: Rig) {
    let (mut far, mut near) = (rig.far(), rig.near());
    let (local, remote) = (at(GHOST, false, 7), at(FAR, false, 8));
    let flow = udp_flow(local, None);
    assert!(!near.rules().prepare(&flow));
    near.rules().updates().unwrap().run();
    assert_eq!(rig.adapters().record(0).copying_rules, 1);
    send(&mut far, &udp(remote, local, b"proof"));
    next_piece(&mut near);
    assert!(near.rules().prepare(&flow));
    assert_eq!(rig.adapters().record(0).copying_rules, 0);
}

pub fn a_flow_steered_soon_gets_its_rule_from_the_updates(rig: Rig) {
    let (mut far, mut near) = (rig.far(), rig.near());
    let (local, remote) = (at(GHOST, false, 7), at(FAR, false, 8));
    let flow = udp_flow(local, None);
    let taking = || rig.adapters().record(0).taking_rules;
    near.rules().steer_soon(&flow).unwrap();
    assert!(
        near.rules().state(&flow).is_pending
            && !near.rules().state(&flow).is_exclusive
            && taking() == 0
    );
    near.rules().updates().unwrap().run();
    assert!(
        !near.rules().state(&flow).is_pending
            && near.rules().state(&flow).is_exclusive
            && taking() == 1
    );
    send(&mut far, &udp(remote, local, b"taken"));
    assert_eq!(
        Some(next_piece(&mut near).flow_tag),
        near.rules().state(&flow).tag
    );
    near.unsteer(&flow).unwrap();

    // Neither updates that come too late nor a refusal leave a rule, or a flow that waits.
    near.rules().steer_soon(&flow).unwrap();
    let late = near.rules().updates().unwrap();
    near.unsteer(&flow).unwrap();
    late.run();
    assert!(!near.rules().state(&flow).is_pending && taking() == 0);
    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Rule, libc::ENOMEM))
    });
    near.rules().steer_soon(&flow).unwrap();
    near.rules().updates().unwrap().run();
    assert!(
        !near.rules().state(&flow).is_pending
            && !near.rules().state(&flow).is_exclusive
            && taking() == 0
    );
    // A second try tells the cause, and leaves the first to be undone.
    assert!(near.steer(&flow).is_err());
    near.unsteer(&flow).unwrap();

    let group = udp_flow("239.1.1.1:7".parse().unwrap(), None);
    assert!(!near.rules().prepare(&group));
    near.rules().updates().unwrap().run();
    assert!(near.rules().prepare(&group) && near.rules().steer_soon(&group).is_err());
}

pub fn a_connection_beats_another_rings_listener(rig: Rig) {
    let (mut far, mut listener, mut other) = (rig.far(), rig.near(), rig.near());
    let (local, remote) = (at(GHOST, true, 7), at(FAR, true, 8));
    listener
        .steer(&Flow {
            remote: None,
            ..tcp_flow(local, remote)
        })
        .unwrap();
    other.steer(&tcp_flow(local, remote)).unwrap();
    send(&mut far, &tcp(remote, local, 1, 1, b"known"));
    send(&mut far, &tcp(at(FAR, true, 9), local, 1, 1, b"new"));
    expect_payloads(&mut listener, &[b"new"]);
    expect_payloads(&mut other, &[b"known"]);
}

pub fn tcp_does_without_its_icmp_rule(rig: Rig) {
    rig.adapters()
        .inject(0, |faults| faults.no_icmp_rules = true);
    let (mut far, mut near) = (rig.far(), rig.near());
    let remote = at(FAR, false, 8);
    let flows = [7, 9].map(|port| tcp_flow(at(GHOST, false, port), remote));
    assert!(!near.rules().prepare(&flows[0]));
    near.rules().updates().unwrap().run();
    assert!(near.rules().prepare(&flows[0]));
    for flow in flows {
        near.steer(&flow).unwrap();
        assert!(near.rules().state(&flow).misses_icmp && !near.rules().state(&flow).is_pending);
        send(&mut far, &tcp(remote, flow.local, 1, 1, b"steered"));
        expect_payloads(&mut near, &[b"steered"]);
    }
    flows.iter().for_each(|flow| near.unsteer(flow).unwrap());

    // The same for a ring whose first rule was not prepared.
    let mut other = rig.near();
    other.steer(&flows[0]).unwrap();
    assert!(
        other.rules().state(&flows[0]).misses_icmp && other.rules().state(&flows[0]).is_exclusive
    );
}

pub fn lone_rules_share_their_flow_tables(rig: Rig) {
    let mut near = rig.near();
    for port in 1..20 {
        let flow = tcp_flow(at(GHOST, false, port), at(FAR, false, 8));
        near.rules().prepare(&flow);
        near.rules().updates().unwrap().run();
        near.steer(&flow)
            .and_then(|()| near.unsteer(&flow))
            .unwrap();
        for flow in [flow, udp_flow(flow.local, None)] {
            near.steer(&flow)
                .and_then(|()| near.unsteer(&flow))
                .unwrap();
        }
    }
    assert_eq!(rig.adapters().record(0).flow_tables, 4);
}

/// Plays the privileged process.
struct Delegate(RuleMaker, Mutex<Vec<ForeignRule>>);

impl RuleDelegate for Delegate {
    fn create(&self, device: BorrowedFd<'_>, request: &RuleRequest) -> io::Result<u32> {
        let rule = self.0.create(device.try_clone_to_owned()?, request)?;
        let handle = rule.handle();
        self.1.lock().unwrap().push(rule);
        Ok(handle)
    }

    fn destroy(&self, _: &RuleRequest, handle: u32) -> io::Result<()> {
        self.1
            .lock()
            .unwrap()
            .retain(|rule| rule.handle() != handle);
        Ok(())
    }
}

pub fn delegated_rules_copy_until_the_ring_is_proven(rig: Rig) {
    let rules = || (rig.adapters()).look(0, |record| (record.copying_rules, record.taking_rules));
    for ipv6 in [false, true] {
        let (mut far, mut near) = (rig.far(), rig.near());
        let delegate = Arc::new(Delegate(
            RuleMaker::new(IFINDEX[0]).unwrap(),
            Mutex::default(),
        ));
        near.rules().prepare_to_drop_privileges().unwrap();
        near.rules().delegate(delegate.clone());
        let (local, remote) = (at(GHOST, ipv6, 7), at(FAR, ipv6, 8));
        let (datagrams, connection) = (udp_flow(local, None), tcp_flow(local, remote));
        assert!(
            near.rules().prepare(&datagrams)
                && near.rules().prepare(&connection)
                && rules() == (0, 0)
        );
        near.steer(&datagrams)
            .and_then(|()| near.steer(&connection))
            .unwrap();
        assert!(
            near.rules().state(&datagrams).is_pending
                && near.rules().updates().is_none()
                && rules() == (3, 0)
        );

        // The kernel delivers this one, so the ring must not.
        send(&mut far, &udp(remote, local, b"proof"));
        until(|| {
            assert!(poll(&mut near).is_empty());
            near.rules()
                .updates()
                .map(xlio_ring::SteeringUpdates::run)
                .is_some()
        });
        assert!(
            !near.rules().state(&datagrams).is_pending
                && near.rules().state(&connection).is_exclusive
                && rules() == (1, 2)
        );
        send(&mut far, &tcp(at(FAR, ipv6, 9), local, 1, 1, b"another's"));
        send(&mut far, &udp(remote, local, b"datagram"));
        send(&mut far, &tcp(remote, local, 1, 1, b"segment"));
        for flow in [datagrams, connection] {
            assert_eq!(
                Some(next_piece(&mut near).flow_tag),
                near.rules().state(&flow).tag
            );
            near.unsteer(&flow).unwrap();
        }
        assert_eq!(rules(), (1, 0));

        let request = RuleRequest {
            flow: connection,
            tag: None,
            queue_pair: 0,
        };
        let not_the_adapter = std::fs::File::open("/dev/zero").unwrap();
        let refusal = delegate
            .0
            .create(not_the_adapter.into(), &request)
            .unwrap_err();
        assert!(refusal.to_string().contains("not the interface's adapter"));
    }
}
