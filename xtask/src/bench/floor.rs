//! The floors under a round trip: the same path with no protocol behind it.

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::{Value, json};

use super::parts::example;
use super::report::{median, spread};
use crate::machine::Cpus;

/// It is measured in each round of its workload, since a machine's speed drifts.
#[derive(Clone, Copy)]
pub struct Floor {
    pub name: &'static str,
    title: &'static str,
    micros: fn(Cpus) -> Result<f64>,
}

impl Floor {
    pub fn under(workload: &str) -> Option<Self> {
        match workload {
            "tcp-rtt" => Some(Self {
                name: "wire-floor",
                title: "Bare frames on `packet`",
                micros: bare_frames,
            }),
            "local-rtt" => Some(Self {
                name: "local-floor",
                title: "A bare shared ring",
                micros: bare_ring,
            }),
            _ => None,
        }
    }

    pub fn measure(self, cpus: Cpus) -> Result<f64> {
        (self.micros)(cpus)
    }

    /// Prints the rounds' median and range, and returns them.
    pub fn report(self, runs: &[f64]) -> Value {
        let runs = || runs.iter().copied();
        let median = median(runs()).unwrap_or(f64::NAN);
        let (min, max) = spread(runs()).unwrap_or((f64::NAN, f64::NAN));
        println!("  {}: {median:.2} µs ({min:.2}-{max:.2})\n", self.title);
        json!({ "median": median, "min": min, "max": max, "runs": runs().collect::<Value>() })
    }
}

fn bare_frames(cpus: Cpus) -> Result<f64> {
    // It takes the first two CPUs that it may use.
    let (all, mut pair) = (sched_getaffinity(None)?, CpuSet::new());
    pair.set(cpus.client);
    pair.set(cpus.server);
    sched_setaffinity(None, &pair)?;
    let output = example("xlio-ring --example bare_frames -- packet");
    sched_setaffinity(None, &all)?;
    let output = output?;
    let row = output.lines().last();
    let micros = row.and_then(|row| row.split_whitespace().nth(1));
    Ok(micros.context("bare_frames printed no row")?.parse()?)
}

fn bare_ring(Cpus { client, server }: Cpus) -> Result<f64> {
    let output = example(&format!(
        "xlio-local --example bare_ring -- {client} {server}"
    ))?;
    Ok(output.trim().trim_start_matches("p50_us=").parse()?)
}
