//! The stack alone, on the memory ring: its cost by the number of connections.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::table;

/// It has no counterpart in the kernel, so it stands outside the rounds and variants.
pub const NAME: &str = "stack";

/// Runs `xlio-netstack`'s `stack_bench`, prints its figures and returns them.
pub fn run() -> Result<Value> {
    let output = xlio_tests::cargo()
        .args("run --quiet --release -p xlio-netstack --example stack_bench".split(' '))
        .stderr(std::process::Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "stack_bench: {}", output.status);
    let figures: Value = serde_json::from_slice(&output.stdout)?;
    let cases = figures["send_plus_receive"]
        .as_array()
        .context("stack_bench printed no cases")?;
    let heading = ["connections", "ns, one in use", "ns, all in turn"];
    let mut rows = vec![heading.map(str::to_owned).to_vec()];
    rows.extend(cases.iter().map(|case| {
        ["connections", "ns_one_active", "ns_all_active"]
            .map(|column| case[column].to_string())
            .to_vec()
    }));
    println!("\nA 64-byte send plus its receive, on the memory ring");
    table::print(&rows);
    let idle = &figures["bytes_per_idle_connection"];
    println!("  An idle connection takes {idle} bytes\n");
    Ok(figures)
}
