//! The `xlio` command.

mod config;
mod run;

use std::process::ExitCode;

use clap::Parser;

/// Runs programs on the user-space stack, and checks their settings.
#[derive(Parser)]
#[command(
    name = "xlio",
    version,
    after_help = "Examples:
  xlio run -- redis-server                   same-host clients only
  xlio run -i eth0 -- redis-server           also the network
  xlio run -i eth0:xdp --set wmem=8M -- iperf3 -s
  xlio config show"
)]
enum Command {
    /// Run a program with libxlio.so preloaded
    Run(run::Options),
    /// Show or check settings
    #[command(subcommand)]
    Config(config::Command),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(options) => run::run(&options),
        Command::Config(command) => config::run(&command).map(|()| ExitCode::SUCCESS),
    };
    result.unwrap_or_else(|error| {
        // A reader such as `head` has had enough.
        if error
            .downcast_ref::<std::io::Error>()
            .is_none_or(|error| error.kind() != std::io::ErrorKind::BrokenPipe)
        {
            eprintln!("xlio: error: {error:#}");
        }
        ExitCode::FAILURE
    })
}
