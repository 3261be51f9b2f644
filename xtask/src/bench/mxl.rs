//! MXL flows beside a bare copy, and beside upstream's demo if `MXL_UPSTREAM_DEMO` names it.
//!
//! Every figure is taken from outside, from the two flows' files and from `/proc`, so both
//! programs are measured alike and a flow that stalls shows as loss.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xlio_tests::{Family, Host, Network, Process, Signal, wait_until};

use super::footprint::cpu_time;
use crate::table;

pub const NAME: &str = "mxl";

const ID: &str = "5fbec3b1-1b0f-417d-9059-8b94a47197ed";
const SLOTS: u64 = 11;
const LINES: u16 = 2160;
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

/// A flow's `data` file and its grains.
struct Flow(File, Vec<File>);

impl Flow {
    fn open(domain: &Path) -> Result<Self> {
        let open = |name: &str| File::open(domain.join(format!("{ID}.mxl-flow/{name}")));
        let grains = (0..SLOTS).map(|slot| open(&format!("grains/data.{slot}")));
        Ok(Self(open("data")?, grains.collect::<Result<_, _>>()?))
    }

    /// The newest grain, and when it was committed.
    fn head(&self) -> Result<[u64; 2]> {
        let mut words = [[0; 8]; 2];
        self.0.read_exact_at(words.as_flattened_mut(), 200)?;
        Ok(words.map(u64::from_le_bytes))
    }

    fn holds(&self, index: u64) -> Result<bool> {
        let mut header = [0; 28];
        self.1[(index % SLOTS) as usize].read_exact_at(&mut header, 0)?;
        Ok(header[8..16] == index.to_le_bytes()
            && header[16] & 1 == 0
            && header[26..] == LINES.to_le_bytes())
    }
}

/// Of the grains that are due in `duration`: how many arrive whole, how many do not, and the mean
/// and worst milliseconds from the source's commit to the copy's.
fn watch(source: &Flow, copy: &Flow, duration: Duration) -> Result<[f64; 4]> {
    let due = (duration.as_secs_f64() * 60_000.0 / 1001.0) as u64;
    let mut next = source.head()?[0] + 1;
    let (end, start) = (next + due, Instant::now());
    let (mut commits, mut latencies, mut whole) = (HashMap::new(), Vec::new(), 0);
    while next < end && start.elapsed() < duration + Duration::from_secs(1) {
        std::thread::sleep(Duration::from_millis(5));
        let ([written, written_at], [head, arrived_at]) = (source.head()?, copy.head()?);
        commits.insert(written, written_at);
        while next <= head.min(end - 1) {
            if copy.holds(next)? {
                whole += 1;
                // A commit that the next one followed between two looks has no time.
                let committed = commits.get(&next).filter(|_| next == head);
                latencies.extend(committed.map(|&at| arrived_at.saturating_sub(at) as f64 / 1e6));
            }
            next += 1;
        }
    }
    let mean = latencies.iter().sum::<f64>() / latencies.len() as f64;
    Ok([
        whole as f64,
        (due - whole) as f64,
        mean,
        latencies.into_iter().fold(0.0, f64::max),
    ])
}

/// Milliseconds that the process's threads have run.
fn cpu(process: &Process) -> Result<f64> {
    Ok(cpu_time(process.id())?.as_secs_f64() * 1e3)
}

