//! `xlio stats` and `xlio top`, on a program whose traffic is known.

use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Signal;
use serde_json::{Value, json};
use xlio_tests::{Family, Host, Network, Path, Process, require_root, wait_until};

use crate::xlio;

/// Descriptor 3 is a busy connection, 4 a listener, 5 busy UDP, 6 a connection with an option of
/// the kernel's, and 7 an unused one. At `SIGUSR1` it forks, or at `SIGUSR2` sends 1,000 more bytes.
const PROGRAM: &str = r#"
import os, select, signal, sys, time
from socket import *
peer = (sys.argv[1], 5201)
open('/proc/self/comm', 'w').write('=a,"b\\')
busy, listener, udp = create_connection(peer), create_server(('', 80)), socket(type=SOCK_DGRAM)
odd, unused = create_connection(peer), create_connection(peer)
odd.setsockopt(SOL_SOCKET, 60, 1)  # SO_ZEROCOPY
udp.connect(peer)
for _ in range(100):
    for s in busy, udp:
        s.send(bytes(10)), s.recv(10)
select.select([busy], [], [], 0.01)  # A peer on this core has answered before each read.
def fork(*_):
    if os.fork() == 0:
        mine = create_connection(peer)
        mine.setsockopt(SOL_SOCKET, 60, 1)
        print('child', os.getpid(), flush=True)
signal.signal(signal.SIGUSR1, fork)
signal.signal(signal.SIGUSR2, lambda *_: busy.send(bytes(1000)))
print('ready', flush=True)
time.sleep(80)
"#;

pub struct Talker {
    process: Process,
    _peers: (TcpListener, std::net::TcpStream, UdpSocket),
    pub net: Network,
}

impl Talker {
    pub fn start(path: Path, settings: &str) -> Result<Self> {
        let net = Network::new()?;
        let address = net.server.address(Family::V4, 5201);
        let listener = net.server.enter(|| TcpListener::bind(address))?;
        let udp = net.server.enter(|| UdpSocket::bind(address))?;
        udp.set_read_timeout(Some(Duration::from_secs(30)))?;
        let python = net
            .client
            .command("python3")
            .args(["-I", "-S", "-c", PROGRAM])
            .arg(address.ip().to_string());
        let mut process = python
            .path(path)
            .env("XLIO_INLINE_CONFIG", settings)
            .spawn()?;
        let (mut tcp, mut bytes) = (listener.accept()?.0, [0; 10]);
        for _ in 0..100 {
            tcp.read_exact(&mut bytes)?;
            tcp.write_all(&bytes[..7])?;
            let (_, from) = udp.recv_from(&mut bytes)?;
            udp.send_to(&bytes[..3], from)?;
        }
        process.wait_for_stdout("ready")?;
        Ok(Self {
            process,
            _peers: (listener, tcp, udp),
            net,
        })
    }

    /// From another network namespace.
    fn ask(&self, words: &str) -> Result<String> {
        Ok(xlio(
            &self.net.server,
            &format!("{words} -p {}", self.process.id()),
        )
        .run()?
        .stdout)
    }

    fn json(&self, words: &str) -> Result<Value> {
        let report: Value = serde_json::from_str(&self.ask(&format!("stats --json {words}"))?)?;
        Ok(report["processes"][0].clone())
    }
}

fn column(process: &Value, name: &str) -> Value {
    let sockets = process["sockets"].as_array().into_iter().flatten();
    sockets.map(|socket| socket[name].clone()).collect()
}

#[test]
fn the_rule_that_keeps_a_socket_on_the_kernel_is_named() -> Result<()> {
    let talker = Talker::start(Path::Packet, "")?;
    let rules = "table ip f { chain c { type filter hook prerouting priority 0; limit rate 9/second; }; \
                 chain o { type filter hook output priority 0; udp dport 5201 drop; }; }";
    talker.net.client.command("nft").arg(rules).run()?;
    let paths = json!(["kernel", "kernel", "kernel", "kernel", "kernel"]);
    wait_until("both move", || {
        Ok(column(&talker.json("")?, "path") == paths)
    })?;
    let reasons = column(&talker.json("")?, "reason");
    assert_eq!(
        reasons[0],
        "a firewall rule limits its rate: rule 3 of chain `ip f c`; accept its established flows earlier in that chain"
    );
    let for_udp = reasons[2].as_str().unwrap_or_default();
    assert!(
        for_udp.contains("rule ") && for_udp.contains("of chain `ip f "),
        "{reasons}"
    );
    Ok(())
}

