//! `cargo xtask test`.

use anyhow::Result;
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
    docs::run(true)?;
    execute(
        cargo()
            .args(["test", "--workspace", "--all-features", "--no-fail-fast"])
            .args(arguments)
            .env(LIBRARY_VARIABLE, library()?),
    )
}
