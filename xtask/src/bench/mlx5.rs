//! Instructions per packet on an `mlx5` ring, beside libmlx5's, both on the software adapter.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use xlio_tests::Network;

use crate::{packages, table};

pub const NAME: &str = "mlx5";

/// What is measured, the payload's size, and the frames for each doorbell or poll.
///
/// After a plus comes what must follow: freeing what was sent, or giving buffers back.
const CASES: [(&str, usize, usize); 10] = [
    ("post", 1000, 32),
    ("post", 64, 32),
    ("poll", 1000, 32),
    ("post", 1000, 1),
    ("post", 64, 1),
    ("poll", 1000, 1),
    ("post+reap", 1000, 32),
    ("poll+refill", 1000, 32),
    ("post+reap", 1000, 1),
    ("poll+refill", 1000, 1),
];

pub fn run() -> Result<Value> {
    packages::install(&[
        "valgrind",
        "/etc/libibverbs.d/mlx5.driver",
        "/usr/include/infiniband/verbs.h",
    ])?;
    let ours = super::flex::build_example("xlio-ring", "mlx5_instructions")?;
    let theirs = xlio_software_adapter::compile(
        "libmlx5-instructions",
        include_str!("mlx5.c"),
        &["-libverbs"],
    )?;

    let net = Network::builder().adapters().build()?;
    let read = |file| {
        net.server
            .command("cat")
            .arg(format!("/sys/class/net/veth0/{file}"))
            .run()
    };
    let interface = read("ifindex")?.stdout + &read("address")?.stdout;
    let count = |program: &Path, (steps, size, burst): (&str, usize, usize), lean: &str| {
        let step = steps.split('+').next().unwrap_or(steps);
        let toggles = steps.replace('+', " --toggle-collect=measured_");
        let options = format!(
            "--tool=callgrind --callgrind-out-file=counts --toggle-collect=measured_{toggles}"
        );
        let command = net
            .server
            .command("valgrind")
            .words(options)
            .env("MLX5_SINGLE_THREADED", lean)
            .env("MLX5_SHUT_UP_BF", lean)
            .arg(program)
            .words(format!("{interface} {size} {burst}"));
        let output = net.on_adapters(command, false)?.run()?;
        let total = output
            .stderr
            .split_once("Collected : ")
            .and_then(|(_, rest)| rest.lines().next()?.parse::<f64>().ok());
        anyhow::Ok(
            total.context("callgrind printed no count")?
                / output.number_after(&format!("{step}="))?,
        )
    };

    let mut rows = vec![
        [
            "",
            "payload",
            "burst",
            "xlio-ring",
            "libmlx5",
            "ratio",
            "without locks and BlueFlame",
            "ratio",
        ]
        .map(str::to_owned)
        .to_vec(),
    ];
    let mut figures = Vec::new();
    for case @ (step, size, burst) in CASES {
        let lean = count(&theirs, case, "1")?;
        let (ours, theirs) = (count(&ours, case, "0")?, count(&theirs, case, "0")?);
        let numbers = [
            size.to_string(),
            burst.to_string(),
            format!("{ours:.0}"),
            format!("{theirs:.0}"),
            format!("{:.2}", ours / theirs),
            format!("{lean:.0}"),
            format!("{:.2}", ours / lean),
        ];
        rows.push([step.to_owned()].into_iter().chain(numbers).collect());
        figures.push(
            json!({"step": step, "payload": size, "burst": burst, "ours": ours, "libmlx5": theirs, "libmlx5_lean": lean}),
        );
    }
    println!("\nInstructions per packet, on the software adapter");
    table::print(&rows);
    Ok(figures.into())
}
