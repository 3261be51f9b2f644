//! `xlio top`.

use std::io::{IsTerminal, Write, stdout};
use std::time::Duration;

use anyhow::Result;
use xlio_stats::{Record, Request};

use super::process::{Choice, Sample, text};
use super::{change, seconds, view};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    choice: Choice,
    /// Seconds between updates
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// Stop after this many updates; 0 goes on until interrupted
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    cycles: u64,
}

pub fn run(options: &Options) -> Result<()> {
    let mut earlier = options.choice.sample(&Request::default())?;
    for _ in super::cycles(options.cycles) {
        std::thread::sleep(options.interval);
        let now = options.choice.sample(&Request::default())?;
        let mut screen = match now.is_empty() {
            true => options.choice.nothing_found(),
            false => draw(&now, &earlier),
        };
        if stdout().is_terminal() {
            screen = fit(&screen);
        }
        stdout().write_all(screen.as_bytes())?;
        stdout().flush()?;
        earlier = now;
    }
    Ok(())
}

fn draw(now: &[Sample], earlier: &[Sample]) -> String {
    let (mut engines, mut sockets) = (Vec::new(), Vec::new());
    for sample in now {
        let change = change::since(sample, earlier);
        let before = earlier
            .iter()
            .find(|it| it.pid == sample.pid && it.answered);
        // The process's own clock says when it counted.
        let elapsed = change.all("process").find_map(|it| it.count("time_usec"));
        let rates = |record: &Record, names: &[(&str, &str)]| {
            let named = record
                .clone()
                .number("pid", sample.pid)
                .text("program", &sample.program);
            names.iter().fold(named, |named, &(from, to)| {
                match (record.count(from), before.and(elapsed)) {
                    (Some(count), Some(micros)) => {
                        named.text(to, scaled(count as f64 * 1e6 / micros.max(1) as f64))
                    }
                    _ => named,
                }
            })
        };
        engines.extend(change.all("engine").map(|it| {
            rates(
                it,
                &[
                    ("rx_frames", "rx_frames/s"),
                    ("tx_frames", "tx_frames/s"),
                    ("rx_drops", "drops/s"),
                    ("tcp_retransmitted", "resent/s"),
                ],
            )
        }));
        sockets.extend(change.all("socket").map(|it| {
            rates(
                it,
                &[("rx_bytes", "rx_bytes/s"), ("tx_bytes", "tx_bytes/s")],
            )
        }));
    }
    sockets.sort_by_key(|it| {
        std::cmp::Reverse(
            it.count("rx_bytes")
                .zip(it.count("tx_bytes"))
                .map(|(rx, tx)| rx.saturating_add(tx)),
        )
    });
    let is_accelerated = |it: &&Record| !matches!(text(it, "path").as_str(), "kernel" | "unknown");
    format!(
        "processes: {}, sockets: {}, accelerated: {}\n{}\n{}",
        now.len(),
        sockets.len(),
        sockets.iter().filter(is_accelerated).count(),
        view::table(
            "pid program interface worker ring group path rx_frames/s tx_frames/s drops/s resent/s pool_bytes",
            engines.iter()
        ),
        view::table(
            "pid program fd path rx_bytes/s tx_bytes/s local remote reason",
            sockets.iter()
        )
    )
}

fn scaled(value: f64) -> String {
    let units = [(1e9, 'G'), (1e6, 'M'), (1e3, 'k')];
    match units.iter().find(|(unit, _)| value >= *unit) {
        Some((unit, prefix)) => format!("{:.1}{prefix}", value / unit),
        None => format!("{value:.0}"),
    }
}

/// Overwrites the terminal with as much as it holds. No mode is changed, so any signal may end us.
fn fit(screen: &str) -> String {
    let size = rustix::termios::tcgetwinsize(stdout())
        .ok()
        .filter(|size| size.ws_row > 1);
    let (rows, columns) = size.map_or((24, 80), |size| (size.ws_row, size.ws_col));
    let lines = screen.lines().take(usize::from(rows) - 1);
    let lines = lines.map(|line| {
        line.chars()
            .take(columns.saturating_sub(1).into())
            .collect::<String>()
            + "\x1b[K\n"
    });
    format!("\x1b[H{}\x1b[J", lines.collect::<String>())
}
