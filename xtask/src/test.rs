//! `cargo xtask test`.

use std::panic::resume_unwind;

use anyhow::{Result, bail};
use xlio_tests::guest::{self, Guest};
use xlio_tests::programs::PACKAGES;
use xlio_tests::{LIBRARY_VARIABLE, cargo, library};

use crate::{api, crates, docs, execute, modules, packages};

const TEST: [&str; 4] = ["test", "--workspace", "--all-features", "--no-fail-fast"];
/// It spends minutes in the compiler, so it runs beside the others.
const INSTALL_TEST: &str = "install::cargo_install_";

pub fn run(arguments: &[String]) -> Result<()> {
    docs::run(true)?;
    modules::run(None)?;
    api::run(None)?;
    // Installing, booting and the library's link each leave a core idle.
    let (guest, library) = std::thread::scope(|scope| -> Result<_> {
        let (guest, library) = (scope.spawn(prepare_machine), scope.spawn(library));
        execute(cargo().args(TEST).arg("--no-run"))?;
        Ok((
            guest.join().unwrap_or_else(|panic| resume_unwind(panic))?,
            library
                .join()
                .unwrap_or_else(|panic| resume_unwind(panic))?,
        ))
    })?;
    let test = |arguments: &[&str]| {
        execute(
            cargo()
                .args(TEST)
                .args(arguments)
                .envs(guest.map(|guest| (guest::VARIABLE, guest.dir())))
                .env(LIBRARY_VARIABLE, library),
        )
    };
    if !arguments.is_empty() {
        return test(&Vec::from_iter(arguments.iter().map(String::as_str)));
    }
    std::thread::scope(|scope| {
        // The tests leave half of the machine idle. On Linux a thread has a priority of its own.
        let builds = scope.spawn(|| {
            rustix::process::nice(10)?;
            let installed = test(&["--test", "packages", INSTALL_TEST]);
            rustix::process::nice(9)?;
            both(installed, crates::run())
        });
        let others = test(&["--", "--skip", INSTALL_TEST]);
        both(
            others,
            builds.join().unwrap_or_else(|panic| resume_unwind(panic)),
        )
    })
}

/// One failure must not hide another, since a run takes long.
fn both(first: Result<()>, second: Result<()>) -> Result<()> {
    match (first, second) {
        (Err(first), Err(second)) => bail!("{first:#}\n{second:#}"),
        (first, second) => first.and(second),
    }
}

/// If the guest cannot boot, the tests that need it say why.
fn prepare_machine() -> Result<Option<&'static Guest>> {
    let programs: Vec<_> = PACKAGES.iter().map(|(program, _)| *program).collect();
    packages::install(&programs)?;
    Ok(Guest::shared().ok())
}
