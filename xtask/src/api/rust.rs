//! The public items of the published libraries. Items that a macro defines are not seen.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use proc_macro2::{TokenStream, TokenTree};
use quote::{ToTokens, quote};
use serde_json::Value;
use syn::{Attribute, Fields, FnArg, ImplItem, Item, Signature, TraitItem, Type, Visibility};

use crate::modules::tree::{self, MAX_REEXPORTS, Tree};

pub fn list(root: &Path) -> Result<Vec<String>> {
    let mut cargo = xlio_tests::cargo();
    cargo.args(["metadata", "--no-deps", "--format-version=1"]);
    let metadata: Value = serde_json::from_slice(&cargo.current_dir(root).output()?.stdout)
        .context("cargo metadata")?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let targets = (packages.filter(|it| it["publish"].is_null()))
        .flat_map(|it| it["targets"].as_array().into_iter().flatten());
    let mut crates = BTreeMap::new();
    for target in targets.filter(|it| it["kind"][0] == "lib") {
        let [name, source] =
            ["name", "src_path"].map(|key| target[key].as_str().unwrap_or_default());
        crates.insert(name.to_owned(), Tree::read(Path::new(source))?);
    }
    let mut lister = Lister {
        crates: &crates,
        lines: Vec::new(),
    };
    for (name, tree) in &crates {
        lister.module(tree, &[], None, name);
    }
    Ok(lister.lines)
}

struct Lister<'a> {
    crates: &'a BTreeMap<String, Tree>,
    lines: Vec<String>,
}

