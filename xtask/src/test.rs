//! `cargo xtask test`.

use anyhow::Result;
use xlio_tests::guest::{self, Guest};
use xlio_tests::programs::PACKAGES;
use xlio_tests::{LIBRARY_VARIABLE, cargo, library};

use crate::{docs, execute, packages};

pub fn run(arguments: &[String]) -> Result<()> {
    packages::install(
        &PACKAGES
            .iter()
            .map(|(program, _)| *program)
            .collect::<Vec<_>>(),
    )?;
    // It boots while the rest compiles. If it cannot, the tests that need it say why.
    let guest = Guest::shared().ok();
    docs::run(true)?;
    execute(
        cargo()
            .args(["test", "--workspace", "--all-features", "--no-fail-fast"])
            .args(arguments)
            .envs(guest.map(|guest| (guest::VARIABLE, guest.dir())))
            .env(LIBRARY_VARIABLE, library()?),
    )
}
