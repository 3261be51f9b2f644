//! The C ABI, as the installed headers declare it.

use std::fs;
use std::path::Path;

use anyhow::Result;

const HEADERS: [&str; 4] = [
    "xlio-preload/include/mellanox/xlio.h",
    "xlio-preload/include/mellanox/xlio_extra.h",
    "xlio-preload/include/mellanox/xlio_types.h",
    "xlio-fabric/mxl/c/include/mxl/fabrics.h",
];

/// Each macro and each declaration. A structure is one line, so any change of its layout is a break.
pub fn list(root: &Path) -> Result<Vec<String>> {
    let mut lines = Vec::new();
    for header in HEADERS
        .map(|it| root.join(it))
        .iter()
        .filter(|it| it.exists())
    {
        let text = fs::read_to_string(header)?;
        let mut pieces = text.split("/*");
        let first = pieces.next().unwrap_or_default().to_owned();
        let code = first + &String::from_iter(pieces.filter_map(|it| Some(it.split_once("*/")?.1)));
        let mut declaration = String::new();
        for line in code
            .lines()
            .map(|it| it.split("//").next().unwrap_or_default().trim())
        {
            let is_open = |text: &str| text.matches('{').count() > text.matches('}').count();
            if let Some(definition) = line.strip_prefix("#define ") {
                lines.push(entry(definition, definition.split(' ').next()));
            } else if !(line.starts_with(['#'])
                || line.starts_with("extern \"C\"")
                || line == "}" && declaration.is_empty())
            {
                declaration = [&declaration, line].join(" ").trim().to_owned();
                if !is_open(&declaration) && declaration.ends_with([';', '}']) {
                    let is_ours = |word: &&str| word.starts_with("xlio") || word.starts_with("mxl");
                    let head = declaration.split(['(', '{']).next().unwrap_or_default();
                    let name = words(head)
                        .rfind(is_ours)
                        .or(words(&declaration).find(is_ours));
                    lines.push(entry(&declaration, name));
                    declaration.clear();
                }
            }
        }
    }
    Ok(lines)
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|it: char| !it.is_alphanumeric() && it != '_')
}

fn entry(text: &str, name: Option<&str>) -> String {
    let text = Vec::from_iter(text.split_whitespace()).join(" ");
    format!("C::{}\t{text}", name.unwrap_or("declaration"))
}
