//! `cargo xtask api`: holds the public Rust API and the C ABI against the last release's.
//!
//! Each is listed from the sources, one promise a line: a path, a tab, and what is there. The release's
//! listing is kept in the repository, since a checkout may have no history. A line of it that is gone is
//! a break, and the changelog's first section must name it in backticks.

mod c;
mod rust;

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

const RELEASED: &str = "xtask/src/api/released.tsv";

pub fn run(release: Option<&Path>) -> Result<()> {
    let root = crate::root();
    if let Some(release) = release {
        let lines = listing(release)?.into_iter().map(|line| line + "\n");
        return Ok(fs::write(root.join(RELEASED), String::from_iter(lines))?);
    }
    let released = fs::read_to_string(root.join(RELEASED))?;
    let changelog = fs::read_to_string(root.join("CHANGELOG.md"))?;
    let unreleased = changelog.split("\n## ").nth(1).unwrap_or_default();
    let breaks = unannounced(&released, &listing(root)?, unreleased);
    ensure!(
        breaks.is_empty(),
        "these released items have changed or gone. Restore each, or give an upgrade step in CHANGELOG.md \
         that names it as `Item`, `Type::member`, or with all of its siblings as `Parent::*`:\n{}",
        breaks.join("\n")
    );
    Ok(())
}

fn listing(root: &Path) -> Result<BTreeSet<String>> {
    Ok(rust::list(root)?
        .into_iter()
        .chain(c::list(root)?)
        .collect())
}

fn unannounced<'a>(released: &'a str, now: &BTreeSet<String>, changelog: &str) -> Vec<&'a str> {
    let names: Vec<_> = changelog.split('`').skip(1).step_by(2).collect();
    let path_of = |line: &'a str| line.split('\t').next().unwrap_or_default();
    let is_named = |path: &str, ending: &str| {
        let path = format!("::{path}{ending}");
        names
            .iter()
            .any(|name| *name != "*" && path.ends_with(&format!("::{name}")))
    };
    let is_gone = |path: &str| {
        let mut rests = now.iter().filter_map(|line| line.strip_prefix(path));
        !rests.any(|rest| rest.starts_with(['\t', ':']))
    };
    let is_announced = |path: &str| {
        let mut parents = path.match_indices("::").map(|(end, _)| &path[..end]);
        is_named(path, "")
            || is_named(path, "::*")
            || parents.any(|it| is_named(it, "::*") || (is_named(it, "") && is_gone(it)))
    };
    (released.lines())
        .filter(|line| !now.contains(*line) && !is_announced(path_of(line)))
        .collect()
}

#[test]
fn a_break_needs_its_own_name_in_the_changelog() {
    let released = "a::Pool\tstruct\na::Pool::new\tfn()\na::Old\tstruct\na::Old::len\tfn()";
    let now = BTreeSet::from(["a::Pool\tstruct", "a::Pool::new\tfn(u8)"].map(String::from));
    let count = |changelog| unannounced(released, &now, changelog).len();
    assert_eq!(
        count("Pool::new is not in backticks, and `Pool` is still there"),
        3
    );
    assert_eq!(count("`Pool::new`"), 2);
    assert_eq!(count("`Pool::*` and `Old`"), 0);
}
