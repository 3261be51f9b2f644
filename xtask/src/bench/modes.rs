//! The execution modes and the Ultra API beside the kernel, all driven by one program.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xlio_tests::{Family, Host, Network, Path, library};

use super::footprint::Usage;
use super::report::median;
use super::setup::PORT;
use crate::machine::Cpus;
use crate::table;

pub const MODES: &str = "modes";

/// Each load, the figure that matters, its heading, and the factor to its unit.
const LOADS: [(&str, &str, &str, f64); 3] = [
    ("rtt", "p50_us=", "round trip, µs", 1.0),
    (
        "stream",
        "per_second=",
        "64 kB writes, Gb/s",
        65_536.0 * 8.0 / 1e9,
    ),
    ("short", "per_second=", "short connections, k/s", 1e-3),
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Kernel,
    RunToCompletion,
    Workers,
    Ultra,
}

/// The figure, processor time at both ends for each message, and the client's allocations for each.
type Sample = [f64; 3];

pub fn run(cpus: Cpus, rounds: u32, seconds: u32, settings: &str) -> Result<Value> {
    let build = "build --quiet --release -p xlio-socket --example modes_bench";
    crate::execute(xlio_tests::cargo().args(build.split(' ')))?;
    let target = std::env::current_exe()?;
    let program = target
        .ancestors()
        .nth(2)
        .context("no target directory")?
        .join("release/examples/modes_bench");
    library()?;

    let modes = [
        Mode::Kernel,
        Mode::RunToCompletion,
        Mode::Workers,
        Mode::Ultra,
    ];
    let mut rows: Vec<_> = [String::new()]
        .into_iter()
        .chain(modes.map(|mode| format!("{mode:?}")))
        .map(|name| vec![name])
        .collect();
    let mut results = json!({});
    for load @ (name, _, heading, _) in LOADS {
        let mut samples = modes.map(|_| Vec::new());
        for round in 1..=rounds {
            for (mode, samples) in modes.iter().zip(&mut samples) {
                eprintln!("[{round}/{rounds}] modes {name} {mode:?}");
                samples.push(sample(&program, *mode, load, cpus, seconds, settings)?);
            }
        }
        rows[0].extend([heading, "CPU µs"].map(str::to_owned));
        for ((mode, samples), row) in modes.iter().zip(&samples).zip(&mut rows[1..]) {
            let [value, cpu, allocations] = [0, 1, 2]
                .map(|at| median(samples.iter().map(|sample| sample[at])).unwrap_or(f64::NAN));
            row.extend([format!("{value:.1}"), format!("{cpu:.1}")]);
            results[name][format!("{mode:?}")] = json!({ "median": value, "cpu_us": cpu, "allocations": allocations, "runs": samples });
        }
    }
    println!("\nModes on `packet`, at both ends. CPU is both ends' for each message");
    table::print(&rows);
    println!(
        "  An Ultra round trip makes {:.4} allocations\n",
        (results["rtt"]["Ultra"]["allocations"].as_f64()).unwrap_or(f64::NAN)
    );
    Ok(results)
}

fn sample(
    program: &std::path::Path,
    mode: Mode,
    (load, label, _, factor): (&str, &str, &str, f64),
    cpus: Cpus,
    seconds: u32,
    settings: &str,
) -> Result<Sample> {
    let net = Network::new()?;
    let address = net.server.address(Family::V4, PORT);
    let start = |host: &Host, cpu, load| {
        let api = if mode == Mode::Ultra {
            "veth0:packet"
        } else {
            "posix"
        };
        let command = host
            .command(program)
            .words(format!("{api} {load} {address} {seconds}"))
            .env("XLIO_INLINE_CONFIG", settings);
        match mode {
            Mode::Kernel | Mode::Ultra => command.cpu(cpu),
            Mode::RunToCompletion => command.cpu(cpu).path(Path::Packet),
            // With cores to spare, the scheduler finds one for each worker.
            Mode::Workers => command.path(Path::Packet).env("XLIO_WORKER_THREADS", "1"),
        }
        .spawn()
    };
    let mut server = start(&net.server, cpus.server, "serve")?;
    server.wait_for_stdout("ready")?;
    let mut client = start(&net.client, cpus.client, load)?;
    let used = || {
        anyhow::Ok((
            Usage::of(&net.client)?.cpu + Usage::of(&net.server)?.cpu,
            std::time::Instant::now(),
        ))
    };
    client.wait_for_stdout("warm")?;
    let before = used()?;
    std::thread::sleep(std::time::Duration::from_secs(seconds.into()).mul_f32(0.7));
    let after = used()?;
    let output = client.wait()?.success()?;

    let sent = net.client.counters()?;
    let on_kernel = mode == Mode::Kernel || (load == "short" && mode != Mode::Ultra);
    ensure!(
        on_kernel || sent.bypassed(),
        "{mode:?} did not bypass the kernel: {sent:?}"
    );
    let cores = (after.0 - before.0).div_duration_f64(after.1 - before.1);
    Ok([
        output.number_after(label)? * factor,
        cores * 1e6 / output.number_after("per_second=")?,
        output.number_after("allocations=")?,
    ])
}
