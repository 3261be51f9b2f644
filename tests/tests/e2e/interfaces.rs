//! Which interfaces are accelerated, and how.

use std::net::SocketAddr;

use anyhow::Result;
use xlio_tests::{Family, Network, Path};

use crate::{PORT, counted, echo, ping, probe, start_echo};

fn addresses(net: &Network, links: &[u8]) -> String {
    let on = |&link| {
        Family::ALL.map(|family| SocketAddr::new(net.server.ip_on(link, family), PORT).to_string())
    };
    links.iter().flat_map(on).collect::<Vec<_>>().join(" ")
}

#[test]
fn one_process_uses_several_at_once() -> Result<()> {
    for second in [Path::Packet, Path::Xdp]
        .into_iter()
        .filter(|path| path.is_testable())
    {
        let net = Network::builder().links(2).build()?;
        let addresses = addresses(&net, &[0, 1]);
        let preloaded = |host, arguments: String| {
            let command = probe(host, arguments)
                .preload()
                .always_adopting(true)
                .env("XLIO_TRACELEVEL", "details");
            command.env("XLIO_INTERFACES", format!("veth0:packet,veth1:{second}"))
        };
        let _server = start_echo(preloaded(&net.server, format!("echo {addresses}")))?;
        for protocol in ["tcp", "udp"] {
            let client = preloaded(&net.client, format!("ping {protocol} 0 {addresses}")).run()?;
            assert!(
                [Path::Packet, second]
                    .iter()
                    .all(|path| client.stderr.contains(&format!("path={path}"))),
                "{client}"
            );
        }
        for (host, link) in [
            (&net.client, 0),
            (&net.client, 1),
            (&net.server, 0),
            (&net.server, 1),
        ] {
            let sent = host.counters_on(link)?;
            assert!(sent.bypassed(), "link {link}: {sent:?}");
        }
    }
    Ok(())
}

#[test]
fn only_named_ones_are_accelerated() -> Result<()> {
    let net = Network::builder().links(2).build()?;
    let _server = start_echo(probe(
        &net.server,
        format!("echo {}", addresses(&net, &[0, 1])),
    ))?;
    for (interfaces, link, accelerated) in [("veth1", 0, false), ("veth1", 1, true), ("", 1, false)]
    {
        for protocol in ["tcp", "udp"] {
            let client = probe(
                &net.client,
                format!("ping {protocol} 0 {}", addresses(&net, &[link])),
            );
            let (client, sent) = counted(
                &net.client,
                client.path(Path::Packet).env("XLIO_INTERFACES", interfaces),
            )?;
            assert_eq!(
                (sent.bypassed(), &*client.stderr),
                (accelerated, ""),
                "{sent:?} {client}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_healthy_run_prints_nothing() -> Result<()> {
    for path in [Path::Packet, Path::Xdp]
        .into_iter()
        .filter(|path| path.is_testable())
    {
        let net = Network::new()?;
        let server = start_echo(echo(&net).path(path))?;
        for protocol in ["tcp", "udp"] {
            let (client, sent) = counted(&net.client, ping(&net, protocol).path(path))?;
            assert!(
                sent.bypassed() && client.stderr.is_empty(),
                "{sent:?} {client}"
            );
            assert_eq!(client.stdout.lines().count(), 1, "{client}");
        }
        assert_eq!((&*server.stdout(), &*server.stderr()), ("ready\n", ""));
    }
    Ok(())
}