impl Lister<'_> {
    fn add(&mut self, path: &str, member: Option<&dyn ToString>, what: TokenStream) {
        let member = member.map_or(String::new(), |it| format!("::{}", it.to_string()));
        self.lines.push(format!("{path}{member}\t{}", text(what)));
    }

    /// Lists what a module exports under `path`. With `only`, `path` is that one name's.
    fn module(&mut self, tree: &Tree, at: &[String], only: Option<&str>, path: &str) {
        let path_of = |name: &str| match only {
            None => Some(format!("{path}::{name}")),
            Some(only) => (only == name).then(|| path.to_owned()),
        };
        let items = tree
            .modules()
            .filter(|(other, _)| *other == at)
            .flat_map(|(_, items)| items);
        for item in items.filter(|item| is_public(item)) {
            if let Item::Use(item) = item {
                let mut uses = Vec::new();
                tree::flatten(&item.tree, Vec::new(), &mut uses);
                for (name, source) in uses {
                    match (name == "*", path_of(&name)) {
                        (true, _) => self.follow(tree, at, &source, only, path),
                        (false, Some(path)) => match source.split_last() {
                            Some((last, parent @ [_, ..])) => {
                                self.follow(tree, at, parent, Some(last), &path)
                            }
                            _ => self.follow(tree, at, &source, None, &path),
                        },
                        (false, None) => {}
                    }
                }
            } else if let Item::Mod(item) = item {
                let name = item.ident.to_string();
                if let Some(path) = path_of(&name) {
                    self.module(tree, &[at, &[name]].concat(), None, &path);
                }
            } else if let Some(name) = tree::name(item).map(ToString::to_string)
                && let Some(path) = path_of(&name)
            {
                self.item(item, &path);
                self.implementations(tree, at, &name, &path);
            }
        }
    }

    /// The same for the module that `source` means in `at`, which may be in another crate.
    fn follow(
        &mut self,
        tree: &Tree,
        at: &[String],
        source: &[String],
        only: Option<&str>,
        path: &str,
    ) {
        let (tree, at, source) = match self.crates.get(&source[0]) {
            Some(other) => (other, &[][..], &source[1..]),
            None => (tree, at, source),
        };
        match tree.resolve(at, source, MAX_REEXPORTS) {
            Some(module) => self.module(tree, &module, only, path),
            None => self.add(path, None, quote!(foreign)),
        }
    }

    fn item(&mut self, item: &Item, path: &str) {
        match item {
            Item::Fn(item) => self.add(path, None, signature(&item.sig)),
            Item::Const(item) => self.add(path, None, item.ty.to_token_stream()),
            Item::Static(item) => self.add(path, None, item.ty.to_token_stream()),
            Item::Type(item) => self.add(path, None, item.ty.to_token_stream()),
            Item::Struct(item) => {
                let is_open =
                    is_non_exhaustive(&item.attrs) || !item.fields.iter().all(|it| is_pub(&it.vis));
                let (generics, fields) = (&item.generics, (!is_open).then(|| fields(&item.fields)));
                self.add(path, None, quote!(struct #generics));
                if let Some(all) = fields {
                    self.add(path, None, quote!(exactly #all));
                }
                for (field, member) in item
                    .fields
                    .iter()
                    .zip(item.fields.members())
                    .filter(|(it, _)| is_pub(&it.vis))
                {
                    self.add(
                        path,
                        Some(&member.to_token_stream()),
                        field.ty.to_token_stream(),
                    );
                }
                self.derives(&item.attrs, path);
            }
            Item::Enum(item) => {
                let (generics, names) = (&item.generics, item.variants.iter().map(|it| &it.ident));
                self.add(path, None, quote!(enum #generics));
                if !is_non_exhaustive(&item.attrs) {
                    self.add(path, None, quote!(exactly #(#names),*));
                }
                for variant in &item.variants {
                    let fields = fields(&variant.fields);
                    self.add(path, Some(&variant.ident), quote!(variant #fields));
                }
                self.derives(&item.attrs, path);
            }
            Item::Trait(item) => {
                let methods = item.items.iter().filter_map(|item| match item {
                    TraitItem::Fn(method) => Some(method),
                    _ => None,
                });
                let required = methods
                    .clone()
                    .filter(|it| it.default.is_none())
                    .map(|it| &it.sig.ident);
                let (unsafety, parents) = (&item.unsafety, &item.supertraits);
                self.add(
                    path,
                    None,
                    quote!(#unsafety trait: #parents requires #(#required),*),
                );
                methods.for_each(|it| self.add(path, Some(&it.sig.ident), signature(&it.sig)));
            }
            _ => self.add(path, None, quote!(item)),
        }
    }

    fn derives(&mut self, attributes: &[Attribute], path: &str) {
        for derive in attributes.iter().filter(|it| it.path().is_ident("derive")) {
            let _ =
                derive.parse_nested_meta(|syn::meta::ParseNestedMeta { path: name, .. }| {
                    self.add(path, None, quote!(impl #name));
                    Ok(())
                });
        }
    }

    /// The methods and traits of the type `name`, which the module `home` defines.
    fn implementations(&mut self, tree: &Tree, home: &[String], name: &str, path: &str) {
        let all = tree
            .modules()
            .flat_map(|(at, items)| items.iter().map(move |item| (at, item)));
        for (at, item) in all {
            let Item::Impl(block) = item else { continue };
            let Type::Path(of) = &*block.self_ty else {
                continue;
            };
            let of = Vec::from_iter(of.path.segments.iter().map(|it| it.ident.to_string()));
            if of.last().is_none_or(|it| it != name)
                || tree.resolve(at, &of, MAX_REEXPORTS).as_deref() != Some(home)
            {
                continue;
            }
            if let Some((_, name, _)) = block.trait_.as_ref().filter(|it| !it.1.is_ident("Drop")) {
                self.add(path, None, quote!(impl #name));
            }
            for item in &block.items {
                match item {
                    ImplItem::Fn(it) if is_pub(&it.vis) => {
                        self.add(path, Some(&it.sig.ident), signature(&it.sig))
                    }
                    ImplItem::Const(it) if is_pub(&it.vis) => {
                        self.add(path, Some(&it.ident), it.ty.to_token_stream())
                    }
                    _ => {}
                }
            }
        }
    }
}

fn is_pub(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

fn is_public(item: &Item) -> bool {
    let mut tokens = item
        .to_token_stream()
        .into_iter()
        .skip_while(|it| !matches!(it, TokenTree::Ident(_)));
    tokens.next().is_some_and(|it| it.to_string() == "pub")
        && matches!(tokens.next(), Some(TokenTree::Ident(_)))
}

fn is_non_exhaustive(attributes: &[Attribute]) -> bool {
    attributes
        .iter()
        .any(|it| it.path().is_ident("non_exhaustive"))
}

fn fields(fields: &Fields) -> TokenStream {
    let (names, types) = (fields.members(), fields.iter().map(|it| &it.ty));
    quote!(#(#names: #types),*)
}

/// Without the names of its arguments, which callers do not see.
fn signature(signature: &Signature) -> TokenStream {
    let inputs = signature.inputs.iter().map(|input| match input {
        FnArg::Receiver(receiver) => &receiver.ty,
        FnArg::Typed(argument) => &argument.ty,
    });
    let Signature {
        unsafety,
        generics,
        output,
        ..
    } = signature;
    let bounds = &generics.where_clause;
    quote!(#unsafety fn #generics(#(#inputs),*) #output #bounds)
}

/// With each path cut down to its last name, so that a change of imports changes nothing.
fn text(tokens: TokenStream) -> String {
    let spaced = tokens.to_string().replace('(', "( ").replace('[', "[ ");
    let mut words: Vec<&str> = Vec::new();
    for word in spaced.split_whitespace() {
        match word {
            "::" => drop(words.pop()),
            _ => words.push(word),
        }
    }
    let tighten = |text: String, mark: &str| text.replace(mark, mark.trim());
    ["( ", " (", "[ ", " <", "< ", " ,", " :", "& "]
        .into_iter()
        .fold(words.join(" "), tighten)
        .replace(" >", ">")
}
