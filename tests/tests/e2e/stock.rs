//! Stock programs, as client and as server.

use std::fs::File;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};
use xlio_tests::probe::{digest, payload};
use xlio_tests::{Command, Family, Network, Path, Process, Signal, library};

use crate::matrix::{Case, logged, prove};
use crate::{PORT, probe, start_echo};

// Debian's sockperf has no IPv6, so `udp_echo` stands in for it there.
matrix! {
    redis: [v4 V4, v6 V6];
    sockperf_tcp: [v4 V4];
    sockperf_udp: [v4 V4];
    udp_echo: [v4 V4, v6 V6];
    iperf3: [v4 V4, v6 V6];
    curl: [v4 V4, v6 V6];
}

fn listen(command: Command<'_>) -> Result<Process> {
    let mut server = command.spawn()?;
    server.wait_for_port(PORT)?;
    Ok(server)
}

fn redis(case: &Case) -> Result<()> {
    let server = case
        .net
        .server
        .command("redis-server")
        .words(format!("--port {PORT} --protected-mode no"));
    let mut server = case.server(server).spawn()?;
    server.wait_for_stdout("Ready to accept")?;
    let load = format!(
        "-h {} -p {PORT} -c 10 -n 10000 -t incr,set,get -d 2000",
        case.address().ip()
    );
    case.client(case.net.client.command("redis-benchmark").words(load))
        .run()?;
    case.prove()?;

    let mut stream = case
        .net
        .client
        .enter(|| TcpStream::connect(case.address()))?;
    stream.write_all(b"GET counter:__rand_int__\r\nSTRLEN key:__rand_int__\r\nQUIT\r\n")?;
    let mut replies = String::new();
    stream.read_to_string(&mut replies)?;
    assert_eq!(replies, "$5\r\n10000\r\n:2000\r\n+OK\r\n");
    server.stop(Signal::TERM)?.success().map(drop)
}

fn sockperf(
    net: &Network,
    options: &str,
    server: impl Fn(Command<'_>) -> Command<'_>,
    client: impl Fn(Command<'_>) -> Command<'_>,
) -> Result<()> {
    let options = format!("{options} -i {} -p {PORT}", net.server.ip(Family::V4));
    let server = listen(server(
        net.server
            .command("sockperf")
            .words(format!("server {options}")),
    ))?;
    let client = client(
        net.client
            .command("sockperf")
            .words(format!("ping-pong {options} -m 64 -t 1 --data-integrity")),
    );
    let client = client.run()?;
    // sockperf succeeds whatever happened, and prints this line only if replies came.
    let clean = "dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0";
    ensure!(
        client.stdout.contains(clean) && !client.stdout.contains("ERROR"),
        "{client}"
    );
    server.stop(Signal::INT)?.success().map(drop)
}

fn sockperf_tcp(case: &Case) -> Result<()> {
    sockperf(
        &case.net,
        "--tcp",
        |command| case.server(command),
        |command| case.client(command),
    )?;
    case.prove()
}

fn sockperf_udp(case: &Case) -> Result<()> {
    sockperf(
        &case.net,
        "",
        |command| case.server(command),
        |command| case.client(command),
    )?;
    case.prove()
}

fn sockperf_through_dlopen(path: Path) -> Result<()> {
    if !path.is_testable() {
        return Ok(());
    }
    let load = format!("--load-vma={}", library()?.display());
    for protocol in ["--tcp", ""] {
        let net = Network::new()?;
        let interfaces = format!("veth0:{path}");
        sockperf(
            &net,
            protocol,
            |server| {
                logged(
                    server
                        .arg(&load)
                        .always_adopting(true)
                        .env("XLIO_INTERFACES", &interfaces),
                )
            },
            |client| {
                logged(
                    client
                        .arg(&load)
                        .always_adopting(true)
                        .env("XLIO_INTERFACES", &interfaces),
                )
            },
        )?;
        prove(&net.client, path)?;
        prove(&net.server, path)?;
    }
    Ok(())
}

#[test]
fn sockperf_through_dlopen_on_packet() -> Result<()> {
    sockperf_through_dlopen(Path::Packet)
}

#[test]
fn sockperf_through_dlopen_on_xdp() -> Result<()> {
    sockperf_through_dlopen(Path::Xdp)
}

fn udp_echo(case: &Case) -> Result<()> {
    let _server =
        start_echo(case.server(probe(&case.net.server, format!("echo {}", case.address()))))?;
    case.client(probe(
        &case.net.client,
        format!("ping udp 0 {}", case.address()),
    ))
    .run()?;
    case.prove()
}

/// The server's socket is dual-stack, so the IPv4 cases reach it through mapped addresses.
fn iperf3(case: &Case) -> Result<()> {
    const BYTES: u64 = 256 << 20;
    let mut server = case
        .server(
            case.net
                .server
                .command("iperf3")
                .words(format!("-s -p {PORT} --forceflush")),
        )
        .spawn()?;
    for (earlier, direction) in ["", "--reverse"].into_iter().enumerate() {
        server.wait_for("it listens", |server| {
            server.stdout().matches("Server listening").count() > earlier
        })?;
        let options = format!(
            "-c {} -p {PORT} -n {BYTES} --json {direction}",
            case.address().ip()
        );
        let client = case
            .client(case.net.client.command("iperf3").words(options))
            .run()?;
        let report: serde_json::Value = serde_json::from_str(&client.stdout)?;
        // The receiver stops counting when the sender is done, with data still in flight.
        ensure!(
            report["end"]["sum_received"]["bytes"].as_u64() > Some(BYTES / 10 * 9),
            "{client}"
        );
    }
    case.prove()
}

/// Downloads a file and uploads it again.
fn curl(case: &Case) -> Result<()> {
    const BYTES: u64 = 128 << 20;
    let _server = listen(case.server(probe(
        &case.net.server,
        format!("http {BYTES} {}", case.address()),
    )))?;
    let curl = |action| {
        let options = format!(
            "-q -sS --fail --globoff {action} file http://{}/file",
            case.address()
        );
        case.client(case.net.client.command("curl").words(options))
            .run()
    };
    let expected = payload(std::io::sink(), BYTES, 0)?;
    curl("--output")?;
    assert_eq!(
        digest(File::open(case.net.client.dir().join("file"))?)?,
        expected
    );
    assert_eq!(curl("--upload-file")?.stdout, expected);
    case.prove()
}
