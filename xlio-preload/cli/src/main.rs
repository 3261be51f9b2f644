//! The `xlio` command, with one module for each subcommand.
//!
//! `run` starts a program with the library preloaded, and `doctor` and `config` say beforehand what
//! that would do. `stats` and `top` read running programs through `xlio-stats`. `daemon` serves
//! the programs of a whole host.

mod config;
mod daemon;
mod doctor;
mod library;
mod manual;
mod program;
mod run;
mod size;
mod stats;
mod table;

use std::process::ExitCode;

use clap::Parser;

/// Runs programs on the user-space stack, and shows what it does for them.
#[derive(Parser)]
#[command(
    name = "xlio",
    version,
    propagate_version = true,
    after_help = "Examples:
  xlio doctor                                what would work on this machine
  xlio run -- redis-server                   same-host clients, and NVIDIA adapters
  xlio run -i eth0 -- redis-server           also the network
  xlio run -i eth0:xdp --set wmem=8M -- iperf3 -s
  xlio stats                                 each socket's path, and why
  xlio config show"
)]
enum Command {
    /// Run a program with libxlio.so preloaded
    Run(run::Options),
    /// Say what would work on each interface or for one service, and how to fix the rest
    #[command(after_help = "Examples:
  xlio doctor               every interface
  xlio doctor --json eth0   status 1 unless eth0 can be accelerated
  xlio doctor 4242          what stands in the way of a running process
  xlio doctor nginx.service the same for a systemd unit")]
    Doctor(doctor::Options),
    /// Show the sockets and counters of running programs
    Stats(stats::Options),
    /// Watch running programs, busiest sockets first
    #[command(after_help = "Examples:
  xlio top
  xlio top -n nginx -i 0.5")]
    Top(stats::top::Options),
    /// Let programs in different containers, or behind NAT, share memory
    #[command(after_help = "Examples:
  sudo xlio daemon
  sudo xlio daemon --dir /run/xlio --verbose")]
    Daemon(daemon::Options),
    /// Show or check settings
    #[command(
        subcommand,
        after_help = "Examples:
  xlio config show
  XLIO_SPEC=latency xlio config show --json > xlio.json
  xlio config check xlio.json"
    )]
    Config(config::Command),
    /// Model the memory and PCIe throughput of FlexDriver's compact rings
    Size(size::Options),
    /// Print a script that completes this command in a shell
    #[command(after_help = "Examples:
  source <(xlio completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page, as roff
    Man,
}

fn main() -> ExitCode {
    let succeed = |()| ExitCode::SUCCESS;
    let result = match Command::parse() {
        Command::Run(options) => run::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Stats(options) => stats::run(&options).map(succeed),
        Command::Top(options) => stats::top::run(&options).map(succeed),
        Command::Daemon(options) => daemon::run(&options).map(succeed),
        Command::Config(command) => config::run(&command).map(succeed),
        Command::Completions { shell } => manual::completions(shell).map(succeed),
        Command::Size(options) => size::run(&options).map(succeed),
        Command::Man => manual::page().map(succeed),
    };
    result.unwrap_or_else(|error| {
        // A reader such as `head` has closed the pipe, which is no error.
        if error
            .downcast_ref::<std::io::Error>()
            .is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe)
        {
            eprintln!("xlio: error: {error:#}");
        }
        ExitCode::FAILURE
    })
}
