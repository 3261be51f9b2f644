//! `cargo xtask modules`: no two modules with the same parent may depend on each other, directly
//! or through their siblings.
//!
//! A module depends on a sibling if it, or a module inside it, names an item that is defined in
//! the sibling or inside it. Re-exports are followed to the definition. Tests do not count.

pub mod tree;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use tree::Tree;

/// For each module, the siblings that it depends on, with the imports that make it so.
type Graph = BTreeMap<String, BTreeMap<String, BTreeSet<String>>>;

pub fn run(only: Option<&str>) -> Result<()> {
    let output = xlio_tests::cargo()
        .args(["metadata", "--no-deps", "--format-version=1"])
        .output()?;
    let metadata: Value = serde_json::from_slice(&output.stdout).context("cargo metadata")?;
    let (mut checked, mut found) = (0, 0);
    for package in metadata["packages"].as_array().into_iter().flatten() {
        let name = package["name"].as_str().unwrap_or_default();
        if only.is_some_and(|only| only != name) {
            continue;
        }
        checked += 1;
        for target in package["targets"].as_array().into_iter().flatten() {
            let kind = target["kind"][0].as_str().unwrap_or_default();
            if ["test", "example", "bench", "custom-build"].contains(&kind) {
                continue;
            }
            let root = Path::new(target["src_path"].as_str().unwrap_or_default());
            for circle in circles(&graph(&Tree::read(root)?)) {
                println!("{name}: {circle}");
                found += 1;
            }
        }
    }
    ensure!(checked > 0, "there is no such package in the workspace");
    ensure!(found == 0, "modules import each other in {found} circles");
    Ok(())
}

fn graph(tree: &Tree) -> Graph {
    let mut graph = Graph::new();
    for import in tree.imports() {
        let pairs = import.from.iter().zip(&import.to);
        let shared = pairs.take_while(|(from, to)| from == to).count();
        // Otherwise one of the two modules contains the other.
        if let (Some(from), Some(to)) = (import.from.get(..=shared), import.to.get(..=shared)) {
            let siblings = graph.entry(from.join("::")).or_default();
            let imports = siblings.entry(to.join("::")).or_default();
            imports.insert(import.text);
        }
    }
    graph
}

/// Describes the shortest circle through each module that is in one.
fn circles(graph: &Graph) -> Vec<String> {
    let mut seen = BTreeSet::new();
    let describe = |circle: Vec<&str>| {
        let mut text = circle.join(" -> ");
        for step in circle.windows(2) {
            for import in &graph[step[0]][step[1]] {
                text += &format!("\n    {} -> {}: {import}", step[0], step[1]);
            }
        }
        text
    };
    (graph.keys())
        .filter_map(|start| shortest_circle(graph, start))
        .filter(|circle| seen.insert(BTreeSet::from_iter(circle.clone())))
        .map(describe)
        .collect()
}

fn shortest_circle<'a>(graph: &'a Graph, start: &'a str) -> Option<Vec<&'a str>> {
    let (mut paths, mut reached) = (VecDeque::from([vec![start]]), BTreeSet::new());
    while let Some(path) = paths.pop_front() {
        for next in graph
            .get(*path.last()?)
            .into_iter()
            .flat_map(|it| it.keys())
        {
            let longer = [&path[..], &[next]].concat();
            if next == start {
                return Some(longer);
            }
            if reached.insert(next) {
                paths.push_back(longer);
            }
        }
    }
    None
}

#[test]
fn circles_are_found_through_re_exports_and_at_each_level() -> Result<()> {
    let source = "
        pub use a::A as Renamed;
        pub use c::*;
        mod a { pub struct A; use crate::{b::{self, deep}}; }
        mod b { pub mod deep { fn f() { m!(crate::C); } } }
        mod c { pub struct C(super::Renamed); }
        mod outer {
            pub struct Shared;
            mod x { use super::{Shared, y::Y}; }
            mod y { pub struct Y; fn f() { crate::outer::x::g::<u8>() } }
            mod z { use super::Shared; use crate::tested; #[cfg(test)] use super::x; }
        }
        mod tested { #[cfg(test)] mod tests { use crate::outer; } }";
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, source)?;
    let circles = circles(&graph(&Tree::read(file.path())?));
    let titles: Vec<_> = circles.iter().flat_map(|it| it.lines().next()).collect();
    assert_eq!(
        titles,
        ["a -> b -> c -> a", "outer::x -> outer::y -> outer::x"]
    );
    assert!(circles[0].contains("c -> a: super::Renamed"), "{circles:?}");
    Ok(())
}
