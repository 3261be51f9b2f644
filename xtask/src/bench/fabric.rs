//! `xlio-fabric` beside libfabric's own providers, and MXL flows beside a bare copy.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xlio_tests::{Family, Host, Network, Signal};

use crate::machine::Cpus;
use crate::table;

pub const PINGPONG: &str = "fabric";
pub const MXL: &str = "mxl";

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

const ID: &str = "5fbec3b1-1b0f-417d-9059-8b94a47197ed";
const GRAIN: usize = 22_118_400;

/// Milliseconds to copy one grain between two rings like the flow's.
fn bare_copy() -> f64 {
    let (from, mut to) = (vec![1u8; 11 * GRAIN], vec![2u8; 11 * GRAIN]);
    let start = Instant::now();
    for _ in 0..5 {
        for (from, to) in from.chunks(GRAIN).zip(to.chunks_mut(GRAIN)) {
            std::hint::black_box(to).copy_from_slice(std::hint::black_box(from));
        }
    }
    start.elapsed().as_secs_f64() * 1e3 / 55.0
}

/// Grains, losses, mean and worst latency, and the CPU time of each side for a grain.
fn carry(
    built: &Path,
    [near, far]: [&Host; 2],
    provider: &str,
    interfaces: &str,
    duration: Duration,
) -> Result<[f64; 6]> {
    let directory = tempfile::tempdir_in("/dev/shm")?;
    let root = directory.path().display();
    ["source", "copy"]
        .iter()
        .try_for_each(|domain| fs::create_dir(directory.path().join(domain)))?;
    let (flow, demo) = (built.join("mxl-flow"), built.join("mxl-fabrics-demo"));
    let definition = near
        .command(&flow)
        .words(format!(
            "define video --size 3840x2160 --rate 60000/1001 --id {ID}"
        ))
        .run()?;
    fs::write(directory.path().join("flow.json"), definition.stdout)?;
    let start = |host: &Host, program: &Path, arguments: String, ready: &str| {
        let command = host
            .command(program)
            .words(arguments)
            .env("XLIO_INTERFACES", interfaces);
        let mut process = command.limit(duration + Duration::from_secs(60)).spawn()?;
        process.wait_for_stdout(ready).map(|()| process)
    };
    let _generator = start(
        near,
        &flow,
        format!("generate -d {root}/source -f {root}/flow.json"),
        "Writing",
    )?;
    let target = start(
        far,
        &demo,
        format!("-d {root}/copy -f {root}/flow.json -p {provider} -t {root}/info"),
        "Target info",
    )?;
    let initiator = start(
        near,
        &demo,
        format!("-i -d {root}/source -f {ID} -t @{root}/info"),
        "Connected",
    )?;
    std::thread::sleep(duration);
    let (sent, received) = (
        initiator.stop(Signal::INT)?.success()?,
        target.stop(Signal::INT)?.success()?,
    );
    ensure!(
        provider == "shm" || near.counters()?.bypassed() != interfaces.is_empty(),
        "the traffic took another path"
    );
    let number = |output: &xlio_tests::Output, label: &str| -> Result<f64> {
        let total = &output.stdout[output.stdout.find("Total:").context("no total")?..];
        Ok(total
            .split_once(label)
            .and_then(|(_, rest)| rest.split_whitespace().next())
            .context("no such figure")?
            .parse()?)
    };
    let here = |label| number(&received, label);
    Ok([
        here("Total:")?,
        here("lost")?,
        here("latency")?,
        here("worst")?,
        number(&sent, "CPU")?,
        here("CPU")?,
    ])
}

pub fn mxl(built: &Path, duration: Duration) -> Result<Value> {
    let heading = [
        "",
        "grains",
        "lost",
        "latency, ms",
        "worst",
        "CPU: initiator, ms",
        "target",
    ];
    let (mut rows, mut figures) = (vec![heading.map(String::from).to_vec()], json!({}));
    for (name, provider, interfaces) in [
        ("shm", "shm", ""),
        ("tcp, kernel sockets", "tcp", ""),
        ("tcp, packet", "tcp", "veth0:packet"),
    ] {
        let net = Network::new()?;
        let hosts = [
            &net.client,
            if provider == "shm" {
                &net.client
            } else {
                &net.server
            },
        ];
        let numbers = carry(built, hosts, provider, interfaces, duration).context(name)?;
        rows.push(
            [name.into()]
                .into_iter()
                .chain(numbers.iter().map(f64::to_string))
                .collect(),
        );
        figures[name] = heading[1..]
            .iter()
            .zip(numbers)
            .map(|(key, number)| (key.to_string(), number))
            .collect();
    }
    let copy = bare_copy();
    figures["bare copy, ms"] = copy.into();
    println!("\n2160p59.94 v210 for {duration:?}, with its generator on the same cores");
    table::print(&rows);
    println!("  A bare copy of a grain takes {copy:.2} ms\n");
    Ok(figures)
}
