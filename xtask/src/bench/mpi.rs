//! Open MPI on `libxlio-fi.so`, beside its own transports and libfabric's.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xlio_tests::{Host, Network, mpi};

use crate::machine::Cpus;
use crate::{packages, table};

pub const NAME: &str = "mpi";

const SIZES: [usize; 8] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20];
const SECONDS_FOR_A_FIGURE: f64 = 0.1;
const FIGURES: [&str; 2] = ["half a round trip, µs", "bandwidth, MB/s"];

#[derive(Clone, Copy)]
enum Transport {
    /// One of Open MPI's own.
    Btl(&'static str),
    /// One of libfabric's providers.
    Libfabric(&'static str),
    /// With these accelerated interfaces.
    Xlio(&'static str),
}

struct Variant {
    name: &'static str,
    hosts: usize,
    transport: Transport,
}

const fn variant(name: &'static str, hosts: usize, transport: Transport) -> Variant {
    Variant {
        name,
        hosts,
        transport,
    }
}

const VARIANTS: [Variant; 7] = [
    variant("Open MPI vader", 1, Transport::Btl("vader")),
    variant("xlio", 1, Transport::Xlio("")),
    variant("Open MPI tcp", 2, Transport::Btl("tcp")),
    variant("libfabric tcp", 2, Transport::Libfabric("tcp;ofi_rxm")),
    variant("libfabric net", 2, Transport::Libfabric("net")),
    variant("xlio, kernel sockets", 2, Transport::Xlio("")),
    variant("xlio, packet", 2, Transport::Xlio("veth0:packet")),
];

/// Both figures for each size.
fn run_once(variant: &Variant, program: &Path, built: &Path, cpus: Cpus) -> Result<Vec<[f64; 2]>> {
    let net = Network::new()?;
    let on_provider = |name| {
        format!(
            "{} --mca btl self --mca mtl_ofi_provider_include {name}",
            mpi::LIBFABRIC_ONLY
        )
    };
    let (options, interfaces) = match variant.transport {
        Transport::Btl(name) => (format!("--mca pml ob1 --mca btl self,{name}"), ""),
        Transport::Libfabric(name) => (on_provider(name), ""),
        Transport::Xlio(interfaces) => (on_provider("xlio"), interfaces),
    };
    let output = mpi::mpirun(&net.client, (variant.hosts == 2).then_some(&net.server), 2)?
        .env("FI_PROVIDER_PATH", built)
        .words(format!(
            "{options} --mca mpi_yield_when_idle 0 -x XLIO_INTERFACES={interfaces} -x FI_XLIO_LOG_LEVEL=info"
        ))
        .arg(program)
        .words(format!(
            "{} {} {SECONDS_FOR_A_FIGURE}",
            cpus.client, cpus.server
        ))
        .args(SIZES.map(|size| size.to_string()))
        .run()?;
    let counters = net.client.counters()?;
    // The large sizes leave the ring, and the kernel counts their every segment.
    let has_used_ring = output.stderr.contains("through the user-space stack");
    ensure!(
        (counters.frames > 1000) == (variant.hosts == 2) && has_used_ring != interfaces.is_empty(),
        "the traffic took another path: {counters:?}"
    );
    let numbers: Vec<f64> = output
        .stdout
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<_, _>>()?;
    ensure!(numbers.len() == 2 * SIZES.len(), "{output}");
    Ok(numbers.as_chunks().0.to_vec())
}

fn median(mut samples: Vec<f64>) -> Option<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() / 2).copied()
}

/// Prints one figure's medians. Ours also say how many times better they are than the best other.
fn print(hosts: usize, figure: usize, runs: &[Vec<Vec<[f64; 2]>>]) {
    let sizes = SIZES.map(|size| match size {
        0..1024 => format!("{size} B"),
        1024..1048576 => format!("{} KiB", size >> 10),
        _ => format!("{} MiB", size >> 20),
    });
    let mut rows = vec![[String::new()].into_iter().chain(sizes).collect()];
    let mut best = [None::<f64>; SIZES.len()];
    let advantage = |ours: f64, other: f64| {
        if figure == 0 {
            other / ours
        } else {
            ours / other
        }
    };
    for (variant, runs) in VARIANTS
        .iter()
        .zip(runs)
        .filter(|(variant, _)| variant.hosts == hosts)
    {
        let cells = best.iter_mut().enumerate().map(|(size, best)| {
            let Some(value) = median(runs.iter().map(|run| run[size][figure]).collect()) else {
                return "-".into();
            };
            let text = format!(
                "{value:.*}",
                [10.0, 100.0].iter().filter(|&&bound| value < bound).count()
            );
            match (variant.transport, *best) {
                (Transport::Xlio(_), Some(other)) => {
                    return format!("{text} ({:.2}x)", advantage(value, other));
                }
                (_, Some(other)) if advantage(value, other) < 1.0 => {}
                _ => *best = Some(value),
            }
            text
        });
        rows.push([variant.name.into()].into_iter().chain(cells).collect());
    }
    println!(
        "\nOpen MPI on {}: {}",
        ["one host", "two hosts"][hosts - 1],
        FIGURES[figure]
    );
    table::print(&rows);
}

pub fn run(built: &Path, cpus: Cpus, rounds: u32) -> Result<Value> {
    packages::install(&mpi::PROGRAMS)?;
    let builder = Host::alone()?;
    let program = mpi::compile(&builder, include_str!("mpi.c"))?;
    let mut runs = VARIANTS.map(|_| Vec::new());
    for _ in 0..rounds {
        for (variant, runs) in VARIANTS.iter().zip(&mut runs) {
            match (run_once(variant, &program, built, cpus), variant.transport) {
                // Not every libfabric has `net`.
                (Err(error), Transport::Libfabric("net")) => {
                    eprintln!("{}: {error:#}", variant.name)
                }
                (run, _) => runs.push(run.context(variant.name)?),
            }
        }
    }
    for (hosts, figure) in [(1, 0), (1, 1), (2, 0), (2, 1)] {
        print(hosts, figure, &runs);
    }
    let mut figures = json!({ "sizes": SIZES, "figures": FIGURES });
    for (variant, runs) in VARIANTS.iter().zip(runs) {
        figures[variant.name] = json!(runs);
    }
    Ok(figures)
}
