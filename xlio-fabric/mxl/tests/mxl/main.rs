//! The files against upstream's dumps, the transport's promises, the SDK's protocol, and the
//! commands on each provider.

mod commands;
mod deployment;
mod files;
mod peer;
mod sdk;
mod transport;

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use serde_json::Value;
use xlio_mxl::{Definition, Domain};

const VIDEO: &str = include_str!("samples/video.flow_def.json");
const AUDIO: &str = include_str!("samples/audio.flow_def.json");

/// A sample definition with some keys changed.
fn changed(sample: &str, changes: Value) -> xlio_mxl::Result<Definition> {
    let mut flow: Value = serde_json::from_str(sample).unwrap();
    flow.as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    Definition::parse(&flow.to_string())
}

/// Compiles a C file of this directory. The output appears whole, since another run may be using it.
fn compile(source: &str, output: &Path, flags: &[&str]) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/mxl")
        .join(source);
    let temporary = output.with_extension(std::process::id().to_string());
    let mut cc = Command::new("cc");
    cc.args(["-Wall", "-Wextra", "-Werror", "-o"])
        .args([&temporary, &source])
        .args(flags);
    assert!(cc.status().unwrap().success(), "{cc:?}");
    std::fs::rename(temporary, output).unwrap();
}

fn new_domain() -> Result<(tempfile::TempDir, Domain)> {
    let directory = tempfile::tempdir_in("/dev/shm")?;
    let domain = Domain::open(&directory)?;
    Ok((directory, domain))
}
