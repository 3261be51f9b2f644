//! `cargo xtask demo`: one program, with and without the library.

use anyhow::{Result, ensure};
use xlio_tests::{Counters, Family, Network, Output, Path, become_root, library};

use crate::machine::{self, Cpus};
use crate::{probe, table};

/// The median of a few alternating runs withstands a noisy moment.
const ROUNDS: usize = 3;

struct Run {
    round_trip: f64,
    client: Output,
    sent: [Counters; 2],
}

impl Run {
    fn measure(path: Path, cpus: Cpus) -> Result<Self> {
        let net = Network::new()?;
        let address = net.server.address(Family::V4, 7);
        let mut server = probe(&net.server, &format!("echo {address}"))?
            .path(path)
            .cpu(cpus.server)
            .spawn()?;
        server.wait_for_stdout("ready")?;
        let client = probe(&net.client, &format!("ping tcp 0.5 {address}"))?
            .path(path)
            .cpu(cpus.client);
        let client = client.env("XLIO_TRACELEVEL", "details").run()?;
        let sent = [net.client.counters()?, net.server.counters()?];
        Ok(Self {
            round_trip: client.number_after("p50_us=")?,
            client,
            sent,
        })
    }

    fn bypassed(&self) -> bool {
        self.sent.iter().all(Counters::bypassed)
    }

    /// The back end that the library logged, believed only if the kernel's counters agree.
    fn path(&self) -> Path {
        let logged =
            |path: &Path| self.bypassed() && self.client.stderr.contains(&format!("path={path}"));
        [Path::Packet, Path::Xdp]
            .into_iter()
            .find(logged)
            .unwrap_or(Path::Kernel)
    }
}

pub fn run() -> Result<()> {
    let library = library()?;
    let paths = [&[Path::Kernel], machine::backends()].concat();
    become_root()?;
    let cpus = Cpus::choose()?;
    println!(
        "An ordinary TCP client and echo server exchange 64-byte messages between two temporary"
    );
    println!(
        "hosts (network namespaces joined by veth), on {}.\n",
        machine::describe()
    );

    let mut runs: Vec<Vec<Run>> = paths.iter().map(|_| Vec::new()).collect();
    for _ in 0..ROUNDS {
        for (&path, runs) in paths.iter().zip(&mut runs) {
            runs.push(Run::measure(path, cpus)?);
        }
    }
    let median = |mut runs: Vec<Run>| {
        runs.sort_by(|a, b| a.round_trip.total_cmp(&b.round_trip));
        runs.swap_remove(ROUNDS / 2)
    };
    let runs: Vec<_> = runs.into_iter().map(median).collect();

    let row = |label: &str, cell: &dyn Fn(&Run) -> Result<String>| {
        [Ok(label.to_owned())]
            .into_iter()
            .chain(runs.iter().map(cell))
            .collect::<Result<Vec<_>>>()
    };
    let total = |run: &Run, count: fn(&Counters) -> u64| {
        Ok(run.sent.iter().map(count).sum::<u64>().to_string())
    };
    let heading = |path: &Path| {
        if *path == Path::Kernel {
            "without"
        } else {
            "with libxlio"
        }
    };
    table::print(&[
        [""].into_iter()
            .chain(paths.iter().map(heading))
            .map(str::to_owned)
            .collect(),
        row("Path taken", &|run| Ok(run.path().to_string()))?,
        row("Round trip, median", &|run| {
            Ok(format!("{:.1} µs", run.round_trip))
        })?,
        row("Round trip, p99", &|run| {
            Ok(format!("{:.1} µs", run.client.number_after("p99_us=")?))
        })?,
        row("Speed-up", &|run| {
            Ok(format!("{:.2}x", runs[0].round_trip / run.round_trip))
        })?,
        row("Frames on the link", &|run| total(run, |sent| sent.frames))?,
        row("Sent by the kernel's TCP", &|run| {
            total(run, Counters::by_kernel)
        })?,
    ]);
    for (&path, run) in paths.iter().zip(&runs) {
        ensure!(
            run.path() == path,
            "the {path} back end was not used. The client's log says why: {}",
            run.client
        );
    }
    println!("\nThe last row is the kernel's own counter. To run your program this way:\n");
    println!(
        "  XLIO_INTERFACES=eth0 LD_PRELOAD={} PROGRAM",
        library.display()
    );
    Ok(())
}
