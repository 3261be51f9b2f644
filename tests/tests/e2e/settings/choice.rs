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

/// Sends small pieces, large ones and small ones again, each until its log shows the change of path.
const CHANGING_WRITER: &str = "
import socket, sys, time
s = socket.create_connection((sys.argv[1], int(sys.argv[2])))
for size, expected, times in (8, 'path=packet', 1), (1 << 20, 'bulk data', 1), (8, 'path=packet', 2):
    block = bytes(size)
    while open('log').read().count(expected) < times:
        for _ in range(20): s.sendall(block)
        if size == 8: time.sleep(0.001)
";

#[test]
fn bulk_data_returns_to_the_kernel_and_messages_come_back() -> Result<()> {
    let net = Network::new()?;
    let address = net.server.address(Family::V4, PORT);
    let listener = net.server.enter(|| std::net::TcpListener::bind(address))?;
    let reader = std::thread::spawn(move || {
        let mut stream = std::io::BufReader::with_capacity(1 << 20, listener.accept()?.0);
        std::io::copy(&mut stream, &mut std::io::sink())
    });
    let python = (net.client.command("python3"))
        .args(["-I", "-S", "-c", CHANGING_WRITER])
        .words(format!("{} {PORT}", address.ip()));
    let python = python.path(Path::Packet).always_adopting(false);
    let python = python.env("XLIO_TRACELEVEL", "details");
    python.env("XLIO_LOG_FILE", "log").run()?;
    assert!(reader.join().unwrap()? > 20 << 20);
    Ok(())
}

#[test]
fn a_crowded_interface_gets_no_further_ring() -> Result<()> {
    let net = Network::new()?;
    let _server = start_echo(echo(&net))?;
    let script = "import os, socket, time\n\
        held = [socket.socket(socket.AF_PACKET, socket.SOCK_RAW) for _ in range(8 + 2 * os.cpu_count())]\n\
        for it in held: it.bind(('veth0', 3))\n\
        print('ready', flush=True); time.sleep(60)";
    let mut others = (net.client.command("python3").args(["-S", "-c", script])).spawn()?;
    others.wait_for_stdout("ready")?;
    for always in [false, true] {
        let client = ping(&net, "tcp").path(Path::Packet).always_adopting(always);
        let (output, sent) = counted(&net.client, client.env("XLIO_TRACELEVEL", "details"))?;
        assert_eq!(sent.bypassed(), always, "{sent:?}");
        assert_eq!(output.stderr.contains("so many rings"), !always);
    }
    Ok(())
}
