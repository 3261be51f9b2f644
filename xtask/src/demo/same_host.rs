//! Two programs on one host. This needs no privilege, so it runs where namespaces are forbidden.

use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use xlio_tests::{Host, library};

use crate::table;

struct Run {
    round_trip: f64,
    shared: bool,
    /// Known only in a namespace of our own.
    by_kernel: Option<u64>,
}

fn probe(preloaded: bool, arguments: &str, address: SocketAddr) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command
        .arg("probe")
        .args(arguments.split(' '))
        .arg(address.to_string())
        .env_clear();
    if preloaded {
        command
            .env("LD_PRELOAD", library()?)
            // The probe makes no inline system call on its sockets, but the rest of this program has some.
            .env("XLIO_CHECK_INLINE_CALLS", "0")
            .env("XLIO_TRACELEVEL", "details");
    }
    Ok(command)
}

/// The median round trip, and whether the client says that it shared memory.
fn exchange(preloaded: bool) -> Result<(f64, bool)> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut client = probe(preloaded, "ping tcp 0.5", address)?;
    let mut server = probe(preloaded, "echo", address)?
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    server
        .stdout
        .take()
        .and_then(|ready| BufReader::new(ready).lines().next());
    let output = client.output();
    server.kill()?;
    server.wait()?;
    let output = output?;
    let (figures, log) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    let median = figures
        .split_whitespace()
        .find_map(|word| word.strip_prefix("p50_us=")?.parse().ok());
    Ok((
        median.with_context(|| format!("the client failed: {log}"))?,
        log.contains("path=local"),
    ))
}

pub fn show(host: Option<&Host>) -> Result<()> {
    let measure = |preloaded| {
        let before = host.map(Host::counters).transpose()?;
        let (round_trip, shared) = host.map_or_else(
            || exchange(preloaded),
            |host| host.enter(|| exchange(preloaded)),
        )?;
        let sent = host
            .map(Host::counters)
            .transpose()?
            .zip(before)
            .map(|(after, before)| after - before);
        Ok(Run {
            round_trip,
            shared,
            by_kernel: sent.map(|sent| sent.by_kernel()),
        })
    };
    let runs = super::alternate(&[false, true], measure, |run| run.round_trip)?;
    let row = |label: &str, cell: &dyn Fn(&Run) -> String| {
        [label.to_owned()]
            .into_iter()
            .chain(runs.iter().map(cell))
            .collect()
    };
    println!("\nOn one host, over loopback, with no privilege and no setting:\n");
    table::print(&[
        ["", "without", "with libxlio"].map(str::to_owned).to_vec(),
        row("Path taken", &|run| {
            if run.shared { "local" } else { "kernel" }.into()
        }),
        row("Round trip, median", &|run| {
            format!("{:.1} µs", run.round_trip)
        }),
        row("Speed-up", &|run| {
            format!("{:.2}x", runs[0].round_trip / run.round_trip)
        }),
        row("Sent by the kernel's TCP", &|run| {
            run.by_kernel.map_or("-".into(), |count| count.to_string())
        }),
    ]);
    ensure!(runs[1].shared, "the same-host path was not used");
    Ok(())
}
