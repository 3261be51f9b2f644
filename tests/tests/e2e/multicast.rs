//! With the default settings, a subscriber reads each datagram once while it changes path.

use anyhow::Result;
use xlio_tests::{CapabilitySet, Family, Network, Path};

use crate::PORT;

fn run(scenario: &str) -> Result<()> {
    let net = Network::new()?;
    let (group, lacks) = match scenario {
        // Without these, the ring gets only a copy of unicast too.
        "unicast" => (
            net.client.ip(Family::V4),
            CapabilitySet::BPF | CapabilitySet::SYS_ADMIN,
        ),
        _ => ([239, 18, 0, 1].into(), CapabilitySet::empty()),
    };
    let arguments = format!("{} {PORT} {group}", net.server.ip(Family::V4));
    let [publisher, subscriber] = [(&net.server, "publish"), (&net.client, scenario)].map(|it| {
        (it.0.command("python3"))
            .args(["-I", "-S", "-c", include_str!("multicast.py"), it.1])
            .words(&arguments)
    });
    let mut publisher = publisher.spawn()?;
    publisher.wait_for_stdout("ready")?;
    let subscriber = subscriber.path(Path::Packet).always_adopting(false);
    subscriber.without(lacks).run().map(drop)
}

#[test]
fn a_datagram_that_stalls_before_its_socket_outlasts_the_adoption() -> Result<()> {
    run("stall")
}

#[test]
fn each_datagram_is_read_once_across_moves() -> Result<()> {
    run("distinct")
}

#[test]
fn so_is_each_of_many_that_are_alike() -> Result<()> {
    run("alike")
}

#[test]
fn so_is_unicast_that_the_ring_only_copies() -> Result<()> {
    run("unicast")
}

#[test]
fn so_is_each_that_udp_gro_joins_during_an_adoption() -> Result<()> {
    run("batched")
}

#[test]
fn so_is_each_that_only_the_stack_joins() -> Result<()> {
    run("unbatched")
}

#[test]
fn so_is_each_that_a_read_cuts_short() -> Result<()> {
    run("truncated")
}
