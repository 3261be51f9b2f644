//! `xlio size`.

use std::fmt::Write as _;
use std::io::{Write, stdout};

use anyhow::Result;
use serde_json::{Value, json};
use xlio_flex::Model;

const PACKET_SIZES: [u16; 6] = [64, 256, 512, 1024, 1500, 4096];

#[derive(clap::Args)]
pub struct Options {
    /// The link's rate, in Gb/s
    #[arg(long, value_name = "N")]
    gbps: f64,
    /// How many transmit queues there are
    #[arg(long, value_name = "N")]
    queues: u32,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let model = Model::new(options.gbps, options.queues)?;
    let parts = model
        .memory()
        .map(|part| (part.name, part.software, part.flex));
    let (software, flex) = parts
        .iter()
        .fold((0, 0), |sums, part| (sums.0 + part.1, sums.1 + part.2));
    let limits = PACKET_SIZES.map(|bytes| (bytes, model.throughput(bytes)));
    let mut text = String::new();
    if options.json {
        let breakdown = parts.map(|(name, software, flex)| {
            (
                name,
                json!({"software_bytes": software, "flex_bytes": flex}),
            )
        });
        let throughput = limits.map(|(bytes, limit)| {
            json!({"packet_bytes": bytes, "ethernet_gbps": limit.ethernet, "pcie_x8_gbps": limit.pcie_x8, "pcie_x16_gbps": limit.pcie_x16})
        });
        let all = json!({
            "gbps": options.gbps,
            "queues": options.queues,
            "software_bytes": software,
            "flex_bytes": flex,
            "breakdown": Value::from_iter(breakdown),
            "throughput": throughput,
        });
        writeln!(text, "{all:#}")?;
    } else {
        writeln!(text, "{:18}{:>18}{:>14}", "bytes", "software", "flex")?;
        for (name, software, flex) in parts.into_iter().chain([("total", software, flex)]) {
            writeln!(
                text,
                "{:18}{:>18}{:>14}",
                name.replace('_', " "),
                grouped(software),
                grouped(flex)
            )?;
        }
        writeln!(
            text,
            "{:.1} times less\n\nGb/s at packet size   Ethernet   PCIe 3 x8   PCIe 3 x16",
            software as f64 / flex as f64
        )?;
        for (bytes, limit) in limits {
            writeln!(
                text,
                "{bytes:19}{:11.2}{:12.2}{:13.2}",
                limit.ethernet, limit.pcie_x8, limit.pcie_x16
            )?;
        }
    }
    Ok(stdout().write_all(text.as_bytes())?)
}

fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}
