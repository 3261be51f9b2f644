//! Puts `libxlio.so` inside the command, since `cargo install` installs nothing but programs.
//!
//! That is done for release builds and for Cargo's own git checkouts, unless `LIBXLIO_EMBED=0`.

use std::env::{var, var_os};
use std::error::Error;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=LIBXLIO_EMBED");
    let out = PathBuf::from(var("OUT_DIR")?);
    let root = PathBuf::from(var("CARGO_MANIFEST_DIR")?).join("../..");
    let (profile, target) = (var("PROFILE")?, var("TARGET")?);
    let wanted = profile == "release" || root.join(".cargo-ok").exists();
    if !wanted || var("LIBXLIO_EMBED").is_ok_and(|value| value == "0") {
        return Ok(fs::write(out.join("libxlio.so"), [])?);
    }

    // The Cargo that runs us has locked its own directory.
    let mut directory = var_os("LIBXLIO_TARGET_DIR").map_or(out.join("target"), PathBuf::from);
    let mut cargo = Command::new(var("CARGO")?);
    cargo
        .current_dir(&root)
        .args(["build", "--locked", "--package", "xlio-preload"])
        .args((profile == "release").then_some("--release"))
        .env("CARGO_TARGET_DIR", &directory)
        .env("CARGO_BUILD_BUILD_DIR", &directory)
        .env_remove("CARGO_BUILD_TARGET")
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    if target != var("HOST")? {
        cargo.args(["--target", &target]);
        directory.push(target);
    }
    if !cargo.status()?.success() {
        return Err("cannot build libxlio.so".into());
    }
    let built = directory.join(profile);
    fs::copy(built.join("libxlio.so"), out.join("libxlio.so"))?;
    for source in fs::read_to_string(built.join("libxlio.d"))?
        .split_whitespace()
        .skip(1)
    {
        println!("cargo::rerun-if-changed={source}");
    }
    Ok(())
}
