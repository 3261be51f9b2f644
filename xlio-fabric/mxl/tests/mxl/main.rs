//! The files against upstream's dumps, the transport's promises, and the commands on each provider.

mod commands;
mod files;
mod transport;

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

fn new_domain() -> Result<(tempfile::TempDir, Domain)> {
    let directory = tempfile::tempdir_in("/dev/shm")?;
    let domain = Domain::open(&directory)?;
    Ok((directory, domain))
}
