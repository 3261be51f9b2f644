//! Steering rules, and who makes them.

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
        near.chores().is_none()
            && !near.prepare(&flow)
            && !near.prepare(&flow)
            && rules() == (0, 0)
    );
    let chores = near.chores().unwrap();
    std::thread::spawn(|| chores.run()).join().unwrap();
    // The second is for ICMP.
    assert!(near.prepare(&flow) && rules() == (2, 0));

    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Rule, libc::EIO))
    });
    near.steer(&flow).expect("this must not reach the firmware");
    rig.adapters().inject(0, |faults| faults.refuse = None);
    assert!(
        !near.takes(&flow) && near.chores().is_none(),
        "it has received nothing yet"
    );
    for taken in [false, true] {
        send(&mut far, &tcp(remote, local, 1, 1, b"once"));
        let piece = next_piece(&mut near);
        assert!(piece.flow_tag != 0 && Some(piece.flow_tag) == near.flow_tag(&flow));
        assert!(near.takes(&flow) == taken && poll(&mut near).is_empty());
        near.chores().into_iter().for_each(xlio_ring::Chores::run);
        assert_eq!(rules(), (1, 1));
    }
    near.unsteer(&flow).unwrap();
    assert_eq!((rules().1, near.flow_tag(&flow)), (0, None));

    // Chores that come too late leave nothing behind, and a refusal reaches whoever steers.
    assert!(!near.prepare(&flow));
    let late = near.chores().unwrap();
    near.steer(&flow)
        .and_then(|()| near.unsteer(&flow))
        .unwrap();
    late.run();
    assert_eq!(rules(), (1, 0));
    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Rule, libc::ENOMEM))
    });
    assert!(!near.prepare(&flow));
    near.chores().unwrap().run();
    assert!(near.prepare(&flow));
    assert_eq!(
        near.steer(&flow).unwrap_err().kind(),
        ErrorKind::OutOfMemory
    );
}

pub fn datagrams_are_copied_only_until_the_ring_is_proven(rig: Rig) {
    let (mut far, mut near) = (rig.far(), rig.near());
    let (local, remote) = (at(GHOST, false, 7), at(FAR, false, 8));
    let flow = udp_flow(local, None);
    assert!(!near.prepare(&flow));
    near.chores().unwrap().run();
    assert_eq!(rig.adapters().record(0).copying_rules, 1);
    send(&mut far, &udp(remote, local, b"proof"));
    next_piece(&mut near);
    assert!(near.prepare(&flow));
    assert_eq!(rig.adapters().record(0).copying_rules, 0);
}

pub fn a_flow_steered_soon_gets_its_rule_from_the_chores(rig: Rig) {
    let (mut far, mut near) = (rig.far(), rig.near());
    let (local, remote) = (at(GHOST, false, 7), at(FAR, false, 8));
    let flow = udp_flow(local, None);
    let taking = || rig.adapters().record(0).taking_rules;
    near.steer_soon(&flow).unwrap();
    assert!(near.is_pending(&flow) && !near.takes(&flow) && taking() == 0);
    near.chores().unwrap().run();
    assert!(!near.is_pending(&flow) && near.takes(&flow) && taking() == 1);
    send(&mut far, &udp(remote, local, b"taken"));
    assert_eq!(Some(next_piece(&mut near).flow_tag), near.flow_tag(&flow));
    near.unsteer(&flow).unwrap();

    // Neither chores that come too late nor a refusal leave a rule, or a flow that waits.
    near.steer_soon(&flow).unwrap();
    let late = near.chores().unwrap();
    near.unsteer(&flow).unwrap();
    late.run();
    assert!(!near.is_pending(&flow) && taking() == 0);
    rig.adapters().inject(0, |faults| {
        faults.refuse = Some((Operation::Rule, libc::ENOMEM))
    });
    near.steer_soon(&flow).unwrap();
    near.chores().unwrap().run();
    assert!(!near.is_pending(&flow) && !near.takes(&flow) && taking() == 0);
    // A second try tells the cause, and leaves the first to be undone.
    assert!(near.steer(&flow).is_err());
    near.unsteer(&flow).unwrap();

    let group = udp_flow("239.1.1.1:7".parse().unwrap(), None);
    assert!(!near.prepare(&group));
    near.chores().unwrap().run();
    assert!(near.prepare(&group) && near.steer_soon(&group).is_err());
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
