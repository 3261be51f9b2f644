//! Two hosts, with each back end.

use anyhow::{Result, ensure};
use xlio_tests::{Counters, Family, Network, Output, Path};

use crate::machine::Cpus;
use crate::{probe, table};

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

pub fn show(backends: &[Path], cpus: Cpus) -> Result<()> {
    let paths = [&[Path::Kernel], backends].concat();
    println!("Between two temporary hosts (network namespaces joined by veth):\n");
    let runs = super::alternate(
        &paths,
        |path| Run::measure(path, cpus),
        |run| run.round_trip,
    )?;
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
    Ok(())
}
