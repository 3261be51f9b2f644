//! `xlio stats`. The short flags are those of upstream's `xlio_stats`.

mod change;
mod export;
mod obstacles;
mod process;
pub mod top;
mod view;

use std::fs::File;
use std::io::{Write, stdout};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use xlio_config::LogLevel;
use xlio_stats::Request;

pub use obstacles::Obstacles;
use process::Sample;
pub use process::{Choice, text};
use view::View;

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    after_help = "Examples:
  xlio stats                       every socket's path, and why
  xlio stats -n nginx -d 2 -c 0    what changes, each second
  xlio stats --prometheus > xlio.prom
  xlio stats -p 1234 -l details    raise a running process's log level"
)]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    /// Look for processes, which is the default
    #[arg(short = 'f', long = "find_pid", conflicts_with = "pid")]
    _find: bool,
    /// Leave the files of dead processes alone; here they leave none
    #[arg(short = 'F', long = "forbid_clean")]
    _keep: bool,
    /// Seconds between reports
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// How many reports; 0 goes on until interrupted, as xlio_stats does by default
    #[arg(short, long, value_name = "N", default_value_t = 1)]
    cycles: u64,
    /// What the table shows
    #[arg(short, long, default_value = "basic")]
    view: View,
    /// 1 shows totals, and 2 the change in each interval
    #[arg(short, long, value_name = "1|2", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=2))]
    details: u8,
    /// Count from now. Other readers keep their totals
    #[arg(short, long)]
    zero: bool,
    /// Only these descriptors, such as 1,4-16
    #[arg(short, long, value_name = "LIST", value_delimiter = ',', value_parser = range)]
    sockets: Vec<RangeInclusive<u64>>,
    /// Print a line of JSON for each report
    #[arg(long, group = "format")]
    json: bool,
    /// Print CSV
    #[arg(long, group = "format")]
    csv: bool,
    /// Print Prometheus's text format
    #[arg(long, group = "format", conflicts_with_all = ["details", "zero"])]
    prometheus: bool,
    /// Also write CSV to this file
    #[arg(short = 'C', long = "csv_file", value_name = "FILE")]
    csv_file: Option<PathBuf>,
    /// Change the processes' log level
    #[arg(short, long = "log_level", value_name = "LEVEL", value_parser = level)]
    log_level: Option<String>,
    /// Change what starts their log lines
    #[arg(short = 'D', long = "details_level", value_name = "0-3", value_parser = clap::value_parser!(u32).range(0..=3))]
    log_details: Option<u32>,
    /// Have them log an accelerated socket, or all for 0. The lines are warnings, whatever LEVEL is
    #[arg(short = 'S', long = "fd_dump", num_args = 1..=2, value_names = ["FD", "LEVEL"], conflicts_with = "dump")]
    fd_dump: Vec<String>,
    /// Have them log their accelerated sockets, each with its route, or their neighbours
    #[arg(long, value_parser = ["fd", "route", "neigh"])]
    dump: Option<String>,
}

fn seconds(text: &str) -> Result<Duration> {
    Duration::try_from_secs_f64(text.parse()?)
        .ok()
        .filter(|time| *time >= Duration::from_millis(50))
        .context("the least is 0.05")
}

fn range(text: &str) -> Result<RangeInclusive<u64>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.trim().parse()?..=last.trim().parse()?;
    ensure!(!range.is_empty(), "it ends before it starts");
    Ok(range)
}

fn level(text: &str) -> Result<String> {
    let level = LogLevel::parse(text)
        .context("allowed: none, error, warn, info, details, debug, fine, finer, all")?;
    Ok(level.to_string())
}

fn cycles(count: u64) -> std::ops::Range<u64> {
    0..if count == 0 { u64::MAX } else { count }
}

impl Options {
    fn request(&self) -> Result<Request> {
        let mut request = Request::default();
        request.log_level.clone_from(&self.log_level);
        request.log_details = self.log_details;
        request.dump = self.dump.as_ref().map(|what| {
            if what == "neigh" {
                "neighbour"
            } else {
                "socket"
            }
            .into()
        });
        if let Some(fd) = self.fd_dump.first() {
            self.fd_dump.get(1).map(|it| level(it)).transpose()?;
            let fd = fd
                .parse()
                .with_context(|| format!("{fd:?} is not a descriptor"))?;
            (request.dump, request.dump_fd) =
                (Some("socket".into()), Some(fd).filter(|&fd| fd != 0));
        }
        Ok(request)
    }

    fn sample(&self, request: &Request) -> Result<Vec<Sample>> {
        let mut samples = self.choice.sample(request)?;
        let is_listed = |fd| self.sockets.iter().any(|range| range.contains(&fd));
        for sample in &mut samples {
            sample.records.retain(|record| {
                self.sockets.is_empty()
                    || record.kind() != "socket"
                    || record.count("fd").is_some_and(is_listed)
            });
            if !sample.answered && *request != Request::default() {
                eprintln!(
                    "xlio: warning: process {} has not acted on that; it can once it has accelerated a socket",
                    sample.pid
                );
            }
        }
        Ok(samples)
    }

    fn format(&self, samples: &[Sample]) -> String {
        match self {
            Self { json: true, .. } => export::json(samples),
            Self { csv: true, .. } => export::csv(samples),
            Self {
                prometheus: true, ..
            } => export::prometheus(samples),
            _ if samples.is_empty() => self.choice.nothing_found(),
            _ => samples
                .iter()
                .map(|it| view::show(it, self.view) + "\n")
                .collect(),
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let mut request = options.request()?;
    let create = |path: &PathBuf| {
        File::create(path).with_context(|| format!("cannot write {}", path.display()))
    };
    let mut file = options.csv_file.as_ref().map(create).transpose()?;
    let mut out = stdout().lock();
    let header = export::csv_header();
    file.iter_mut()
        .try_for_each(|it| it.write_all(header.as_bytes()))?;
    if options.csv {
        out.write_all(header.as_bytes())?;
    }
    let relative = options.zero || options.details == 2;
    let mut base = Vec::new();
    if relative {
        base = options.sample(&std::mem::take(&mut request))?;
    }
    for cycle in cycles(options.cycles) {
        if cycle > 0 || relative {
            std::thread::sleep(options.interval);
        }
        let totals = options.sample(&std::mem::take(&mut request))?;
        let samples: Vec<_> = totals.iter().map(|it| change::since(it, &base)).collect();
        out.write_all(options.format(&samples).as_bytes())?;
        file.iter_mut()
            .try_for_each(|it| it.write_all(export::csv(&samples).as_bytes()))?;
        if options.details == 2 {
            base = totals;
        }
    }
    Ok(())
}
