//! With the default settings, a thread or the keeper opens a ring while its sockets go on through the kernel.

use anyhow::{Context, Result};
use xlio_tests::{CapabilitySet, Command, Family, Network, Path, Process, require_root};

use crate::{PORT, echo, probe, start_echo};

fn run(scenario: &str) -> Result<()> {
    run_on(Path::Packet, scenario)
}

fn run_on(path: Path, scenario: &str) -> Result<()> {
    run_in(&Network::new()?, path, scenario)
}

fn python<'a>(net: &'a Network, path: Path, scenario: &str) -> Result<Command<'a>> {
    std::fs::write(net.client.dir().join("log"), "")?;
    let python = (net.client.command("python3"))
        .args(["-I", "-S", "-c", include_str!("opening.py"), scenario])
        .words(format!("{} {PORT} {path}", net.server.ip(Family::V4)));
    let python = python.path(path).always_adopting(false);
    let python = python.env("XLIO_TRACELEVEL", "details");
    Ok(python.env("XLIO_LOG_FILE", "log"))
}

/// A peer that connects to the scenario's listener, and echoes.
fn start_caller(net: &Network) -> Result<Process> {
    let ip = net.client.ip(Family::V4);
    let connect = format!("TCP:{ip}:{PORT},retry=600,interval=0.05 PIPE");
    net.server.command("socat").words(connect).spawn()
}

fn run_in(net: &Network, path: Path, scenario: &str) -> Result<()> {
    let _server = start_echo(echo(net))?;
    let log = net.client.dir().join("log");
    (python(net, path, scenario)?.run())
        .with_context(|| std::fs::read_to_string(log).unwrap_or_default())?;
    let sent = net.client.counters()?;
    assert!(sent.frames > sent.by_kernel() + 400, "{sent:?}");
    Ok(())
}

#[test]
fn tcp_stays_on_the_kernel_until_its_ring_is_open() -> Result<()> {
    run("tcp")
}

#[test]
fn udp_stays_on_the_kernel_until_its_ring_is_open() -> Result<()> {
    run("udp")
}

#[test]
fn udp_that_reconnects_through_another_interface_does_not_wait_for_its_ring() -> Result<()> {
    let net = Network::builder().links(2).build()?;
    let [first, second] = [0, 1].map(|link| net.server.ip_on(link, Family::V4));
    let _server = start_echo(probe(
        &net.server,
        format!("echo {first}:{PORT} {second}:{PORT}"),
    ))?;
    std::fs::write(net.client.dir().join("log"), "")?;
    (net.client.command("python3"))
        .args(["-I", "-S", "-c", include_str!("opening.py"), "reconnect"])
        .words(format!("{first} {PORT} packet {second}"))
        .preload()
        .always_adopting(false)
        .env("XLIO_INTERFACES", "veth0:packet,veth1:packet")
        .env("XLIO_TRACELEVEL", "details")
        .env("XLIO_LOG_FILE", "log")
        .run()?;
    let sent = net.client.counters_on(1)?;
    assert!(sent.frames > 500, "{sent:?}");
    Ok(())
}

#[test]
fn udp_stays_adopted_while_another_interfaces_ring_is_tried_again() -> Result<()> {
    let net = Network::builder().links(2).build()?;
    let _server = start_echo(echo(&net))?;
    // A veth is no adapter, so that ring never opens.
    (python(&net, Path::Packet, "retried")?)
        .env("XLIO_INTERFACES", "veth0:packet,veth1:mlx5")
        .env("XLIO_TRACELEVEL", "debug")
        .run()?;
    let sent = net.client.counters()?;
    assert!(sent.frames > sent.by_kernel() + 400, "{sent:?}");
    Ok(())
}

#[test]
fn generic_xdp_opens_in_the_background_too() -> Result<()> {
    run_on(Path::Xdp, "tcp")?;
    run_on(Path::Xdp, "udp")
}

#[test]
fn connections_stay_on_the_kernel_while_they_keep_ending_too_soon() -> Result<()> {
    run("short")
}

#[test]
fn the_keeper_opens_it_for_a_process_without_privileges() -> Result<()> {
    if require_root("setuid") {
        run("dropped")?;
        run_on(Path::Xdp, "dropped")?;
    }
    Ok(())
}

#[test]
fn a_fifth_ring_needs_a_share_of_the_interfaces_traffic() -> Result<()> {
    run("share")
}

#[test]
fn a_process_that_was_forked_for_a_connection_needs_that_share_for_the_first() -> Result<()> {
    let net = Network::new()?;
    let _peer = start_caller(&net)?;
    run_in(&net, Path::Packet, "forked-share")
}

#[test]
fn a_server_that_keeps_forking_tries_a_connection_only_after_2048_more_calls() -> Result<()> {
    let net = Network::new()?;
    let _peer = start_caller(&net)?;
    run_in(&net, Path::Packet, "forked-often")
}

#[test]
fn a_worker_that_accepts_on_its_parents_listener_needs_no_share() -> Result<()> {
    let net = Network::new()?;
    let _peer = start_caller(&net)?;
    run_in(&net, Path::Packet, "preforked")
}

#[test]
fn a_missing_capability_is_reported_before_a_small_share() -> Result<()> {
    let net = Network::new()?;
    let _peer = start_caller(&net)?;
    let python = python(&net, Path::Packet, "forked-incapable")?;
    python.without(CapabilitySet::NET_RAW).run().map(drop)
}

#[test]
fn a_ring_without_sockets_is_closed_and_opens_again() -> Result<()> {
    run("idle")?;
    run_on(Path::Xdp, "idle")
}

#[test]
fn the_keepers_ring_is_closed_and_opens_again_too() -> Result<()> {
    if require_root("setuid") {
        run("dropped-idle")?;
    }
    Ok(())
}

#[test]
fn a_ring_waits_for_a_socket_that_makes_few_calls() -> Result<()> {
    run_on(Path::Xdp, "sparse")
}

#[test]
fn a_generic_xdp_ring_that_no_socket_comes_for_is_closed() -> Result<()> {
    run_on(Path::Xdp, "untaken")
}

#[test]
fn a_child_gets_a_ring_of_its_own() -> Result<()> {
    run("fork")
}

#[test]
fn a_privileged_process_outlives_its_keeper() -> Result<()> {
    run("keeper")
}
