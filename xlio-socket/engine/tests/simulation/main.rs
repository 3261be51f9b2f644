//! Adoption, hand-back and admission on the memory ring and the fake host. They need no privileges.

mod world;

use std::io::ErrorKind;

use world::{LOCAL, PEER_ADDRESS, REMOTE, SOCKET, World};
use xlio_engine::Reason;
use xlio_host::fake::FakeHost;
use xlio_host::policy::{Cause, anywhere};
use xlio_netstack::{TcpOptions, TcpStack};

/// A connection that has carried data on the kernel and then on the engine.
fn adopted(exclusive: bool) -> (World, xlio_netstack::TcpId) {
    let mut world = World::established(1, exclusive);
    world.transfer(10_000);
    assert_eq!(world.engine_frames, 0);
    let id = world.adopt().unwrap();
    world.transfer(10_000);
    assert!(world.engine_frames > 0);
    (world, id)
}

#[test]
fn random_moves_failures_and_policies_lose_no_byte() {
    let (mut adoptions, mut refusals, mut blocked) = (0, 0, 0);
    for seed in 0..60 {
        let mut world = World::established(seed, seed % 2 == 0);
        (world.total, world.loss) = (300_000, [0.0, 0.01, 0.05][seed as usize % 3]);
        for _ in 0..100 {
            world.host.state().fails_next_move = world.random.u8(..8) == 0;
            match (world.random.u8(..10), world.adopted) {
                (0, _) => _ = world.host.state().filtered_ports.insert(LOCAL.port()),
                (1, _) => _ = world.host.state().unreachable.insert(REMOTE.ip()),
                (2 | 3, _) => world.host.state().filtered_ports.clear(),
                (4 | 5, _) => world.host.state().unreachable.clear(),
                (_, None) => adoptions += usize::from(world.adopt().is_ok()),
                (6 | 7, Some(_)) => _ = world.hand_back(),
                (_, Some(id)) => world.engine.reroute(id).unwrap(),
            }
            let is_refused = world.follow_policy();
            world.check_accounts();
            // What was queued before the review may still leave.
            world.run(1);
            let (before, milliseconds) = (world.engine_frames, world.random.usize(..8));
            world.run(milliseconds);
            assert!(
                !is_refused || world.engine_frames == before,
                "seed {seed}: it sent while refused"
            );
            refusals += usize::from(is_refused);
            blocked += usize::from(is_refused && world.adopted.is_some());
        }
        world.host.state().filtered_ports.clear();
        world.host.state().unreachable.clear();
        assert!(!world.follow_policy());
        world.transfer(0);
    }
    assert!(
        adoptions > 300 && refusals > 100 && blocked > 50,
        "{adoptions} {refusals} {blocked}"
    );
}

#[test]
fn a_hand_back_leaves_nothing_behind() {
    for exclusive in [false, true] {
        let (mut world, _) = adopted(exclusive);
        assert!(world.hand_back());
        world.check_accounts();
        world.run(1);
        let before = world.engine_frames;
        world.transfer(10_000);
        assert_eq!(
            (world.engine_frames, world.host.state().closed_flows),
            (before, 0)
        );
    }
}

#[test]
fn a_refused_flow_is_never_steered() {
    let mut world = World::established(1, true);
    world.host.state().filtered_ports.insert(LOCAL.port());
    assert!(matches!(world.adopt(), Err(Reason::Policy(it)) if it.cause == Cause::PerPacketRule));
    world.check_accounts();
}

#[test]
fn a_move_that_fails_leaves_the_connection_where_it_was() {
    for exclusive in [false, true] {
        let mut world = World::established(1, exclusive);
        world.host.state().fails_next_move = true;
        assert!(!world.adopt().unwrap_err().is_permanent());
        world.check_accounts();
        world.transfer(10_000);

        world.adopt().unwrap();
        world.transfer(10_000);
        world.host.state().fails_next_move = true;
        assert!(!world.hand_back());
        world.check_accounts();
        world.transfer(10_000);
    }
}

