//! Configuration files: JSON as people save it, or a rule file.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use config::{Map, Value, ValueKind};
use jsonc_parser::ast::{self, Object};
use jsonc_parser::common::Ranged;
use jsonc_parser::errors::ParseError;
use jsonc_parser::tokens::Token;
use jsonc_parser::{CollectOptions, ParseOptions, Scanner, ScannerOptions, parse_to_ast};

use crate::error::quoted;
use crate::layer::{self, Layer};
use crate::{Error, Key, rules};

const MAX_BYTES: u64 = 1 << 20;
const MAX_DEPTH: usize = 32;

/// Reads at most one byte more than the limit, so that a device or a huge file is refused at once.
pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_BYTES + 1)
        .read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A path as messages show it.
pub(crate) fn name(path: &Path) -> String {
    path.to_string_lossy().replace(char::is_control, "\u{fffd}")
}

pub(crate) fn parse(keys: &[Key], path: &Path, bytes: &[u8]) -> Result<Layer, Error> {
    let path = name(path);
    if bytes.len() as u64 > MAX_BYTES {
        return Err(Error::new(path, "the file is over the limit of 1 MiB"));
    }
    // Undecodable bytes become U+FFFD, which is harmless in a comment and refused in a value.
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // `echo >>` leaves half a character at the end of a UTF-16 file.
    let text = text
        .trim_end_matches('\u{fffd}')
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    if text.contains('\0') {
        return Err(Error::new(
            path,
            "not text; save it as UTF-8, or as UTF-16 with a byte-order mark",
        ));
    }
    let mut layer = Layer::default();
    let is_comment = |line: &&str| line.is_empty() || line.starts_with('#');
    let first = text.lines().map(str::trim).find(|line| !is_comment(line));
    if first.is_some_and(|line| line.starts_with(['{', '[', '/', '"'])) {
        // The JSON parser knows `//` and `/* */`, but not a rule file's comments.
        let lines = text
            .lines()
            .map(|line| if is_comment(&line.trim()) { "" } else { line });
        let text = lines.collect::<Vec<_>>().join("\n");
        let newlines = text.match_indices('\n').map(|(offset, _)| offset).collect();
        JsonFile {
            keys,
            path,
            newlines,
        }
        .read(&text, &mut layer)?;
    } else if let (Some(_), Some(key)) = (first, layer::find(keys, "acceleration_control.rules")) {
        layer.insert(key, rules::rule_file(&path, &text)?)?;
    }
    Ok(layer)
}

struct JsonFile<'a> {
    keys: &'a [Key],
    path: String,
    newlines: Vec<usize>,
}

impl JsonFile<'_> {
    fn origin(&self, offset: usize) -> String {
        format!(
            "{}:{}",
            self.path,
            self.newlines.partition_point(|&newline| newline < offset) + 1
        )
    }

    fn syntax(&self, error: ParseError) -> Error {
        Error::new(
            self.origin(error.range().start),
            format!("invalid JSON: {}", error.kind()),
        )
    }

    fn read(&self, text: &str, layer: &mut Layer) -> Result<(), Error> {
        self.check_depth(text)?;
        let parsed = parse_to_ast(text, &CollectOptions::default(), &ParseOptions::default());
        match parsed.map_err(|error| self.syntax(error))?.value {
            None => Ok(()),
            Some(ast::Value::Object(object)) => self.section("", &object, layer),
            Some(other) => Err(Error::new(
                self.origin(other.start()),
                "the top level must be an object",
            )),
        }
    }

    /// The parser recurses, so depth is checked on the flat token stream first.
    fn check_depth(&self, text: &str) -> Result<(), Error> {
        let mut scanner = Scanner::new(text, &ScannerOptions::default());
        let mut depth = 0_usize;
        while let Some(token) = scanner.scan().map_err(|error| self.syntax(error))? {
            match token {
                Token::OpenBrace | Token::OpenBracket => depth += 1,
                Token::CloseBrace | Token::CloseBracket => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth > MAX_DEPTH {
                let message = format!("nested over the limit of {MAX_DEPTH} levels");
                return Err(Error::new(self.origin(scanner.token_start()), message));
            }
        }
        Ok(())
    }

    fn section(&self, prefix: &str, object: &Object<'_>, layer: &mut Layer) -> Result<(), Error> {
        for member in &object.properties {
            let name = [prefix, member.name.as_str()].concat();
            if name == "$schema" {
                continue;
            }
            if let Some(key) = layer::find(self.keys, &name) {
                layer.insert(key, self.value(&member.value)?)?;
                continue;
            }
            let origin = self.origin(member.start());
            let prefix = format!("{name}.");
            match (
                self.keys.iter().find(|key| key.name().starts_with(&prefix)),
                &member.value,
            ) {
                (key, ast::Value::Object(object))
                    if key.is_some() || layer::has_renamed(&prefix) =>
                {
                    self.section(&prefix, object, layer)?
                }
                (Some(key), _) => {
                    let message = format!(
                        "{name} is a section; set a key in it, such as {}",
                        key.name()
                    );
                    return Err(Error::new(origin, message));
                }
                (None, value) => {
                    return Err(layer::unknown(
                        self.keys,
                        &name,
                        value.as_object().is_some(),
                        &origin,
                    ));
                }
            }
        }
        Ok(())
    }

    fn value(&self, value: &ast::Value<'_>) -> Result<Value, Error> {
        let kind = match value {
            ast::Value::StringLit(string) => string.value.as_ref().into(),
            ast::Value::NumberLit(number) => number.value.into(),
            ast::Value::BooleanLit(boolean) => boolean.value.to_string().into(),
            ast::Value::NullKeyword(_) => ValueKind::Nil,
            ast::Value::Array(array) => {
                let items = array.elements.iter().map(|item| self.value(item));
                ValueKind::Array(items.collect::<Result<_, _>>()?)
            }
            ast::Value::Object(object) => {
                let mut members = Map::new();
                for member in &object.properties {
                    let name = member.name.as_str();
                    if members
                        .insert(name.to_owned(), self.value(&member.value)?)
                        .is_some()
                    {
                        let message = format!("{} is given twice", quoted(name));
                        return Err(Error::new(self.origin(member.start()), message));
                    }
                }
                ValueKind::Table(members)
            }
        };
        Ok(Value::new(Some(&self.origin(value.start())), kind))
    }
}
