//! `xlio-fabric` beside libfabric's own providers.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xlio_tests::{Family, Network};

use crate::machine::Cpus;
use crate::table;

pub const PINGPONG: &str = "fabric";

/// A row's name, its provider, whether it is between two hosts, and the accelerated interfaces.
const CASES: [(&str, &str, bool, &str); 7] = [
    ("libfabric shm", "shm", false, ""),
    ("xlio, one host", "xlio", false, ""),
    ("libfabric tcp", "tcp", true, ""),
    ("libfabric net", "net", true, ""),
    ("xlio, kernel sockets", "xlio", true, ""),
    ("xlio, packet", "xlio", true, "veth0:packet"),
    ("xlio, xdp", "xlio", true, "veth0:xdp"),
];

/// Half a round trip in microseconds.
fn pingpong_once(
    built: &Path,
    cpus: Cpus,
    (_, provider, is_remote, interfaces): (&str, &str, bool, &str),
    size: usize,
) -> Result<f64> {
    let net = Network::new()?;
    let client = if is_remote { &net.client } else { &net.server };
    let iterations = match (size, is_remote) {
        (64, false) => 500_000,
        (64, true) => 50_000,
        _ => 1000,
    };
    let arguments = format!("-p {provider} -e rdm -S {size} -I {iterations}");
    let [server, client_command] =
        [(&net.server, cpus.server), (client, cpus.client)].map(|(host, cpu)| {
            host.command("fi_pingpong")
                .words(&arguments)
                .env("FI_PROVIDER_PATH", built)
                .env("XLIO_INTERFACES", interfaces)
                .cpu(cpu)
        });
    let mut server = server.spawn()?;
    server.wait_for_port(47592)?;
    let output = client_command
        .arg(net.server.ip(Family::V4).to_string())
        .run()?;
    server.wait()?.success()?;
    let is_on_kernel = client.counters()?.by_kernel() > iterations / 2;
    ensure!(
        is_on_kernel == (is_remote && interfaces.is_empty()),
        "the traffic took another path"
    );
    // Its own time column has two decimals; the rate has more digits.
    let rate = output
        .stdout
        .split_whitespace()
        .nth_back(2)
        .context("no result")?;
    Ok(size as f64 / rate.parse::<f64>()?)
}

pub fn pingpong(built: &Path, cpus: Cpus, rounds: u32) -> Result<Value> {
    let mut samples = CASES.map(|_| [Vec::new(), Vec::new()]);
    for _ in 0..rounds {
        for (column, size) in [64, 1 << 20].into_iter().enumerate() {
            for (case, samples) in CASES.into_iter().zip(&mut samples) {
                match pingpong_once(built, cpus, case, size) {
                    Ok(micros) => samples[column].push(micros),
                    // Not every libfabric has `net`, and XDP takes real root.
                    Err(error) if case.1 == "net" || case.3.ends_with("xdp") => {
                        eprintln!("{}: {error:#}", case.0)
                    }
                    Err(error) => return Err(error.context(case.0)),
                }
            }
        }
    }
    let mut rows = vec![["", "64 B, µs", "1 MiB, µs"].map(String::from).to_vec()];
    let mut figures = json!({});
    for ((name, ..), samples) in CASES.iter().zip(&mut samples) {
        let cells = samples.each_mut().map(|samples| {
            samples.sort_by(f64::total_cmp);
            match samples[..] {
                [] => "-".into(),
                [least, .., most] => {
                    format!("{:.2} ({least:.2}-{most:.2})", samples[samples.len() / 2])
                }
                [only] => format!("{only:.2}"),
            }
        });
        rows.push([name.to_string()].into_iter().chain(cells).collect());
        figures[name] = json!({ "us_64": samples[0], "us_1m": samples[1] });
    }
    println!("\nfi_pingpong, half a round trip");
    table::print(&rows);
    Ok(figures)
}
