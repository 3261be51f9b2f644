//! `cargo xtask crates`: builds an outside project on the `.crate` files of the libraries, which hold
//! only what would be published. Nothing is published.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const PROGRAM: &str = r#"
pub use xlio_socket::ultra;
#[cfg(feature = "default")]
pub use xlio_socket::net;
"#;

/// With `each`, there is also a project for each crate alone, where no other can turn its features on.
pub fn run(each: bool) -> Result<()> {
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
    for name in names {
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
    write_project(&project, &libraries, &patches, PROGRAM)?;
    for (flag, is_on) in [("--no-default-features", false), ("", true)] {
        cargo(&project, &format!("check {flag}"))?;
        let tree = cargo(
            &project,
            &format!("tree --prefix none -f {{lib}}:{{f}} {flag}"),
        )?;
        let ring = tree
            .lines()
            .find(|it| it.starts_with("xlio_ring:"))
            .context("no ring")?;
        ensure!(
            ["mlx5", "xdp"].iter().all(|it| ring.contains(it) == is_on),
            "with {flag:?}: {ring}"
        );
    }
    for library in libraries.iter().filter(|_| each) {
        write_project(&project, &[library], &patches, "")?;
        cargo(&project, "check --no-default-features")?;
        cargo(&project, "check")?;
    }
    println!(
        "{} crates are packaged, and build with default features off and on",
        libraries.len()
    );
    Ok(())
}

fn name(package: &Value) -> &str {
    package["name"].as_str().unwrap_or_default()
}

/// Its own default features are those of its dependencies.
fn write_project(project: &Path, libraries: &[&Value], patches: &str, program: &str) -> Result<()> {
    let (mut dependencies, mut defaults) = (String::new(), Vec::new());
    for library in libraries {
        let name = name(library);
        dependencies += &format!("{name} = {{ version = '*', default-features = false }}\n");
        defaults.extend(
            library["features"]
                .get("default")
                .map(|_| format!("{name}/default")),
        );
    }
    let manifest = format!(
        "[package]\nname = 'project'\nedition = '2024'\n[features]\ndefault = {defaults:?}\n\
         [dependencies]\n{dependencies}[patch.crates-io]\n{patches}[profile.dev]\ndebug = false\n"
    );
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
