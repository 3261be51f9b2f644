//! `acceleration_control`: which sockets leave the kernel, and when.

use anyhow::Result;
use xlio_tests::{Family, Network, Path, require_root};

use crate::{PORT, counted, echo, ping, start_echo};

#[test]
fn adopt_after() -> Result<()> {
    let net = Network::new()?;
    let _server = start_echo(echo(&net))?;
    // A round trip is two data calls and one segment.
    for (calls, by_kernel) in [("0", 1..6), ("1000", 490..520), ("100000", 2000..2100)] {
        let (_, sent) = counted(
            &net.client,
            ping(&net, "tcp")
                .path(Path::Packet)
                .env("XLIO_ADOPT_AFTER", calls),
        )?;
        assert!(
            by_kernel.contains(&sent.tcp_out_segs),
            "after {calls}: {sent:?}"
        );
    }
    Ok(())
}

#[test]
fn keeper() -> Result<()> {
    if !require_root("setuid") {
        return Ok(());
    }
    let net = Network::new()?;
    let _server = start_echo(echo(&net))?;
    let script = format!(
        "import os, socket\nos.setuid(65534)\ns = socket.socket()\ns.connect(('{}', {PORT}))\n\
         for _ in range(2000): s.send(b'x'); assert s.recv(1) == b'x'",
        net.server.ip(Family::V4)
    );
    for keeper in [true, false] {
        let python = net
            .client
            .command("python3")
            .args(["-I", "-c", &script])
            .path(Path::Packet);
        let (client, sent) = counted(&net.client, python.env("XLIO_KEEPER", keeper.to_string()))?;
        assert_eq!(sent.bypassed(), keeper, "{sent:?} {client}");
    }
    Ok(())
}

/// Whether the client and the server were accelerated, given the same rule file and settings.
fn accelerated(protocol: &str, rules: &str, settings: &str) -> Result<[bool; 2]> {
    let net = Network::new()?;
    let file = net.client.dir().join("rules.conf");
    std::fs::write(&file, rules)?;
    let [server, client] = [echo(&net), ping(&net, protocol)].map(|command| {
        command
            .path(Path::Packet)
            .env("XLIO_CONFIG_FILE", &file)
            .env("XLIO_INLINE_CONFIG", settings)
    });
    let _server = start_echo(server)?;
    client.run()?;
    Ok([
        net.client.counters()?.bypassed(),
        net.server.counters()?.bypassed(),
    ])
}

#[test]
fn rules() -> Result<()> {
    for (protocol, rule, expected) in [
        ("tcp", "use os tcp_server *:5201", [true, false]),
        (
            "tcp",
            "use os tcp_client 198.18.0.2:5201:198.18.0.1:*",
            [false, true],
        ),
        (
            "tcp",
            "use os tcp_client 198.18.0.2:5201:198.18.0.9:*",
            [true, true],
        ),
        (
            "tcp",
            "use xlio tcp_client *:5201\nuse os tcp_client *:*",
            [true, true],
        ),
        ("udp", "use os udp_connect *:5201", [false, true]),
        ("udp", "use os udp_sender 198.18.0.1:*", [true, false]),
        ("udp", "use os udp_receiver *:5201", [true, false]),
    ] {
        assert_eq!(accelerated(protocol, rule, "")?, expected, "{rule}");
    }
    Ok(())
}

#[test]
fn app_id() -> Result<()> {
    let rules = "application-id pro* blue\nuse os tcp_client *:*\napplication-id nginx *\nuse os tcp_server *:*";
    assert_eq!(accelerated("tcp", rules, "app_id=blue")?, [false, true]);
    assert_eq!(accelerated("tcp", rules, "app_id=red")?, [true, true]);
    Ok(())
}

#[test]
fn default_acceleration() -> Result<()> {
    let off = "default_acceleration=off";
    assert_eq!(accelerated("udp", "", off)?, [false, false]);
    assert_eq!(
        accelerated("tcp", "use xlio tcp_server *:*", off)?,
        [false, true]
    );
    Ok(())
}
