//! The library crates, each for use alone.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;
use xlio_tests::cargo;

use crate::outside::{Outside, members, output, root};

#[test]
fn each_library_has_metadata_a_readme_rustdoc_and_an_example() -> Result<()> {
    let (mut checked, mut lacking) = (0, Vec::new());
    for package in members()?.iter().filter(|it| it["publish"].is_null()) {
        let targets = package["targets"].as_array().context("no targets")?;
        let target = |kind: &str| {
            let is_kind = |it: &&Value| {
                it["kind"]
                    .as_array()
                    .is_some_and(|kinds| kinds.contains(&kind.into()))
            };
            targets.iter().find(is_kind)
        };
        let Some(library) = target("lib").or(target("rlib")) else {
            continue;
        };
        let path = |value: &Value| Path::new(value.as_str().unwrap_or_default()).to_owned();
        let readme = path(&package["manifest_path"]).with_file_name(path(&package["readme"]));
        let dependencies = package["dependencies"]
            .as_array()
            .context("no dependencies")?;
        let source = fs::read_to_string(path(&library["src_path"]))?;
        let is_unversioned = |it: &Value| it["kind"] != "dev" && it["req"] == "*";
        for (what, present) in [
            ("a description", package["description"].is_string()),
            ("a license", package["license"].is_string()),
            ("a rust-version", package["rust_version"].is_string()),
            (
                "a version for each dependency",
                !dependencies.iter().any(is_unversioned),
            ),
            ("a README", readme.is_file()),
            (
                "crate documentation",
                source.starts_with("//!") || source.contains("#![doc"),
            ),
            ("an example", target("example").is_some()),
            (
                "a doc test",
                library["doctest"] == false
                    || source.contains("//! ```")
                    || source.contains("include_str!(\"../README.md\")"),
            ),
        ] {
            lacking.extend((!present).then(|| format!("{} lacks {what}", package["name"])));
        }
        checked += 1;
    }
    assert!(checked >= 7 && lacking.is_empty(), "{lacking:#?}");
    Ok(())
}

#[test]
fn a_project_uses_the_stack_and_the_ring_alone() -> Result<()> {
    let outside = Outside::new("project")?;
    let (project, url) = (outside.dir.join("project"), outside.url());
    fs::create_dir_all(project.join("src"))?;
    fs::write(
        project.join("Cargo.toml"),
        format!(
            "[package]\nname = 'project'\nedition = '2024'\n\
             [dependencies]\nxlio-netstack.git = '{url}'\nxlio-ring = {{ git = '{url}', default-features = false }}\n\
             [profile.dev]\ndebug = false\n"
        ),
    )?;
    fs::copy(
        root().join("xlio-netstack/examples/echo.rs"),
        project.join("src/main.rs"),
    )?;
    fs::copy(root().join("Cargo.lock"), project.join("Cargo.lock"))?;
    let mut run = cargo();
    run.current_dir(&project)
        .env("CARGO_TARGET_DIR", outside.target("project")?);
    let printed = output(run.arg("run"))?;
    assert!(printed.contains("hello"), "{printed}");
    let lock = fs::read_to_string(project.join("Cargo.lock"))?;
    let ours: Vec<_> = lock
        .lines()
        .filter(|it| it.starts_with("name = \"xlio"))
        .collect();
    assert_eq!(ours, ["name = \"xlio-netstack\"", "name = \"xlio-ring\""]);
    Ok(())
}
