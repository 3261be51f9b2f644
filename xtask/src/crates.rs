//! `cargo xtask crates`: checks an outside project against the `.crate` file of each library, which
//! holds only what would be published. Nothing is published.
//!
//! Each library gets a project of its own, so that no other can turn on a feature that it forgot to ask for.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub fn run() -> Result<()> {
    let (root, outside) = (crate::root(), tempfile::tempdir()?);
    let metadata: Value =
        serde_json::from_str(&cargo(root, "metadata --no-deps --format-version=1")?)?;
    let is_library = |it: &&Value| it["publish"].is_null() && it["targets"][0]["kind"][0] == "lib";
    let packages = metadata["packages"].as_array().context("no packages")?;
    let libraries = Vec::from_iter(packages.iter().filter(is_library));
    let names = Vec::from_iter(libraries.iter().map(|it| name(it)));
    cargo(
        root,
        &format!(
            "package --no-verify --allow-dirty --exclude-lockfile -p {}",
            names.join(" -p ")
        ),
    )?;
    let mut patches = String::new();
    for name in &names {
        let unpacked = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        let archive = root.join(format!("target/crates/package/{unpacked}.crate"));
        crate::execute(
            Command::new("tar")
                .current_dir(&outside)
                .arg("-xf")
                .arg(archive),
        )?;
        patches += &format!("{name}.path = '../{unpacked}'\n");
    }

    let project = outside.path().join("project");
    for library in &libraries {
        write_project(&project, library, &names, &patches)?;
        for (flag, is_on) in [("--no-default-features", false), ("", true)] {
            cargo(&project, &format!("check {flag}"))
                .and_then(|_| check_back_ends(&project, library, flag, is_on))
                .with_context(|| format!("{} alone", name(library)))?;
        }
        if library["features"].get("tokio").is_some() {
            cargo(
                &project,
                &format!("check --features {}/tokio", name(library)),
            )?;
        }
    }
    println!(
        "{} crates are packaged, and each compiles alone with default features off and on",
        libraries.len()
    );
    Ok(())
}

fn name(package: &Value) -> &str {
    package["name"].as_str().unwrap_or_default()
}

/// The optional back ends must be built only for a library whose default features ask for them.
fn check_back_ends(project: &Path, library: &Value, flag: &str, is_on: bool) -> Result<()> {
    let words = format!("tree --edges normal --prefix none -f {{lib}}:{{f}} {flag}");
    let tree = cargo(project, &words)?;
    let ring = tree.lines().find(|it| it.starts_with("xlio_ring:"));
    for back_end in ["mlx5", "xdp"] {
        let is_wanted = is_on && library["features"].get(back_end).is_some();
        ensure!(
            ring.is_some_and(|it| it.contains(back_end)) == is_wanted,
            "the feature {back_end} is wrong with {flag:?}: {ring:?}"
        );
    }
    Ok(())
}

/// The project's default features are those of `library`.
fn write_project(project: &Path, library: &Value, all: &[&str], patches: &str) -> Result<()> {
    let name = name(library);
    let default = library["features"].get("default");
    let defaults = Vec::from_iter(default.map(|_| format!("{name}/default")));
    // The project has no build script, so these are never built, and cargo keeps their features
    // apart from the library's. They give the procedural macros the same features in every
    // project, so that those are compiled only once.
    let unused = String::from_iter(all.iter().map(|name| format!("{name} = '*'\n")));
    let manifest = format!(
        "[package]\nname = 'project'\nedition = '2024'\n[features]\ndefault = {defaults:?}\n\
         [dependencies]\n{name} = {{ version = '*', default-features = false }}\n\
         [build-dependencies]\n{unused}[patch.crates-io]\n{patches}[profile.dev]\ndebug = false\n"
    );
    let program = format!("pub use {};\n", name.replace('-', "_"));
    fs::create_dir_all(project.join("src"))?;
    fs::copy(crate::root().join("Cargo.lock"), project.join("Cargo.lock"))?;
    fs::write(project.join("Cargo.toml"), manifest)?;
    Ok(fs::write(project.join("src/lib.rs"), program)?)
}

fn cargo(directory: &Path, words: &str) -> Result<String> {
    let output = xlio_tests::cargo()
        .current_dir(directory)
        .env("CARGO_TARGET_DIR", crate::root().join("target/crates"))
        .env("CARGO_INCREMENTAL", "0")
        .args(words.split_whitespace())
        .output()?;
    ensure!(
        output.status.success(),
        "cargo {words}: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}
