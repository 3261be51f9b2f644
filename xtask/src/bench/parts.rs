//! Single parts, measured by their crates' own examples.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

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
    println!(
        "  Two threads carry {} times what one does, and two processes {}",
        figures["two_threads_gain"], figures["two_processes_gain"]
    );
    let idle = &figures["bytes_per_idle_connection"];
    println!("  An idle connection takes {idle} bytes\n");
    Ok(figures)
}

pub fn example(arguments: &str) -> Result<String> {
    let output = xlio_tests::cargo()
        .args(format!("run --quiet --release -p {arguments}").split(' '))
        .stderr(std::process::Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "{arguments}: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}