#[test]
fn each_socket_has_its_path_or_its_reason_in_every_format() -> Result<()> {
    let talker = Talker::start(Path::Packet, "")?;
    let process = talker.json("")?;
    assert_eq!(column(&process, "fd"), json!([3, 4, 5, 6, 7]));
    assert_eq!(
        column(&process, "path"),
        json!(["packet", "kernel", "packet", "kernel", "kernel"])
    );
    assert_eq!(
        column(&process, "reason"),
        json!([
            null,
            "the kernel listens and shakes hands",
            null,
            "it has SO_ZEROCOPY, which only the kernel implements; turn that off in the program",
            "the library has seen too few of its sends and receives in this process; \
             XLIO_ADOPT_AFTER sets how many, and only those through the C library count; \
             a server that forks for each connection from another host or container needs a few thousand more"
        ])
    );
    for (socket, answer) in [(0, 7), (2, 3)] {
        let count = |name| process["sockets"][socket][name].as_u64().unwrap_or(0);
        let exchanges = count("tx_bytes") / 10;
        assert!(
            (50..100).contains(&exchanges) && (count("rx_bytes") / answer).abs_diff(exchanges) <= 1,
            "{process:#}"
        );
    }
    assert!(process["engines"][0]["rx_frames"].as_u64() >= Some(100));
    assert_eq!(column(&talker.json("-s 4,6-9")?, "fd"), json!([4, 6, 7]));

    let csv = talker.ask("stats --csv -C copy.csv")?;
    assert!(
        csv.lines().count() == 7 && csv.contains(r#","'=a,""b\",socket,3,tcp,"#),
        "{csv}"
    );
    assert_eq!(
        std::fs::read_to_string(talker.net.server.dir().join("copy.csv"))?
            .lines()
            .count(),
        7
    );
    let metrics = talker.ask("stats --prometheus")?;
    for line in [
        r#"program="=a,\"b\\",path="kernel"} 3"#,
        "# TYPE xlio_engine_rx_drops_total counter\n",
        "# TYPE xlio_engine_pool_bytes gauge\n",
    ] {
        assert!(metrics.contains(line), "{metrics}");
    }
    for (view, heading) in [
        (1, "REASON"),
        (2, "RTT_USEC"),
        (3, "cwnd="),
        (5, "established"),
        (6, "POOL_BYTES"),
    ] {
        let table = talker.ask(&format!("stats -v {view}"))?;
        assert!(table.contains(heading), "{table}");
    }
    let top = talker.ask("top -c 1 -i 0.1")?;
    assert!(
        top.contains("sockets: 5, accelerated: 2") && top.contains("RX_BYTES/S"),
        "{top}"
    );
    assert_eq!(talker.process.stderr(), "");
    Ok(())
}

#[test]
fn changes_are_counted_and_a_child_has_a_board_of_its_own() -> Result<()> {
    let mut talker = Talker::start(Path::Packet, "")?;
    let before = talker.json("")?;
    let watch = format!(
        "stats --json -d 2 -c 0 -i 0.1 -s 3 -p {}",
        talker.process.id()
    );
    let mut watcher = xlio(&talker.net.server, &watch).spawn()?;
    watcher.wait_for_stdout(r#""tx_bytes":0"#)?;
    talker.process.signal(Signal::USR2)?;
    watcher.wait_for_stdout(r#""tx_bytes":1000"#)?;

    talker.process.signal(Signal::USR1)?;
    talker
        .process
        .wait_for("the child", |it| it.stdout().lines().count() == 2)?;
    let child = talker
        .process
        .stdout()
        .replace("ready\nchild", "stats --json -p");
    let child = xlio(&talker.net.server, &child).run()?.stdout;
    assert!(child.contains(r#""engines":[]"#), "{child}");
    assert_eq!(column(&talker.json("")?, "path"), column(&before, "path"));
    Ok(())
}

#[test]
fn upstreams_flags_reach_the_running_log() -> Result<()> {
    let mut talker = Talker::start(Path::Packet, "")?;
    talker.ask("stats -F -S 5 info")?;
    talker.ask("stats --dump neigh")?;
    let log = talker.process.stderr();
    assert!(
        log.lines().count() == 2
            && log.contains("socket fd=5")
            && log.contains("neighbour ifindex"),
        "{log}"
    );
    talker.ask("stats -l details -D 1")?;
    talker
        .net
        .client
        .command("ip")
        .words("link set veth0 down")
        .run()?;
    talker.process.wait_for("a line of details", |it| {
        it.stderr().contains("xlio: details: tid=")
    })
}

#[test]
fn the_settings_limit_label_and_end_the_statistics() -> Result<()> {
    let talker = Talker::start(Path::Packet, "fd_num=1; shmem_dir=/run/a; cpu_usage=1")?;
    let process = talker.json("-k /run/a")?;
    let counted = [0, 2].map(|socket| process["sockets"][socket]["tx_bytes"].is_u64());
    assert_eq!(
        (counted, &process["sockets"][2]["path"]),
        ([true, false], &json!("packet"))
    );
    assert!(process["spin_usec"].as_u64() > Some(0), "{process:#}");
    assert_eq!(talker.json("-k /run/b")?, Value::Null);
    assert_eq!(talker.json("-n nginx")?, Value::Null);

    let silent = Talker::start(Path::Packet, "shmem_dir=")?.json("")?;
    assert_eq!(
        silent["sockets"][0]["reason"],
        "the process publishes no statistics"
    );
    Ok(())
}

#[test]
fn same_host_connections_are_found_without_a_process_id() -> Result<()> {
    let host = Host::alone()?;
    let group = host.dir().display().to_string();
    let preloaded = |program, words| {
        host.command(program)
            .words(words)
            .preload()
            .env("XLIO_STATS_SHMEM_DIR", &group)
            .spawn()
    };
    let mut server = preloaded("redis-server", "--port 5201")?;
    server.wait_for_port(5201)?;
    let _client = preloaded("redis-cli", "-p 5201 -r 50000 -i 0.001 ping")?;
    wait_until("both ends show as local", || {
        let report = xlio(&host, "stats --json -f -k").arg(&group).run()?.stdout;
        Ok(report.matches(r#""path":"local""#).count() == 2)
    })
}

#[test]
fn another_user_reads_nothing() -> Result<()> {
    if !require_root("another user") {
        return Ok(());
    }
    let talker = Talker::start(Path::Packet, "")?;
    let host = &talker.net.client;
    // The build directory may be closed to that user.
    let command = std::fs::File::open(env!("CARGO_BIN_EXE_xlio")).context("no command")?;
    let words = format!(
        "--reuid 65534 --regid 65534 --clear-groups /proc/self/fd/0 stats -p {}",
        talker.process.id()
    );
    let refused = host
        .command("setpriv")
        .words(words)
        .stdin(command)
        .output()?;
    assert!(
        refused.stdout.is_empty() && refused.stderr.contains("another user's"),
        "{refused}"
    );
    Ok(())
}

#[test]
fn workers_and_ultra_groups_are_named_and_not_counted() -> Result<()> {
    let talker = Talker::start(Path::Packet, "worker_threads=2")?;
    let (table, metrics) = (talker.ask("stats -v 6")?, talker.ask("stats --prometheus")?);
    assert!(
        table.contains("WORKER") && !table.contains("GROUP"),
        "{table}"
    );
    assert!(
        metrics.contains(",worker=\"") && !metrics.contains("worker_total"),
        "{metrics}"
    );

    let (net, preload) = (Network::new()?, concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let compile = net.server.command("cc").arg(format!("-I{preload}/include"));
    compile
        .arg(format!("{preload}/examples/ultra_server.c"))
        .arg(xlio_tests::library()?)
        .run()?;
    let mut server = net
        .server
        .command(net.server.dir().join("a.out"))
        .arg("5201")
        .path(Path::Packet)
        .spawn()?;
    server.wait_for_stdout("ready")?;
    let address = net.server.address(Family::V4, 5201);
    let mut clients = Vec::new();
    for len in [3, 5] {
        let mut client = net.client.enter(|| std::net::TcpStream::connect(address))?;
        client.write_all(&[0; 5][..len])?;
        client.read_exact(&mut [0; 5][..len])?;
        clients.push(client);
    }
    for (words, expected) in [
        ("", json!([null, 3, 5])),
        ("-d 2 -i 0.1", json!([null, 0, 0])),
    ] {
        let report = xlio(
            &net.server,
            &format!("stats --json {words} -p {}", server.id()),
        )
        .run()?;
        let process = &serde_json::from_str::<Value>(&report.stdout)?["processes"][0];
        assert_eq!(column(process, "rx_bytes"), expected, "{report}");
        assert_eq!(column(process, "group"), json!([0, 0, 0]));
        assert_eq!(
            column(process, "path"),
            json!(["packet", "packet", "packet"])
        );
    }
    Ok(())
}
