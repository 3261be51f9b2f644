//! Finding or building the release `libxlio.so`.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;

/// The variable that names a library to use instead of building one.
pub const LIBRARY_VARIABLE: &str = "LIBXLIO";

/// Cargo, in the workspace's root.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    // Build scripts watch these, so inheriting the running package's would force rebuilds.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Builds the release library and returns its path.
pub fn build_library() -> Result<PathBuf> {
    build_release(&["xlio-preload"], "libxlio.so")
}

/// Builds packages for release, and returns the path of the file `name` among their products.
pub fn build_release(packages: &[&str], name: &str) -> Result<PathBuf> {
    let output = cargo()
        .args([
            "build",
            "--release",
            "--message-format=json-render-diagnostics",
        ])
        .args(packages.iter().flat_map(|package| ["--package", package]))
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "cannot build {name}");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    messages
        .filter_map(|message| message.ok()?.get("filenames")?.as_array().cloned())
        .flatten()
        .filter_map(|file| file.as_str().map(PathBuf::from))
        .find(|file| file.ends_with(name))
        .with_context(|| format!("the build made no {name}"))
}

/// The library that `LIBXLIO` names, or else the release library, brought up to date once.
pub fn library() -> Result<&'static Path> {
    static LIBRARY: OnceLock<Result<PathBuf>> = OnceLock::new();
    let find = || match env::var_os(LIBRARY_VARIABLE) {
        Some(path) => {
            std::fs::canonicalize(&path).with_context(|| format!("{LIBRARY_VARIABLE}={path:?}"))
        }
        None => build_library(),
    };
    LIBRARY
        .get_or_init(find)
        .as_deref()
        .map_err(|error| anyhow!("{error:#}"))
}
