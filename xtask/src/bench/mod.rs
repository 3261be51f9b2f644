//! `cargo xtask bench`: stock tools, pinned, on the kernel and the library in alternating runs.

mod chart;
mod fabric;
mod flex;
mod floor;
mod footprint;
mod gunicorn;
mod memcached;
mod mlx5;
mod modes;
mod mpi;
mod mxl;
mod native;
mod nginx;
mod parts;
mod policy;
mod report;
mod services;
mod setup;
mod streams;
mod threads;
mod tools;
mod workloads;

use std::path::PathBuf;
use std::{fmt, fs};

use anyhow::{Context, Result, ensure};
use clap::builder::PossibleValuesParser;
use serde_json::json;
use xlio_tests::{Counters, Network, Path, become_root, library};

use crate::machine::{self, Cpus};
use crate::packages;
use floor::Floor;
use setup::{Figures, Setup};
use workloads::{CYCLES, Kind, WORKLOADS, Workload};

/// Segments that fifty connections may send before they move. The kernel sends ten times more in a second.
const FIRST_EXCHANGES: u64 = 6000;
/// Segments that the kernel sends of a flood while a ring is being opened, in up to 0.1 s.
const WHILE_OPENING: u64 = 40_000;

#[derive(clap::Args)]
pub struct Options {
    /// The workloads to run [default: all but cycles]
    #[arg(value_parser = PossibleValuesParser::new(WORKLOADS.iter().map(|workload| workload.name).chain([modes::MODES, native::NAME, fabric::PINGPONG, mpi::NAME, mxl::NAME, parts::STACK, policy::ADMISSION, mlx5::NAME, flex::NAME, threads::NAME])))]
    workloads: Vec<String>,
    /// Of the library's variants, run only these
    #[arg(long, value_delimiter = ',', value_parser = ["packet", "xdp", "packet-server", "xdp-server"])]
    only: Vec<String>,
    /// One round of one second
    #[arg(long, conflicts_with_all = ["rounds", "seconds"])]
    quick: bool,
    /// Runs of each variant
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=100))]
    rounds: u32,
    /// Length of each run
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=60))]
    seconds: u32,
    /// Connections in the cycles workload
    #[arg(long, default_value_t = 1_000_000)]
    cycles: u32,
    /// A setting for the preloaded socket programs, as in XLIO_INLINE_CONFIG
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Also draw the README's chart, from its workloads if none are named
    #[arg(long, value_name = "FILE.svg")]
    chart: Option<PathBuf>,
    /// Where to write the results [default: bench.json, beside the library]
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

/// One way to run a workload.
#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Kernel,
    /// The kernel at its fastest: non-blocking sockets in a busy loop.
    Spinning,
    /// The kernel, on a Unix socket instead of TCP.
    Unix,
    Both(Path),
    ServerOnly(Path),
}

impl Variant {
    /// The client's path and the server's.
    fn paths(self) -> [Path; 2] {
        match self {
            Self::Kernel | Self::Spinning | Self::Unix => [Path::Kernel; 2],
            Self::Both(path) => [path; 2],
            Self::ServerOnly(path) => [Path::Kernel, path],
        }
    }
}

impl fmt::Display for Variant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel => f.write_str("kernel"),
            Self::Spinning => f.write_str("kernel-spinning"),
            Self::Unix => f.write_str("kernel-unix"),
            Self::Both(path) => write!(f, "{path}"),
            Self::ServerOnly(path) => write!(f, "{path}-server"),
        }
    }
}

struct Sample {
    figures: Figures,
    /// What the client's host and the server's sent.
    sent: [Counters; 2],
}

/// All runs of one variant of a workload.
struct Series {
    variant: Variant,
    samples: Vec<Sample>,
    failures: Vec<String>,
}

