//! The memory and the rate of 512 virtual queues, from `xlio-flex`'s own example.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xlio_tests::{Network, cargo};

use crate::{execute, table};

pub const NAME: &str = "flex";

/// For an example that must run inside a host, where cargo cannot.
pub fn build_example(package: &str, name: &str) -> Result<PathBuf> {
    execute(cargo().args([
        "build",
        "--quiet",
        "--release",
        "-p",
        package,
        "--example",
        name,
    ]))?;
    let xtask = std::env::current_exe()?;
    let target = xtask.ancestors().nth(2).context("no target directory")?;
    Ok(target.join("release/examples").join(name))
}

pub fn run() -> Result<Value> {
    let (program, net) = (build_example("xlio-flex", "flex_bench")?, Network::new()?);
    let index = net
        .client
        .command("cat")
        .arg("/sys/class/net/veth0/ifindex")
        .run()?;
    let figures: Value = serde_json::from_str(
        &net.client
            .command(program)
            .words(index.stdout)
            .run()?
            .stdout,
    )?;
    // Two sizes and three ways, in nine rounds of 500 bursts of 64.
    let frames = net.client.counters()?.frames;
    ensure!(frames >= 2 * 3 * 9 * 500 * 64, "only {frames} frames left");
    let mut rows = vec![
        [
            "ring",
            "bytes",
            "plain, a second",
            "512 queues",
            "ratio",
            "to the socket path's pool",
        ]
        .map(str::to_owned)
        .to_vec(),
    ];
    for ring in ["packet", "memory"] {
        for case in figures["rates"][ring]
            .as_array()
            .context("flex_bench printed no rates")?
        {
            let number = |(name, digits): (&str, usize)| {
                format!("{:.digits$}", case[name].as_f64().unwrap_or(f64::NAN))
            };
            let numbers = [
                ("bytes", 0),
                ("plain", 0),
                ("flex", 0),
                ("ratio", 2),
                ("pooled_ratio", 2),
            ]
            .map(number);
            rows.push([ring.to_owned()].into_iter().chain(numbers).collect());
        }
    }
    println!("\nFrames through virtual queues");
    table::print(&rows);
    println!(
        "  They allocate {} bytes at 100 Gb/s, on top of the ring",
        figures["allocated"]
    );
    for size in figures["sockets"].as_array().into_iter().flatten() {
        println!(
            "  Of payloads of {} bytes, 625 kB hold {} in the socket path's pool, and {} in blocks",
            size["bytes"], size["pool"], size["blocks"]
        );
    }
    Ok(figures)
}
