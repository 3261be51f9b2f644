//! Text as people save and paste it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::de::DeserializeOwned;

use crate::error::{Doing, Result, invalid, require};

const MAX_TEXT: usize = 1 << 20;

/// Reads UTF-8, or UTF-16 with a byte-order mark, and passes it to `parse`.
pub fn load<T>(path: &Path, parse: impl FnOnce(&str) -> Result<T>) -> Result<T> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_TEXT as u64 + 1).read_to_end(&mut bytes))
        .doing("read", path)?;
    require!(
        bytes.len() <= MAX_TEXT,
        "{} is larger than 1 MiB",
        path.display()
    );
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let parsed = match is_malformed {
        true => Err(invalid("it is not UTF-8 text")),
        false => parse(&text),
    };
    parsed.map_err(|error| invalid(format!("{}: {error}", path.display())))
}

pub fn without_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

pub fn json<T: DeserializeOwned>(what: &str, text: &str) -> Result<T> {
    require!(text.len() <= MAX_TEXT, "the {what} is larger than 1 MiB");
    serde_json::from_str(without_mark(text))
        .map_err(|error| invalid(format!("not a valid {what}: {error}")))
}

/// A whole number, which JSON may also spell `48000.0`.
#[derive(Clone, Copy, serde::Serialize, serde::Deserialize)]
#[serde(try_from = "f64")]
pub struct Whole(pub u32);

impl TryFrom<f64> for Whole {
    type Error = String;

    fn try_from(number: f64) -> std::result::Result<Self, String> {
        match number as u32 {
            whole if f64::from(whole) == number => Ok(Self(whole)),
            _ => Err(format!(
                "{number} is not a whole number from 0 to {}",
                u32::MAX
            )),
        }
    }
}

/// Reads a [`Whole`] that may be absent.
pub fn whole<'de, D: serde::Deserializer<'de>>(
    input: D,
) -> std::result::Result<Option<u32>, D::Error> {
    <Option<Whole> as serde::Deserialize>::deserialize(input)
        .map(|whole| whole.map(|whole| whole.0))
}
