//! What a message costs as a program's busy threads grow in number.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xlio_tests::{Family, Network, Path, Process};

use super::setup::PORT;
use crate::{probe, table};

/// It counts instead of timing, so it stands outside the rounds and variants.
pub const NAME: &str = "threads";

/// The exchanges of all threads together.
const MESSAGES: u32 = 32_000;

pub fn run() -> Result<Value> {
    let heading = [
        "path",
        "threads",
        "rings or poll sets",
        "instructions",
        "contended locks in 1000",
    ];
    let (mut rows, mut results) = (vec![heading.map(str::to_owned).to_vec()], Vec::new());
    let cases = [Path::Packet, Path::Local]
        .map(|path| [(1, 1), (2, 1), (2, 2), (16, 1), (16, 16)].map(|counts| (path, counts)));
    for (path, (threads, rings)) in cases.into_iter().flatten() {
        let (instructions, _) = count(path, threads, rings, true)?;
        let (_, lock_waits) = count(path, threads, rings, false)?;
        rows.push(vec![
            path.to_string(),
            threads.to_string(),
            rings.to_string(),
            format!("{instructions:.0}"),
            format!("{:.1}", lock_waits * 1e3),
        ]);
        results.push(json!({"path": path.to_string(), "threads": threads, "rings": rings, "instructions": instructions, "lock_waits": lock_waits}));
    }
    println!("\nA 64-byte send and the receive of its echo, with a connection for each thread");
    table::print(&rows);
    Ok(results.into())
}

/// For each exchange, the instructions in user space if it runs under callgrind, and how often it finds a lock taken.
fn count(path: Path, threads: u32, rings: u32, under_callgrind: bool) -> Result<(f64, f64)> {
    let net = Network::new()?;
    let address = net.server.address(Family::V4, PORT);
    let server = probe(&net.server, &format!("threads echo {address}"))?;
    let (client_host, server) = match path {
        Path::Local => (&net.server, server.path(path)),
        _ => (&net.client, server),
    };
    let mut server = server.spawn()?;
    server.wait_for_port(PORT)?;
    let wrapper = match under_callgrind {
        true => "valgrind --tool=callgrind --fair-sched=yes --toggle-collect=*threads*counted*",
        false => "env",
    };
    let (program, arguments) = wrapper.split_once(' ').unwrap_or((wrapper, ""));
    let (output, mut input) = std::io::pipe()?;
    // Spinning threads would take turns on the few cores.
    let mut client = (client_host.command(program).words(arguments))
        .arg(std::env::current_exe()?)
        .words(format!(
            "probe threads {threads} {} {address}",
            MESSAGES / threads
        ))
        .path(path)
        .env("XLIO_RING_LIMIT_PER_INTERFACE", rings.to_string())
        .env("XLIO_RX_POLL", "0")
        .env("XLIO_TRACELEVEL", "details")
        .stdin(output)
        .spawn()?;
    let is_spread = |client: &Process| {
        let log = client.stderr();
        let on_rings = sockets_on_rings(&log);
        on_rings
            .into_values()
            .eq(vec![threads / rings; rings as usize])
    };
    client.wait_for("its threads have their rings", is_spread)?;
    let process = client.id();
    let lock_waits = || {
        if under_callgrind {
            Ok(0)
        } else {
            lock_waits(process)
        }
    };
    let before = lock_waits()?;
    writeln!(input)?;
    client.wait_for_stdout("done")?;
    let waits = lock_waits()? - before;
    ensure!(is_spread(&client), "its connections have moved");
    drop(input);
    let output = client.wait()?.success()?;
    let collected = output.stderr.rsplit_once("Collected : ");
    let instructions = collected.and_then(|(_, rest)| rest.lines().next()?.parse::<f64>().ok());
    ensure!(instructions.is_some() == under_callgrind, "{output}");
    let each = |total: f64| total / f64::from(MESSAGES);
    Ok((each(instructions.unwrap_or(0.0)), each(waits as f64)))
}

/// How many connections each ring or poll set has, by the log.
fn sockets_on_rings(log: &str) -> BTreeMap<&str, u32> {
    let paths = BTreeMap::from_iter(log.lines().filter_map(|line| line.split_once(" path=")));
    let mut counts = BTreeMap::new();
    for path in paths
        .into_values()
        .filter(|path| !path.starts_with("kernel"))
    {
        *counts.entry(path).or_default() += 1;
    }
    counts
}

fn lock_waits(process: u32) -> Result<u64> {
    let mut reader = xlio_stats::Reader::open(process)?;
    reader.ask(&Default::default())?;
    let records = (reader.answer(Duration::from_secs(30))?).context("it does not answer")?;
    Ok(records
        .iter()
        .filter_map(|it| it.count("lock_waits").or(it.count("contended_polls")))
        .sum())
}
