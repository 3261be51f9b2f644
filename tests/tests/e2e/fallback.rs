//! When a path cannot be had: one log line with the cause, and the program still works.

use anyhow::Result;
use xlio_tests::{CapabilitySet, Command, Family, Network, Path};

use crate::{PORT, counted, echo, foreign, ping, probe, start_echo};

/// Runs a client with three connections, which must not make three lines.
fn one_line(
    net: &Network,
    setup: impl Fn(Command<'_>) -> Command<'_>,
    words: &[&str],
    bypassed: bool,
) -> Result<()> {
    let addresses = [PORT, PORT + 1, PORT + 2]
        .map(|port| net.server.address(Family::V4, port).to_string())
        .join(" ");
    let _server = start_echo(probe(&net.server, format!("echo {addresses}")))?;
    let (client, sent) = counted(
        &net.client,
        setup(probe(&net.client, format!("ping tcp 0 {addresses}"))),
    )?;
    assert_eq!(client.stderr.lines().count(), 1, "{client}");
    assert!(
        words.iter().all(|word| client.stderr.contains(word)),
        "expected {words:?}: {client}"
    );
    assert_eq!(sent.bypassed(), bypassed, "{sent:?} {client}");
    Ok(())
}

#[test]
fn a_missing_capability() -> Result<()> {
    for (path, missing, name) in [
        (Path::Packet, CapabilitySet::NET_RAW, "CAP_NET_RAW"),
        (Path::Packet, CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"),
        (Path::Packet, CapabilitySet::all(), "CAP_NET_"),
        (Path::Xdp, CapabilitySet::NET_RAW, "CAP_NET_RAW"),
    ] {
        one_line(
            &Network::new()?,
            |client| client.path(path).without(missing),
            &[name],
            false,
        )?;
    }
    Ok(())
}

#[test]
fn an_unknown_interface() -> Result<()> {
    one_line(
        &Network::new()?,
        |client| client.preload().env("XLIO_INTERFACES", "veth7"),
        &["veth7"],
        false,
    )
}

#[test]
fn a_queue_held_by_a_foreign_program() -> Result<()> {
    if !Path::Xdp.is_testable() {
        return Ok(());
    }
    let net = Network::builder().queues(4).build()?;
    let _held = net.client.enter(|| foreign::hold_queue("veth0", 2))?;
    one_line(
        &net,
        |client| client.path(Path::Xdp),
        &["veth0", "AF_XDP"],
        false,
    )
}

#[test]
fn an_xdp_hook_held_by_a_foreign_program() -> Result<()> {
    if !Path::Xdp.is_testable() {
        return Ok(());
    }
    let net = Network::new()?;
    let _held = net.client.enter(|| foreign::hold_xdp_hook("veth0"))?;
    one_line(
        &net,
        |client| client.path(Path::Xdp),
        &["veth0", "XDP program"],
        false,
    )
}

#[test]
fn xdp_held_by_another_preloaded_process_gives_packet() -> Result<()> {
    if !Path::Xdp.is_testable() {
        return Ok(());
    }
    let net = Network::new()?;
    let held = net.client.address(Family::V4, PORT);
    let holder = start_echo(probe(&net.client, format!("echo {held}")).path(Path::Xdp))?;
    let holder_is_accelerated = || {
        let (_, sent) = counted(
            &net.client,
            probe(&net.server, format!("ping tcp 0 {held}")),
        )?;
        anyhow::Ok(sent.bypassed() && holder.stderr().is_empty())
    };
    assert!(holder_is_accelerated()?);
    one_line(
        &net,
        |client| client.path(Path::Xdp),
        &["veth0", "packet"],
        true,
    )?;
    assert!(holder_is_accelerated()?);
    Ok(())
}

#[test]
fn xdp_is_detached_when_its_process_is_killed() -> Result<()> {
    if !Path::Xdp.is_testable() {
        return Ok(());
    }
    let net = Network::new()?;
    let is_attached = || {
        Ok(net
            .server
            .command("ip")
            .words("link show veth0")
            .run()?
            .stdout
            .contains("xdp"))
    };
    let server = start_echo(echo(&net).path(Path::Xdp))?;
    ping(&net, "tcp").run()?;
    assert!(is_attached()?);
    drop(server);
    xlio_tests::wait_until("the program is detached", || {
        is_attached().map(|attached| !attached)
    })
}
