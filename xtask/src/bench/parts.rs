//! Single parts, measured by their crates' own examples.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::machine::Cpus;
use crate::table;

/// It has no counterpart in the kernel, so it stands outside the rounds and variants.
pub const STACK: &str = "stack";

/// Runs `xlio-netstack`'s `stack_bench`, prints its figures and returns them.
pub fn stack() -> Result<Value> {
    let figures: Value = serde_json::from_str(&example("xlio-netstack --example stack_bench")?)?;
    let cases = figures["send_plus_receive"]
        .as_array()
        .context("stack_bench printed no cases")?;
    let heading = [
        "connections",
        "ns, one in use",
        "ns, all in turn",
        "ns, ten at a time",
    ];
    let mut rows = vec![heading.map(str::to_owned).to_vec()];
    rows.extend(cases.iter().map(|case| {
        [
            "connections",
            "ns_one_active",
            "ns_all_active",
            "ns_batched",
        ]
        .map(|column| case[column].to_string())
        .to_vec()
    }));
    println!("\nA 64-byte send plus its receive, on the memory ring");
    table::print(&rows);
    println!(
        "  smoltcp takes {} ns with one connection",
        figures["ns_smoltcp"]
    );
    let idle = &figures["bytes_per_idle_connection"];
    println!("  An idle connection takes {idle} bytes\n");
    Ok(figures)
}

/// Runs `xlio-ring`'s `bare_frames`, the floor under a round trip on `packet`.
pub fn bare_frames() -> Result<Value> {
    let output = example("xlio-ring --example bare_frames -- packet")?;
    let row = output
        .lines()
        .last()
        .and_then(|row| row.split_whitespace().nth(1));
    let micros: f64 = row.context("bare_frames printed no row")?.parse()?;
    println!("  Bare frames on `packet` take {micros:.2} µs\n");
    Ok(micros.into())
}

/// Runs `xlio-local`'s `bare_ring`, the floor under a same-host round trip.
pub fn bare_ring(cpus: Cpus) -> Result<Value> {
    let output = example(&format!(
        "xlio-local --example bare_ring -- {} {}",
        cpus.client, cpus.server
    ))?;
    let micros: f64 = output.trim().trim_start_matches("p50_us=").parse()?;
    println!("  A bare shared ring takes {micros:.2} µs\n");
    Ok(micros.into())
}

fn example(arguments: &str) -> Result<String> {
    let output = xlio_tests::cargo()
        .args(format!("run --quiet --release -p {arguments}").split(' '))
        .stderr(std::process::Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{arguments}: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
