//! Running sockperf, redis-benchmark, iperf3 and the probe, and reading their results.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use xlio_tests::Output;

use super::Variant;
use super::setup::{Figures, PORT, Setup, redis_figures};
use crate::probe;

pub fn sockperf(
    setup: &Setup<'_>,
    mode: &str,
    protocol: &str,
    read: fn(&Output) -> Result<Figures>,
) -> Result<(Figures, String)> {
    let target = format!("{protocol} -i {}", setup.ip());
    sockperf_at(setup, mode, &target, read)
}

pub fn multicast(setup: &Setup<'_>) -> Result<(Figures, String)> {
    for host in [&setup.net.client, &setup.net.server] {
        host.command("ip")
            .words("route add 239.0.0.0/8 dev veth0")
            .run()?;
    }
    sockperf_at(setup, "ping-pong --full-rtt", "-i 239.1.1.1", round_trip)
}

fn sockperf_at(
    setup: &Setup<'_>,
    mode: &str,
    target: &str,
    read: fn(&Output) -> Result<Figures>,
) -> Result<(Figures, String)> {
    let spin = if setup.variant == Variant::Spinning {
        "--nonblocked"
    } else {
        ""
    };
    let common = format!("{target} {spin} -p {PORT}");
    setup.measure(
        setup
            .net
            .server
            .command("sockperf")
            .words(format!("server {common}")),
        setup
            .client_host()
            .command("sockperf")
            .words(format!("{mode} {common} -m 64 -t {}", setup.seconds)),
        read,
    )
}

pub fn round_trip(output: &Output) -> Result<Figures> {
    let percentile = |rank| output.number_after(&format!("percentile {rank} ="));
    Ok(Figures {
        value: percentile("50.000")?,
        tail: Some([percentile("99.000")?, percentile("99.900")?]),
    })
}

pub fn message_rate(output: &Output) -> Result<Figures> {
    Ok(Figures {
        value: output.number_after("Message Rate is")? / 1e3,
        tail: None,
    })
}

pub fn redis(setup: &Setup<'_>) -> Result<(Figures, String)> {
    // redis-benchmark runs for a number of requests, not a time.
    let requests = 100_000 * setup.seconds;
    let socket = setup.endpoint(PORT);
    let (listen, target) = match setup.variant {
        Variant::Unix => (format!("--unixsocket {socket}"), format!("-s {socket}")),
        _ => (String::new(), format!("-h {} -p {PORT}", setup.ip())),
    };
    let client = format!("{target} -t get -c 50 -n {requests} --precision 3");
    setup.measure(
        setup
            .net
            .server
            .command("redis-server")
            .words(format!("--port {PORT} {listen} --protected-mode no --save"))
            .arg(""),
        setup.client_host().command("redis-benchmark").words(client),
        redis_figures,
    )
}

pub fn iperf3(setup: &Setup<'_>, direction: &str, bits_per_unit: f64) -> Result<(Figures, String)> {
    let client = format!(
        "--client {} --port {PORT} --time {} --json {direction}",
        setup.ip(),
        setup.seconds
    );
    setup.measure(
        setup
            .net
            .server
            .command("iperf3")
            .words(format!("--server --port {PORT}")),
        setup.client_host().command("iperf3").words(client),
        |output| {
            let report: serde_json::Value = serde_json::from_str(&output.stdout)?;
            let rate = report["end"]["sum_received"]["bits_per_second"].as_f64();
            Ok(Figures {
                value: rate.with_context(|| output.to_string())? / bits_per_unit,
                tail: None,
            })
        },
    )
}

/// The server is the kernel's. The client is not pinned, since its keeper would share the core.
pub fn first_adoption(setup: &Setup<'_>) -> Result<(Figures, String)> {
    let (net, address) = (&setup.net, SocketAddr::new(setup.ip(), PORT));
    let mut server = probe(&net.server, &format!("echo {address}"))?.spawn()?;
    server.wait_for_port(PORT)?;
    let client = probe(&net.client, &format!("longest 0.2 {address}"))?;
    let output = setup.unpinned(client, 0).run()?;
    let sent = net.client.counters()?;
    ensure!(
        setup.variant == Variant::Kernel || sent.frames > sent.by_kernel() + 100,
        "it was not adopted: {sent:?}"
    );
    let value = output.number_after("longest_us=")?;
    Ok((Figures { value, tail: None }, output.stderr))
}