#[test]
fn a_connection_without_a_route_waits_in_silence() {
    let (mut world, id) = adopted(true);
    world.host.state().unreachable.insert(REMOTE.ip());
    assert!(world.follow_policy() && world.engine.admission(id).is_none());
    world.run(1);
    let before = world.engine_frames;
    world.total += 10_000;
    world.run(3000);
    assert_eq!(world.engine_frames, before);
    world.host.state().unreachable.clear();
    assert!(!world.follow_policy());
    world.transfer(0);
    assert!(world.engine_frames > before);
}

#[test]
fn next_hops_are_solicited_and_followed() {
    let mut world = World::established(1, true);
    world.host.state().neighbours.clear();
    assert_eq!(world.adopt(), Err(Reason::NextHopUnresolved));
    assert!(world.host.state().solicited.contains(&REMOTE.ip()));
    world
        .host
        .state()
        .neighbours
        .insert(REMOTE.ip(), PEER_ADDRESS);
    let id = world.adopt().unwrap();

    // An entry that has lapsed leaves the last address in use.
    for address in [Some([2, 0, 0, 0, 0, 3]), None] {
        world.host.state().neighbours = address.map(|it| (REMOTE.ip(), it)).into_iter().collect();
        world.engine.forget_neighbours();
        world.engine.reroute(id).unwrap();
        world.transfer(1000);
        assert_eq!(world.last_next_hop, [2, 0, 0, 0, 0, 3]);
    }
}

#[test]
fn a_connection_whose_packets_miss_the_ring_goes_back() {
    let (mut world, id) = adopted(true);
    assert_eq!(world.engine.check(id, || 0), Ok(()));
    (world.is_asymmetric, world.total) = (true, 30_000);
    let checks = [1, 2, 3].map(|drops| {
        world.run(10);
        world.engine.check(id, || drops)
    });
    assert_eq!(
        (&checks[0], &checks[2]),
        (&Ok(()), &Err(Reason::NotReceiving))
    );
    assert!(world.hand_back());
    world.transfer(0);
}

#[test]
fn a_ring_or_a_link_that_fails_retires_the_engine() {
    let (mut world, _) = adopted(true);
    assert!(world.engine.maintain().is_none() && world.engine.retirement().is_none());
    world.engine.ring_mut().fail(ErrorKind::Other);
    assert!(world.engine.maintain().is_some() && world.engine.retirement().is_some());
    assert!(world.hand_back());
    world.transfer(10_000);

    let (mut world, _) = adopted(true);
    world.host.state().link.mtu = 9000;
    world.engine.follow_link("");
    assert_eq!(world.engine.retirement(), Some(&Reason::MtuGrew));
}

#[test]
fn an_accepted_connection_outlives_its_listener_and_an_export() {
    let mut world = World::connecting(1, true);
    let mut key = World::key();
    key.remote = anywhere(LOCAL);
    let listener = world.engine.listen(world.opening(key).unwrap()).unwrap();
    world.run(5);
    let (id, key) = world.engine.accept(&listener, 0).unwrap();
    assert_eq!(key, World::key());
    world
        .engine
        .admit(id, SOCKET, FakeHost::request(key))
        .unwrap();
    world.engine.steer_connection(id).unwrap();
    world.engine.unlisten(listener);
    world.adopted = Some(id);
    world.host.state().sockets.push(None);
    world.check_accounts();
    world.transfer(10_000);

    world.total += 10_000;
    world.run(2);
    let exported = world.engine.export(id).unwrap();
    let id = world
        .engine
        .import(&exported, &TcpOptions::default(), 0)
        .unwrap();
    world.adopted = Some(id);
    assert!(!world.follow_policy());
    world.transfer(0);

    world.engine.abort(id);
    assert!(
        world
            .engine
            .stack()
            .tcp_info(Default::default(), id)
            .is_none()
    );
    assert_eq!(
        (
            world.engine.ring().steered().count(),
            world.host.state().closed_flows
        ),
        (0, 1)
    );
}
