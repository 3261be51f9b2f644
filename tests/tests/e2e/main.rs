//! Unmodified programs under the release library, with the kernel's evidence of the path taken.

#[macro_use]
mod matrix;

mod examples;
mod fallback;
mod foreign;
mod instructions;
mod interfaces;
mod mlx5;
mod multicast;
mod native;
mod opening;
mod policy;
mod preloading;
mod same_host;
mod servers;
mod settings;
mod stacked;
mod stock;
mod threads;
mod transfers;
mod ultra;

use anyhow::Result;
use xlio_tests::{Command, Counters, Family, Host, Network, Output, Process};

const PORT: u16 = 5201;

fn probe(host: &Host, arguments: impl AsRef<str>) -> Command<'_> {
    host.command(env!("CARGO_BIN_EXE_probe")).words(arguments)
}

fn start_echo(command: Command<'_>) -> Result<Process> {
    let mut server = command.spawn()?;
    server.wait_for_stdout("ready")?;
    Ok(server)
}

/// An IPv4 echo server, not yet started.
fn echo(net: &Network) -> Command<'_> {
    probe(
        &net.server,
        format!("echo {}", net.server.address(Family::V4, PORT)),
    )
}

/// Its client, which makes 2000 round trips.
fn ping<'a>(net: &'a Network, protocol: &str) -> Command<'a> {
    probe(
        &net.client,
        format!("ping {protocol} 0 {}", net.server.address(Family::V4, PORT)),
    )
}

/// Runs a command, and counts what `host` sends meanwhile.
fn counted(host: &Host, command: Command<'_>) -> Result<(Output, Counters)> {
    let before = host.counters()?;
    Ok((command.run()?, host.counters()? - before))
}
