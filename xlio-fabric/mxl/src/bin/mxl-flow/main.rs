//! `mxl-flow`: makes, checks and shows flows, so that the transport can be tried with nothing else.

#[path = "../common/mod.rs"]
mod common;
mod define;
mod pattern;
mod picture;
mod signal;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, Parser};
use xlio_mxl::{Definition, Domain, Reader, Uuid, WriterOptions};

use crate::common::say;

/// Generate, verify, list and look at MXL flows
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Print a flow definition
    Define(define::Options),
    /// Write a test pattern, a tone or ancillary packets in real time
    Generate {
        #[command(flatten)]
        place: Place,
        /// The flow definition
        #[arg(short, long, value_name = "FILE")]
        flow: PathBuf,
        /// Writer options; with maxCommitBatchSizeHint, grains are committed in parts
        #[arg(long, value_name = "FILE")]
        flow_options: Option<PathBuf>,
        /// Stop after this many grains or batches of samples [default: at a signal]
        #[arg(short, long)]
        count: Option<u64>,
    },
    /// Check that a flow holds, bit for bit, what `generate` writes
    Verify {
        #[command(flatten)]
        flow: Existing,
        /// How many valid grains or batches of samples to check
        #[arg(short, long, default_value_t = 50)]
        count: u64,
        /// Count invalid and missed grains and silent gaps, without failing
        #[arg(long)]
        allow_loss: bool,
    },
    /// List a domain's flows
    List(Place),
    /// Remove the flows that have no writer
    Gc(Place),
    /// Save the newest whole grain of a video flow as a PNG file
    Png {
        #[command(flatten)]
        flow: Existing,
        /// The file to write
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
    },
}

#[derive(Args)]
struct Place {
    /// The MXL domain, a directory that exists
    #[arg(short, long, value_name = "DIR")]
    domain: PathBuf,
}

#[derive(Args)]
struct Existing {
    #[command(flatten)]
    place: Place,
    /// The flow's id, or its definition file
    #[arg(short, long, value_name = "UUID|FILE")]
    flow: String,
    /// Give up after this long without anything valid
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    timeout: u32,
}

impl Existing {
    fn open(&self) -> Result<(Reader, Duration)> {
        let id = match self.flow.trim().parse::<Uuid>() {
            Ok(id) => id,
            Err(_) => Definition::load(&self.flow)
                .context("--flow is neither a UUID nor a flow definition")?
                .id(),
        };
        Ok((
            Domain::open(&self.place.domain)?.reader(id)?,
            Duration::from_secs(self.timeout.into()),
        ))
    }
}

fn list(domain: &Domain) -> Result<()> {
    for id in domain.flows()? {
        let line = domain.reader(id).and_then(|flow| {
            let (definition, state) = (
                flow.definition(),
                if domain.is_active(id)? {
                    "active"
                } else {
                    "inactive"
                },
            );
            Ok(format!(
                "{state}  {} at {}  head {}  {:?}",
                definition.format(),
                definition.rate(),
                flow.head()?,
                definition.label()
            ))
        });
        say!(
            "{id}  {}",
            line.unwrap_or_else(|error| format!("unreadable: {error}"))
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    let command = Command::parse();
    common::run(|| match command {
        Command::Define(options) => define::print(&options),
        Command::Generate {
            place,
            flow,
            flow_options,
            count,
        } => {
            let options = flow_options
                .map(WriterOptions::load)
                .transpose()?
                .unwrap_or_default();
            let writer = Domain::open(place.domain)?.writer(&Definition::load(flow)?, options)?;
            signal::generate(writer, count.unwrap_or(u64::MAX))
        }
        Command::Verify {
            flow,
            count,
            allow_loss,
        } => {
            let (reader, timeout) = flow.open()?;
            signal::verify(&reader, count, allow_loss, timeout)
        }
        Command::List(place) => list(&Domain::open(place.domain)?),
        Command::Gc(place) => {
            Domain::open(place.domain)?
                .collect_garbage()?
                .iter()
                .for_each(|id| say!("removed {id}"));
            Ok(())
        }
        Command::Png { flow, output } => {
            let (reader, timeout) = flow.open()?;
            picture::save(&reader, &output, timeout)
        }
    })
}
