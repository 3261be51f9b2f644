//! The harness itself: every other test's evidence rests on it.

use std::net::UdpSocket;
use std::time::Duration;

use anyhow::Result;
use xlio_tests::{Family, Host, Network, Signal, wait_until};

const PROBE: &str = env!("CARGO_BIN_EXE_probe");

#[test]
fn kernel_traffic_is_counted_and_never_passes_for_bypassed() -> Result<()> {
    let net = Network::builder().links(2).queues(4).build()?;
    for family in Family::ALL {
        let address = std::net::SocketAddr::new(net.server.ip_on(1, family), 7);
        let mut server = net
            .server
            .command(PROBE)
            .words(format!("echo {address}"))
            .spawn()?;
        server.wait_for_stdout("ready")?;
        for protocol in ["tcp", "udp"] {
            let before = net.client.counters()?;
            let ping = net
                .client
                .command(PROBE)
                .words(format!("ping {protocol} 0 {address}"))
                .run()?;
            let sent = net.client.counters()? - before;
            let counted = if protocol == "tcp" {
                sent.tcp_out_segs
            } else {
                sent.udp_out_datagrams
            };
            assert!(counted as f64 >= ping.number_after("rounds=")?, "{sent:?}");
            assert!(sent.frames >= 2000 && !sent.bypassed(), "{sent:?}");
        }
    }
    assert!(net.client.counters_on(0)?.frames < 100);
    Ok(())
}

#[test]
fn routes_use_cubic_and_lead_nowhere_else() -> Result<()> {
    let net = Network::new()?;
    for (flag, subnet) in [("-4", "198.18.0.0/24"), ("-6", "fd00::/64")] {
        let routes = net.client.command("ip").args([flag, "route"]).run()?.stdout;
        let routes: Vec<_> = routes
            .lines()
            .filter(|route| !route.starts_with("fe80"))
            .collect();
        assert!(
            matches!(routes[..], [route] if route.starts_with(subnet) && route.contains("cubic")),
            "{routes:?}"
        );
    }
    let loopback = net.client.command("ip").words("route get 127.0.0.1");
    let route = loopback.run()?.stdout;
    assert!(route.contains("cubic"), "{route}");
    Ok(())
}

#[test]
fn loss_drops_its_share() -> Result<()> {
    let net = Network::builder().loss(0.0).build()?;
    for family in Family::ALL {
        let receiver = net
            .server
            .enter(|| UdpSocket::bind(net.server.address(family, 9)))?;
        let sender = net
            .client
            .enter(|| UdpSocket::bind(net.client.address(family, 9)))?;
        receiver.set_read_timeout(Some(Duration::from_millis(500)))?;
        for (percent, expected) in [(0.0, 100..=100), (50.0, 20..=80), (100.0, 0..=0)] {
            net.set_loss(percent)?;
            for _ in 0..100 {
                sender.send_to(b"x", receiver.local_addr()?)?;
            }
            let arrived = std::iter::from_fn(|| receiver.recv(&mut [0]).ok()).count();
            assert!(
                expected.contains(&arrived),
                "{arrived} of 100 arrived at {percent}% loss"
            );
        }
    }
    Ok(())
}

#[test]
fn a_program_past_its_limit_fails_with_its_output() -> Result<()> {
    let host = Host::alone()?;
    let command = host
        .command("sh")
        .args(["-c", "printf %s%s stu ck; sleep 60"]);
    let mut process = command.limit(Duration::from_millis(50)).spawn()?;
    process.wait_for_stdout("stuck")?;
    assert!(process.wait().unwrap_err().to_string().contains("stuck"));
    Ok(())
}

/// Runs itself again as the process to be killed.
#[test]
fn daemons_and_files_vanish_when_their_owner_is_killed() -> Result<()> {
    let host = Host::alone()?;
    if std::env::var_os("AS_OWNER").is_some() {
        let daemon = host
            .command("sh")
            .args(["-c", "setsid sleep 60 & echo $!"])
            .run()?;
        println!(
            "\nleft {} {} end",
            daemon.stdout.trim(),
            host.dir().display()
        );
        std::thread::sleep(Duration::from_secs(60));
        return Ok(());
    }
    let owner = host
        .command(std::env::current_exe()?)
        .args(["daemons_and_files", "--nocapture"]);
    let mut owner = owner.env("AS_OWNER", "1").spawn()?;
    owner.wait_for_stdout(" end")?;
    let stdout = owner.stdout();
    let words: Vec<_> = stdout
        .split_whitespace()
        .skip_while(|word| *word != "left")
        .collect();
    let traces = [format!("/proc/{}/ns/net", words[1]), words[2].to_owned()];
    let remaining = || {
        traces
            .iter()
            .filter(|path| std::fs::metadata(path).is_ok())
            .count()
    };
    assert_eq!(remaining(), 2);
    owner.stop(Signal::KILL)?;
    wait_until("the daemon and the directory are gone", || {
        Ok(remaining() == 0)
    })
}
