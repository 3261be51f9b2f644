//! `xlio-fabric` beside libfabric's own providers.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xlio_tests::{Family, Network};

use super::report::{median, spread};
use crate::machine::Cpus;
use crate::table;

pub const PINGPONG: &str = "fabric";

/// A row's name, its provider, whether it is between two hosts, and the accelerated interfaces.
type Case = (&'static str, &'static str, bool, &'static str);

/// What the other rows between two hosts are compared with.
const BASELINE: &str = "xlio, kernel sockets";
const ALWAYS_ADOPTING: &str = "xlio, packet, XLIO_ALWAYS_ADOPT=1";

const CASES: [Case; 8] = [
    ("libfabric shm", "shm", false, ""),
    ("xlio, one host", "xlio", false, ""),
    ("libfabric tcp", "tcp", true, ""),
    ("libfabric net", "net", true, ""),
    (BASELINE, "xlio", true, ""),
    ("xlio, packet", "xlio", true, "veth0:packet"),
    (ALWAYS_ADOPTING, "xlio", true, "veth0:packet"),
    ("xlio, xdp", "xlio", true, "veth0:xdp"),
];

/// Half a round trip in microseconds.
fn pingpong_once(
    built: &Path,
    cpus: Cpus,
    (name, provider, is_remote, interfaces): Case,
    size: usize,
) -> Result<f64> {
    let (net, always_adopts) = (Network::new()?, name == ALWAYS_ADOPTING);
    let client = if is_remote { &net.client } else { &net.server };
    let iterations = match (size, is_remote) {
        (64, false) => 500_000,
        (64, true) => 50_000,
        // About a second, like the other workloads.
        _ => 3000,
    };
    let arguments = format!("-p {provider} -e rdm -S {size} -I {iterations}");
    let [server, client_command] =
        [(&net.server, cpus.server), (client, cpus.client)].map(|(host, cpu)| {
            host.command("fi_pingpong")
                .words(&arguments)
                .env("FI_PROVIDER_PATH", built)
                .env("XLIO_INTERFACES", interfaces)
                .env("XLIO_ALWAYS_ADOPT", always_adopts.to_string())
                .cpu(cpu)
        });
    let mut server = server.spawn()?;
    server.wait_for_port(47592)?;
    let output = client_command
        .arg(net.server.ip(Family::V4).to_string())
        .run()?;
    server.wait()?.success()?;
    let is_on_kernel = client.counters()?.by_kernel() > iterations / 2;
    let leaves_ring = size > 64 && !always_adopts;
    ensure!(
        is_on_kernel == (is_remote && (interfaces.is_empty() || leaves_ring)),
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
    let heading = ["", "64 B, µs", "vs kernel", "1 MiB, µs", "vs kernel"];
    let (mut rows, mut figures) = (vec![heading.map(String::from).to_vec()], json!({}));
    let baseline = CASES.iter().position(|case| case.0 == BASELINE);
    let baseline = &samples[baseline.context("no baseline")?];
    for ((name, _, is_remote, _), samples) in CASES.into_iter().zip(&samples) {
        let (mut row, mut gains) = (vec![name.to_string()], Vec::new());
        for (samples, baseline) in samples.iter().zip(baseline) {
            let values = || samples.iter().copied();
            let time = (median(values()).zip(spread(values())))
                .map(|(median, (least, most))| format!("{median:.2} ({least:.2}-{most:.2})"));
            let gain = (median(baseline.iter().copied()).zip(median(values())))
                .and_then(|(kernel, ours)| is_remote.then_some(kernel / ours));
            let cells = [time, gain.map(|gain| format!("{gain:.2}x"))];
            row.extend(cells.map(|cell| cell.unwrap_or_else(|| "-".into())));
            gains.push(gain);
        }
        rows.push(row);
        figures[name] = json!({
            "us_64": samples[0], "us_1m": samples[1], "vs_kernel_64": gains[0], "vs_kernel_1m": gains[1],
        });
    }
    println!("\nfi_pingpong, half a round trip");
    table::print(&rows);
    Ok(figures)
}