pub fn run(mut options: Options) -> Result<()> {
    if options.chart.is_some() && options.workloads.is_empty() {
        options.workloads = chart::workloads();
    }
    let is_chosen = |names: &[String], name: &str| {
        names.is_empty() || names.iter().any(|chosen| chosen == name)
    };
    let workloads: Vec<_> = WORKLOADS
        .iter()
        .filter(|workload| is_chosen(&options.workloads, workload.name))
        .filter(|workload| workload.name != CYCLES || !options.workloads.is_empty())
        .collect();
    let (rounds, seconds) = if options.quick {
        (1, 1)
    } else {
        (options.rounds, options.seconds)
    };
    let settings = options.set.join(";");
    let fixed = [
        parts::STACK,
        policy::ADMISSION,
        fabric::PINGPONG,
        mpi::NAME,
        mxl::NAME,
        flex::NAME,
        mlx5::NAME,
        threads::NAME,
    ];
    ensure!(
        settings.is_empty() || !fixed.iter().any(|name| is_chosen(&options.workloads, name)),
        "--set has no effect on {}: name other workloads",
        fixed.join(", ")
    );
    xlio_config::load_from([("XLIO_INLINE_CONFIG", &settings)])?;
    packages::install(
        &workloads
            .iter()
            .flat_map(|workload| workload.programs)
            .copied()
            .collect::<Vec<_>>(),
    )?;
    let beside_library = library()?.with_file_name("bench.json");
    let json_path = options.json.as_ref().unwrap_or(&beside_library);

    let backends = machine::backends().iter().copied();
    let preloaded = backends
        .clone()
        .map(Variant::Both)
        .chain(backends.map(Variant::ServerOnly));
    let preloaded: Vec<_> = preloaded
        .filter(|variant| is_chosen(&options.only, &variant.to_string()))
        .collect();
    let variants = |workload: &Workload| {
        let one_sided = workload.kind != Kind::Overhead;
        let spinning = workload.can_spin.then_some(Variant::Spinning);
        let unix = workload.has_unix.then_some(Variant::Unix);
        let wire = preloaded
            .iter()
            .copied()
            .filter(|variant| one_sided || matches!(variant, Variant::Both(_)))
            // It leaves the multicast that arrives to the kernel.
            .filter(|variant| workload.name != "multicast-rtt" || variant.paths()[1] != Path::Xdp);
        let library = if workload.same_host {
            vec![Variant::Both(Path::Local)]
        } else {
            wire.collect()
        };
        [Variant::Kernel]
            .into_iter()
            .chain(spinning)
            .chain(unix)
            .chain(library)
    };
    become_root()?;
    let cpus = Cpus::choose()?;
    let machine = machine::describe();
    println!(
        "{machine}; veth; client on CPU {}, server on CPU {}; {rounds} x {seconds} s",
        cpus.client, cpus.server
    );

    let rounds_of = |workload: &Workload| {
        if workload.name == CYCLES {
            1
        } else {
            rounds as usize
        }
    };
    let total: usize = workloads
        .iter()
        .map(|workload| rounds_of(workload) * variants(workload).count())
        .sum();
    let (mut done, mut failed) = (0, 0);
    let mut results = json!({
        "machine": machine, "link": "veth", "rounds": rounds, "seconds": seconds, "cycles": options.cycles, "settings": options.set, "workloads": {},
    });
    // Written after each workload, so that an interrupted run keeps what it measured.
    let mut save = |name: &str, figures| {
        results["workloads"][name] = figures;
        fs::write(json_path, format!("{results:#}\n"))
            .with_context(|| format!("cannot write {}", json_path.display()))
    };
    for workload in workloads {
        let new_series = |variant| Series {
            variant,
            samples: Vec::new(),
            failures: Vec::new(),
        };
        let mut all: Vec<_> = variants(workload).map(new_series).collect();
        let floor = Floor::under(workload.name).filter(|_| cpus.client != cpus.server);
        let mut floors = Vec::new();
        for _ in 0..rounds_of(workload) {
            floors.extend(floor.map(|floor| floor.measure(cpus)).transpose()?);
            for series in &mut all {
                done += 1;
                eprint!("[{done}/{total}] {} {}: ", workload.name, series.variant);
                let setup = Setup {
                    net: workload
                        .impairment
                        .map_or_else(Network::new, Network::impaired)?,
                    same_host: workload.same_host,
                    variant: series.variant,
                    cpus: Cpus {
                        server: if workload.one_core {
                            cpus.client
                        } else {
                            cpus.server
                        },
                        ..cpus
                    },
                    seconds,
                    cycles: options.cycles,
                    settings: &settings,
                };
                match sample(workload, &setup) {
                    Ok(sample) => {
                        eprintln!("{:.2} {}", sample.figures.value, workload.unit);
                        series.samples.push(sample);
                    }
                    Err(error) => {
                        eprintln!("failed: {error:#}");
                        series.failures.push(format!("{error:#}"));
                        failed += 1;
                    }
                }
            }
        }
        report::print(workload, &all);
        save(workload.name, report::json(workload, &all))?;
        if let Some(floor) = floor {
            save(floor.name, floor.report(&floors))?;
        }
    }
    if is_chosen(&options.workloads, modes::MODES) {
        save(modes::MODES, modes::run(cpus, rounds, seconds, &settings)?)?;
    }
    if is_chosen(&options.workloads, native::NAME) {
        save(native::NAME, native::run(cpus, rounds, seconds, &settings)?)?;
    }
    if is_chosen(&options.workloads, parts::STACK) {
        save(parts::STACK, parts::stack()?)?;
    }
    if is_chosen(&options.workloads, threads::NAME) {
        packages::install(&["valgrind"])?;
        save(threads::NAME, threads::run()?)?;
    }
    if is_chosen(&options.workloads, policy::ADMISSION) {
        packages::install(&["nft"])?;
        save(policy::ADMISSION, policy::admission()?)?;
    }
    if is_chosen(&options.workloads, fabric::PINGPONG) {
        packages::install(&["fi_pingpong"])?;
        save(
            fabric::PINGPONG,
            fabric::pingpong(&crate::build_fabric()?, cpus, rounds)?,
        )?;
    }
    if is_chosen(&options.workloads, mpi::NAME) {
        save(mpi::NAME, mpi::run(&crate::build_fabric()?, cpus, rounds)?)?;
    }
    if is_chosen(&options.workloads, mxl::NAME) {
        let seconds = 5 * if options.quick { 1 } else { options.seconds };
        save(
            mxl::NAME,
            mxl::run(&crate::build_fabric()?, rounds, seconds)?,
        )?;
    }
    if is_chosen(&options.workloads, flex::NAME) {
        save(flex::NAME, flex::run()?)?;
    }
    if is_chosen(&options.workloads, mlx5::NAME) {
        save(mlx5::NAME, mlx5::run()?)?;
    }
    if let Some(path) = &options.chart {
        fs::write(path, chart::draw(&results)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    println!("Wrote {}", json_path.display());
    ensure!(failed == 0, "{failed} of {total} runs failed");
    Ok(())
}

/// Runs a workload once. A figure counts only if the traffic took the path that it is listed under.
fn sample(workload: &Workload, setup: &Setup<'_>) -> Result<Sample> {
    let (figures, log) = (workload.run)(setup)?;
    let sent = [setup.net.client.counters()?, setup.net.server.counters()?];
    ensure!(log.is_empty(), "a program complained: {log}");
    for (path, sent) in setup.variant.paths().into_iter().zip(sent) {
        ensure!(
            match path {
                Path::Kernel => true,
                _ if workload.stays_on_kernel => true,
                // No frame is made, so there is nothing to compare with but the first exchanges.
                Path::Local => sent.by_kernel() < FIRST_EXCHANGES,
                // A receiver sends few frames, and the kernel's go on while its ring is being opened.
                _ => sent.bypassed() || sent.by_kernel() < WHILE_OPENING.min(sent.frames * 3 / 4),
            },
            "the traffic did not take the {path} path: {sent:?}"
        );
    }
    Ok(Sample { figures, sent })
}
