//! `cargo xtask`: the project's tasks, one file each.

mod api;
mod bench;
mod crates;
mod demo;
mod dist;
mod docs;
mod headers;
mod machine;
mod modules;
mod packages;
mod table;
mod test;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};
use clap::Parser;

/// Builds, demonstrates, tests, measures and documents XLIO.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the libraries and the commands in target/release
    Build,
    /// Make a tarball and a Debian package in target/dist
    Dist(dist::Options),
    /// Run one socket program with and without the library, on two temporary hosts
    Demo,
    /// Run every test, after installing the Debian packages that they need
    Test {
        /// Arguments for `cargo test`, such as part of a test's name
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Measure the kernel and the library in alternating runs
    Bench(bench::Options),
    /// Generate the configuration reference and the JSON Schema
    Docs {
        /// Change nothing, and fail if either is stale
        #[arg(long)]
        check: bool,
    },
    /// Check that CHANGELOG.md names each break of the released Rust and C interfaces
    Api {
        /// Instead, record this checkout's interfaces as the released ones
        #[arg(long, value_name = "DIRECTORY")]
        release: Option<PathBuf>,
    },
    /// Package the library crates, and check an outside project against each alone
    Crates,
    /// Check that no crate's modules import each other in a circle
    Modules {
        /// Check only this package, such as xlio-host
        package: Option<String>,
    },
    /// The socket program of the demo and the benchmark
    #[command(hide = true)]
    Probe { arguments: Vec<String> },
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Build => build().map(drop),
        Task::Dist(options) => dist::run(&options),
        Task::Demo => demo::run(),
        Task::Test { arguments } => test::run(&arguments),
        Task::Bench(options) => bench::run(options),
        Task::Docs { check } => docs::run(check),
        Task::Api { release } => api::run(release.as_deref()),
        Task::Crates => crates::run(),
        Task::Modules { package } => modules::run(package.as_deref()),
        Task::Probe { arguments } => xlio_tests::probe::run(&arguments),
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Returns the library, which the other products are beside.
fn build() -> Result<PathBuf> {
    let library = xlio_tests::build_library()?;
    // Built apart, so that the command's features stay out of the library.
    execute(
        xlio_tests::cargo()
            .args(["build", "--release", "--package", "xlio-cli"])
            .env("LIBXLIO_EMBED", "0"),
    )?;
    println!(
        "{}\n{}",
        library.display(),
        library.with_file_name("xlio").display()
    );
    let built = build_fabric()?;
    for (name, _) in dist::FABRIC_PRODUCTS {
        println!("{}", built.join(name).display());
    }
    Ok(library)
}

/// Builds libxlio-fi.so, libmxl-fabrics.so.1 and the MXL commands, and returns their directory.
fn build_fabric() -> Result<PathBuf> {
    let packages = ["xlio-fabric-provider", "xlio-mxl", "xlio-mxl-c"];
    let built = xlio_tests::build_release(&packages, "libxlio_fi.so")?.with_file_name("");
    // Cargo allows no hyphen in a library's name, and these are looked for with one.
    for (cargos, name) in [
        ("libxlio_fi.so", "libxlio-fi.so"),
        ("libmxl_fabrics.so", "libmxl-fabrics.so"),
        ("libmxl_fabrics.so", dist::MXL_SONAME),
    ] {
        let link = built.join(name);
        let _ = std::fs::remove_file(&link);
        std::fs::hard_link(built.join(cargos), &link)
            .with_context(|| format!("cannot make {}", link.display()))?;
    }
    Ok(built)
}

/// The workspace's root.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .parent()
        .expect("xtask is inside the workspace")
}

/// Runs a command on the terminal, and fails unless it succeeds.
fn execute(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_owned();
    let status = command
        .status()
        .with_context(|| format!("cannot run {}", program.display()))?;
    ensure!(status.success(), "{} failed ({status})", program.display());
    Ok(())
}

/// This executable as an ordinary socket program on `host`, so that nothing has to be installed.
fn probe<'a>(host: &'a xlio_tests::Host, arguments: &str) -> Result<xlio_tests::Command<'a>> {
    Ok(host
        .command(std::env::current_exe()?)
        .arg("probe")
        .words(arguments))
}
