//! The stock rules of ufw, firewalld and Docker cost no acceleration, and still apply.

use super::*;

const SCRIPT: &str = include_str!("stock.sh");

fn costs_nothing(tool: &str, sign: &str, closes_ports: bool) -> Result<()> {
    if !require_root("running a firewall manager") {
        return Ok(());
    }
    let arguments = ["bash", "-c", SCRIPT, "stock.sh", tool, &PORT.to_string()];
    let unpacked = std::process::Command::new("env")
        .args(arguments)
        .arg("unpack")
        .output()?;
    ensure!(unpacked.status.success(), "{unpacked:?}");
    let scenario = |rig: &Rig| {
        let unshare = rig.host().command("unshare");
        unshare
            .words("--mount --pid --fork --mount-proc")
            .args(arguments)
            .run()?;
        let rules = rig.nft("list ruleset")?;
        ensure!(rules.contains(sign), "{rules}");

        let mut subject = rig.subject()?;
        subject.run("s, u = tcp(), udp()")?;
        subject.bypasses("s")?;
        subject.bypasses("u")?;

        let address = rig.host().address(rig.family, PORT);
        let _server = start_echo(rig.preloaded(probe(rig.host(), format!("echo {address}")))?)?;
        for protocol in ["tcp", "udp"] {
            let before = rig.host().counters()?;
            probe(&rig.net.client, format!("ping {protocol} 0 {address}")).run()?;
            let sent = rig.host().counters()? - before;
            ensure!(
                sent.kernel_had_under(10),
                "{protocol}: {sent:?}\n{}",
                _server.stderr()
            );
        }

        subject.run(format!("closed = with_timeout(bound({}), 0.01)", PORT + 1))?;
        let sender = rig
            .net
            .client
            .enter(|| UdpSocket::bind(rig.net.client.address(rig.family, 0)))?;
        let read = "100 - sum(failures(lambda: closed.recv(9), 100).values())";
        for _ in 0..2 {
            (0..100).try_for_each(|_| sender.send_to(b"x", (address.ip(), PORT + 1)).map(drop))?;
            assert_eq!(subject.run(read)? == "0", closes_ports);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let second = scope.spawn(|| on(&[Way::Xdp], Family::V6, scenario));
        on(&[Way::Packet], Family::V4, scenario).and(second.join().unwrap())
    })
}

#[test]
fn ufw() -> Result<()> {
    costs_nothing("ufw", "ufw-before-input", true)
}

#[test]
fn firewalld() -> Result<()> {
    costs_nothing("firewalld", "filter_IN_public_allow", true)
}

#[test]
fn docker() -> Result<()> {
    costs_nothing("docker", "DOCKER-ISOLATION", false)
}
