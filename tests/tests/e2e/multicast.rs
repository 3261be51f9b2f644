//! With the default settings, a subscriber reads each datagram once while it changes path.

use anyhow::Result;
use xlio_tests::{Family, Network, Path};

use crate::PORT;

fn run(scenario: &str) -> Result<()> {
    let net = Network::new()?;
    let arguments = format!("{} {PORT}", net.server.ip(Family::V4));
    let [publisher, subscriber] = [(&net.server, "publish"), (&net.client, scenario)].map(|it| {
        (it.0.command("python3"))
            .args(["-I", "-S", "-c", include_str!("multicast.py"), it.1])
            .words(&arguments)
    });
    let mut publisher = publisher.spawn()?;
    publisher.wait_for_stdout("ready")?;
    let subscriber = subscriber.path(Path::Packet).always_adopting(false);
    subscriber.run().map(drop)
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
fn so_is_each_that_a_read_cuts_short() -> Result<()> {
    run("truncated")
}