/// What [`watch`] gives, and the CPU time of each side for a grain.
fn carry(
    flow: &Path,
    demo: &Path,
    provider: &str,
    interfaces: &str,
    duration: Duration,
) -> Result<Vec<f64>> {
    let (net, directory) = (Network::new()?, tempfile::tempdir_in("/dev/shm")?);
    let (near, far) = (
        &net.client,
        if provider == "shm" {
            &net.client
        } else {
            &net.server
        },
    );
    let (root, [source, copy]) = (
        directory.path().display(),
        ["source", "copy"].map(|name| directory.path().join(name)),
    );
    fs::create_dir(&source).and(fs::create_dir(&copy))?;
    let define = format!("define video --size 3840x{LINES} --rate 60000/1001 --id {ID}");
    fs::write(
        directory.path().join("flow.json"),
        near.command(flow).words(define).run()?.stdout,
    )?;
    let start = |host: &Host, program: &Path, arguments: String| {
        let command = host
            .command(program)
            .words(arguments)
            .env("XLIO_INTERFACES", interfaces);
        command.limit(duration + Duration::from_secs(60)).spawn()
    };
    let on = |host: &Host, service: u16| match provider {
        // Upstream's two ends would choose the same name.
        "shm" => format!("-p shm -s {service}"),
        _ => format!("-p {provider} -n {}", host.ip(Family::V4)),
    };
    let mut generator = start(
        near,
        flow,
        format!("generate -d {root}/source -f {root}/flow.json"),
    )?;
    generator.wait_for_stdout("Writing")?;
    let mut target = start(
        far,
        demo,
        format!(
            "-d {root}/copy -f {root}/flow.json -t {root}/info {}",
            on(far, 7001)
        ),
    )?;
    let info = directory.path().join("info");
    target.wait_for("its target info", |_| {
        info.metadata().is_ok_and(|info| info.len() != 0)
    })?;
    let mut initiator = start(
        near,
        demo,
        format!(
            "-i -d {root}/source -f {ID} -t @{root}/info {}",
            on(near, 7002)
        ),
    )?;
    let (source, copy) = (Flow::open(&source)?, Flow::open(&copy)?);
    initiator.wait_for("a grain", |_| copy.head().is_ok_and(|[head, _]| head != 0))?;
    // The first lap pays for the page tables.
    let first = copy.head()?[0];
    wait_until("the ring has been filled", || {
        Ok(copy.head()?[0] > first + 3 * SLOTS)
    })?;

    let before = [cpu(&initiator)?, cpu(&target)?];
    let mut figures = watch(&source, &copy, duration)?.to_vec();
    let grains = figures[0];
    figures.extend([
        (cpu(&initiator)? - before[0]) / grains,
        (cpu(&target)? - before[1]) / grains,
    ]);
    let sent = near.counters()?;
    let is_on_its_path = match (provider, interfaces) {
        ("shm", _) => sent.by_kernel() < 100,
        (_, "") => sent.by_kernel() > 1000 && !sent.bypassed(),
        _ => sent.bypassed() && far.counters()?.bypassed(),
    };
    ensure!(is_on_its_path, "the traffic took another path: {sent:?}");
    // So that they remove their files.
    for process in [initiator, target] {
        process.stop(Signal::INT)?;
    }
    Ok(figures)
}

pub fn run(built: &Path, duration: Duration) -> Result<Value> {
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
    let ours = Some(built.join("mxl-fabrics-demo"));
    let upstream = std::env::var_os("MXL_UPSTREAM_DEMO").map(PathBuf::from);
    for (name, demo, provider, interfaces) in [
        ("upstream, shm", &upstream, "shm", ""),
        ("shm", &ours, "shm", ""),
        ("upstream, tcp", &upstream, "tcp", ""),
        ("tcp, kernel sockets", &ours, "tcp", ""),
        ("tcp, packet", &ours, "tcp", "veth0:packet"),
    ] {
        let Some(demo) = demo else { continue };
        let numbers = match carry(
            &built.join("mxl-flow"),
            demo,
            provider,
            interfaces,
            duration,
        ) {
            Err(error) if name.starts_with("upstream") => {
                eprintln!("{name}: {error:#}");
                continue;
            }
            numbers => numbers.context(name)?,
        };
        let cells = numbers
            .iter()
            .zip([0, 0, 2, 2, 2, 2])
            .map(|(number, digits)| format!("{number:.digits$}"));
        rows.push([name.into()].into_iter().chain(cells).collect());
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
