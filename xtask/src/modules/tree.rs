//! A crate's modules, and the items of the crate that each one names.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Item, UseTree};

/// The parts of a path such as `crate::policy::Judge`.
type Segments = Vec<String>;

/// Bounds the search through glob imports that lead back to each other.
pub const MAX_REEXPORTS: usize = 8;

/// The modules by their path from the crate's root.
#[derive(Default)]
pub struct Tree(BTreeMap<Segments, Module>);

#[derive(Default)]
struct Module {
    file: String,
    defines: BTreeSet<String>,
    /// What `use` brings into scope, by its name there. Globs are named `*`.
    uses: Vec<(String, Segments)>,
    /// Paths from `crate` or `super` in the other items.
    mentions: Vec<Segments>,
    items: Vec<Item>,
}

/// A path in the module `from` that leads to the module `to`.
pub struct Import {
    pub from: Segments,
    pub to: Segments,
    pub text: String,
}

impl Tree {
    pub fn read(root: &Path) -> Result<Self> {
        let mut tree = Self::default();
        tree.add(&[], root, &root.with_file_name(""), parse(root)?)?;
        Ok(tree)
    }

    pub fn imports(&self) -> impl Iterator<Item = Import> {
        self.0.iter().flat_map(move |(from, module)| {
            let uses = module.uses.iter().map(|(_, path)| path);
            uses.chain(&module.mentions).filter_map(move |path| {
                Some(Import {
                    from: from.clone(),
                    to: self.resolve(from, path, MAX_REEXPORTS)?,
                    text: format!("{} in {}", path.join("::"), module.file),
                })
            })
        })
    }

    /// Every module, with its items apart from tests.
    pub fn modules(&self) -> impl Iterator<Item = (&[String], &[Item])> {
        self.0
            .iter()
            .map(|(at, module)| (&at[..], &module.items[..]))
    }

    /// Adds a module and those inside it, whose files are in `directory`.
    fn add(
        &mut self,
        at: &[String],
        file: &Path,
        directory: &Path,
        items: Vec<Item>,
    ) -> Result<()> {
        let shown = file.strip_prefix(crate::root()).unwrap_or(file);
        let mut module = Module {
            file: shown.display().to_string(),
            ..Module::default()
        };
        for item in items.into_iter().filter(|item| !is_test(item)) {
            module.items.push(item.clone());
            match item {
                Item::Use(item) => flatten(&item.tree, Vec::new(), &mut module.uses),
                Item::Mod(item) => {
                    let name = item.ident.to_string();
                    let directory = directory.join(&name);
                    let at = [at, &[name]].concat();
                    if let Some((_, items)) = item.content {
                        self.add(&at, file, &directory, items)?;
                    } else {
                        let beside = Some(directory.with_extension("rs")).filter(|it| it.exists());
                        let named = item.attrs.iter().find_map(path_attribute);
                        let file = named.map(|it| file.with_file_name(it)).or(beside);
                        let file = file.unwrap_or_else(|| directory.join("mod.rs"));
                        let owns_directory = file.ends_with("mod.rs");
                        let directory = if owns_directory {
                            file.with_file_name("")
                        } else {
                            directory
                        };
                        self.add(&at, &file, &directory, parse(&file)?)?;
                    }
                }
                item => {
                    module.defines.extend(name(&item).map(ToString::to_string));
                    find_paths(item.into_token_stream(), &mut module.mentions);
                }
            }
        }
        self.0.insert(at.to_vec(), module);
        Ok(())
    }

    /// The module that defines what `path` means in the module `at`, if it is of this crate.
    pub fn resolve(&self, at: &[String], path: &[String], budget: usize) -> Option<Segments> {
        let Some((first, rest)) = path.split_first() else {
            return Some(at.to_vec());
        };
        let (module, child) = (self.0.get(at)?, [at, &path[..1]].concat());
        match first.as_str() {
            "crate" => self.resolve(&[], rest, budget),
            "super" => self.resolve(at.split_last()?.1, rest, budget),
            "self" => self.resolve(at, rest, budget),
            _ if self.0.contains_key(&child) => {
                // A macro may define items that are not seen here.
                self.resolve(&child, rest, budget).or(Some(child))
            }
            _ if module.defines.contains(first) => Some(at.to_vec()),
            _ => module.uses.iter().find_map(|(name, source)| {
                let budget = budget.checked_sub(1)?;
                if name == "*" {
                    self.resolve(&self.resolve(at, source, budget / 2)?, path, budget)
                } else if name == first {
                    self.resolve(at, &[source, rest].concat(), budget)
                } else {
                    None
                }
            }),
        }
    }
}

fn parse(file: &Path) -> Result<Vec<Item>> {
    let read = || anyhow::Ok(syn::parse_file(&fs::read_to_string(file)?)?.items);
    read().with_context(|| format!("cannot read {}", file.display()))
}

fn path_attribute(attribute: &syn::Attribute) -> Option<String> {
    let pair = attribute.meta.require_name_value().ok()?;
    let text = pair.value.to_token_stream().to_string();
    (pair.path.is_ident("path")).then(|| text.trim_matches('"').to_owned())
}

fn is_test(item: &Item) -> bool {
    let tokens = item.to_token_stream().into_iter();
    let mut attributes = tokens.take_while(|token| !matches!(token, TokenTree::Ident(_)));
    attributes.any(|token| {
        let text = token.to_string().replace(' ', "");
        ["[test]", "[cfg(test)]", "[cfg(all(test,"]
            .iter()
            .any(|start| text.starts_with(start))
    })
}

pub fn name(item: &Item) -> Option<&syn::Ident> {
    Some(match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    })
}

pub fn flatten(tree: &UseTree, mut path: Segments, uses: &mut Vec<(String, Segments)>) {
    let (last, name) = match tree {
        UseTree::Path(step) => {
            path.push(step.ident.to_string());
            return flatten(&step.tree, path, uses);
        }
        UseTree::Group(group) => {
            return (group.items.iter()).for_each(|tree| flatten(tree, path.clone(), uses));
        }
        UseTree::Glob(_) => return uses.push(("*".into(), path)),
        UseTree::Name(leaf) => (&leaf.ident, None),
        UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
    };
    path.extend((last != "self").then(|| last.to_string()));
    uses.extend(name.or(path.last().cloned()).map(|name| (name, path)));
}

/// Reads tokens and not syntax, so that the arguments and bodies of macros count too.
fn find_paths(tokens: TokenStream, paths: &mut Vec<Segments>) {
    let tokens: Vec<_> = tokens.into_iter().collect();
    let is_colon = |token: &TokenTree| matches!(token, TokenTree::Punct(it) if it.as_char() == ':');
    for (index, token) in tokens.iter().enumerate() {
        let is_inside_path = index >= 2 && tokens[index - 2..index].iter().all(is_colon);
        match token {
            TokenTree::Group(group) => find_paths(group.stream(), paths),
            TokenTree::Ident(first)
                if (first == "crate" || first == "super") && !is_inside_path =>
            {
                let rest = tokens[index + 1..].chunks(3).map_while(|step| match step {
                    [a, b, TokenTree::Ident(next)] if is_colon(a) && is_colon(b) => Some(next),
                    _ => None,
                });
                let segments = [first].into_iter().chain(rest);
                paths.push(segments.map(ToString::to_string).collect());
            }
            _ => {}
        }
    }
}
