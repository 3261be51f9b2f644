//! `xlio stats` under upstream's name, and with its default of reporting until interrupted.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

fn main() -> ExitCode {
    let xlio = env::current_exe()
        .unwrap_or_default()
        .with_file_name("xlio");
    let error = Command::new(&xlio)
        .args(["stats", "--cycles=0"])
        .args(env::args_os().skip(1))
        .exec();
    eprintln!("xlio: error: cannot run {}: {error}", xlio.display());
    ExitCode::FAILURE
}
