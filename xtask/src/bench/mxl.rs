//! MXL flows beside a bare copy, and beside the SDK's demo if `MXL_UPSTREAM_DEMO` names it.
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
use crate::dist::MXL_SONAME;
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

/// A program at one end.
#[derive(Clone, Copy, PartialEq)]
enum End {
    Ours,
    Sdk,
    /// The SDK's demo on our `libmxl-fabrics.so.1`.
    SdkOnOurs,
}

/// A name, the initiator and the target, the provider, and `XLIO_INTERFACES`.
type Variant = (&'static str, [End; 2], &'static str, &'static str);

const ALWAYS_ADOPTING: &str = "tcp: ours on packet, XLIO_ALWAYS_ADOPT=1";

const VARIANTS: [Variant; 10] = [
    ("shm: the SDK", [End::Sdk; 2], "shm", ""),
    ("shm: ours", [End::Ours; 2], "shm", ""),
    (
        "shm: its demo on our library",
        [End::SdkOnOurs; 2],
        "shm",
        "",
    ),
    ("tcp: the SDK", [End::Sdk; 2], "tcp", ""),
    ("tcp: ours", [End::Ours; 2], "tcp", ""),
    (
        "tcp: its demo on our library",
        [End::SdkOnOurs; 2],
        "tcp",
        "",
    ),
    ("tcp: ours to the SDK", [End::Ours, End::Sdk], "tcp", ""),
    ("tcp: the SDK to ours", [End::Sdk, End::Ours], "tcp", ""),
    ("tcp: ours on packet", [End::Ours; 2], "tcp", "veth0:packet"),
    (ALWAYS_ADOPTING, [End::Ours; 2], "tcp", "veth0:packet"),
];

/// What [`watch`] gives, and the CPU time of each side for a grain.
fn carry(built: &Path, sdk: &Path, variant: Variant, duration: Duration) -> Result<Vec<f64>> {
    let ((name, [sender, receiver], provider, interfaces), flow) =
        (variant, &built.join("mxl-flow"));
    let always_adopts = name == ALWAYS_ADOPTING;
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
    let limit = duration + Duration::from_secs(60);
    let start = |host: &Host, end: End, arguments: String| {
        let command = match end {
            End::Ours => host.command(built.join("mxl-fabrics-demo")),
            End::Sdk => host.command(sdk),
            End::SdkOnOurs => host.command(sdk).env("LD_PRELOAD", built.join(MXL_SONAME)),
        };
        let command = command.words(arguments).env("XLIO_INTERFACES", interfaces);
        command
            .env("XLIO_ALWAYS_ADOPT", always_adopts.to_string())
            .env("XDG_STATE_HOME", host.dir())
            .limit(limit)
            .spawn()
    };
    let on = |host: &Host, service: u16| match provider {
        // The SDK's two ends would choose the same name.
        "shm" => format!("-p shm -s {service}"),
        _ => format!("-p {provider} -n {}", host.ip(Family::V4)),
    };
    let generate = format!("generate -d {root}/source -f {root}/flow.json");
    let mut generator = near.command(flow).words(generate).limit(limit).spawn()?;
    generator.wait_for_stdout("Writing")?;
    let mut target = start(
        far,
        receiver,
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
        sender,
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
    let is_on_its_path = match (provider, always_adopts) {
        ("shm", _) => sent.by_kernel() < 100,
        // Video leaves a ring that copies.
        (_, false) => sent.by_kernel() > 1000 && !sent.kernel_had_under(2),
        _ => sent.bypassed() && far.counters()?.bypassed(),
    };
    ensure!(is_on_its_path, "the traffic took another path: {sent:?}");
    // So that they remove their files.
    for process in [initiator, target] {
        process.stop(Signal::INT)?;
    }
    Ok(figures)
}

/// Grains are summed over the rounds. The rest are medians, but for the worst latency.
fn combine(rounds: &[Vec<f64>]) -> [f64; 6] {
    std::array::from_fn(|column| {
        let mut values: Vec<_> = rounds.iter().map(|round| round[column]).collect();
        values.sort_by(f64::total_cmp);
        match column {
            0 | 1 => values.iter().sum(),
            3 => values[values.len() - 1],
            _ => values[values.len() / 2],
        }
    })
}

pub fn run(built: &Path, rounds: u32, seconds: u32) -> Result<Value> {
    let sdk = PathBuf::from(std::env::var_os("MXL_UPSTREAM_DEMO").unwrap_or_default());
    let can_run = |variant: &&Variant| variant.1 == [End::Ours; 2] || sdk != Path::new("");
    let mut results: Vec<_> = VARIANTS
        .iter()
        .filter(can_run)
        .map(|it| (*it, Vec::new()))
        .collect();
    for _ in 0..rounds {
        for (variant, numbers) in &mut results {
            let duration = Duration::from_secs(seconds.into());
            numbers.push(carry(built, &sdk, *variant, duration).context(variant.0)?);
        }
    }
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
    for ((name, ..), numbers) in results {
        let numbers = combine(&numbers);
        let cells = (numbers.iter().zip([0, 0, 2, 2, 2, 2]))
            .map(|(number, digits)| format!("{number:.digits$}"));
        rows.push([name.into()].into_iter().chain(cells).collect());
        figures[name] = heading[1..].iter().copied().zip(numbers).collect();
    }
    let copy = bare_copy();
    figures["bare copy, ms"] = copy.into();
    println!("\n2160p59.94 v210, {rounds} x {seconds} s, with its generator on the same cores");
    table::print(&rows);
    println!("  A bare copy of a grain takes {copy:.2} ms\n");
    Ok(figures)
}
