//! The per-key `XLIO_*` environment variables.

use std::collections::BTreeMap;
use std::ffi::OsString;

use config::Value;

use crate::error::{nearest, quoted};
use crate::layer::Layer;
use crate::value::Shape;
use crate::{Error, Key, Settings, inline};

pub(crate) const CONFIG_FILE: &str = "XLIO_CONFIG_FILE";

/// Variables that choose sources instead of setting a key.
const SOURCES: [&str; 3] = [CONFIG_FILE, inline::VARIABLE, "XLIO_USE_NEW_CONFIG"];

/// Second names of variables.
const ALIASES: [(&str, &str); 1] = [("XLIO_ENABLE_RELAXED_ORDERING", "XLIO_RELAXED_ORDERING")];

/// Upstream's variables that have no key, and why they change nothing here.
pub(crate) const KEYLESS: [(&str, &str); 2] = [
    (
        "XLIO_ENVOY_WORKERS_NUM",
        "the kernel accepts connections, so workers need no steering",
    ),
    (
        "XLIO_LOG_CB_FUNC_PTR",
        "the log goes to standard error or monitor.log.file_path",
    ),
];

/// The `XLIO_*` part of an environment.
pub(crate) type Environment = BTreeMap<String, OsString>;

pub(crate) fn parse(
    keys: &[Key],
    environment: &Environment,
    warnings: &mut Vec<String>,
) -> Result<Layer, Error> {
    let mut layer = Layer::default();
    let defaults = Settings::default();
    for (name, value) in environment
        .iter()
        .filter(|(name, _)| !SOURCES.contains(&name.as_str()))
    {
        let first = ALIASES
            .iter()
            .find(|(alias, _)| alias == name)
            .map_or(&**name, |(_, first)| first);
        // A script may well set both, to suit either library.
        if first != name
            && environment
                .get(first)
                .is_some_and(|value| !value.is_empty())
        {
            continue;
        }
        let Some(key) = keys.iter().find(|key| key.variable() == Some(first)) else {
            warnings.push(unknown(keys, name));
            continue;
        };
        let value = value.to_string_lossy();
        let word = value.trim();
        let legacy = key
            .spec
            .legacy_words
            .iter()
            .find(|(old, _)| old.eq_ignore_ascii_case(word));
        let text = match (legacy, key.value(&defaults).shape(key.spec)) {
            (Some(&(_, meaning)), _) => meaning,
            (_, Shape::Text | Shape::Interfaces | Shape::Cpus) => &value,
            // `XLIO_MTU= program` is how a shell user unsets a variable for one command.
            _ if word.is_empty() => continue,
            (_, Shape::Boolean) if word.parse::<i64>().is_ok_and(|number| number != 0) => "true",
            _ => word,
        };
        let error = match layer.insert(key, Value::new(Some(name), text)) {
            Err(error) if !key.spec.is_own => error,
            result => {
                result?;
                continue;
            }
        };
        // Upstream never stops for a variable, so people's scripts have values that are out of range.
        match key.value(&defaults).shape(key.spec).nearest(text, key.spec) {
            Some(number) => {
                layer.insert(key, Value::new(Some(name), number.to_string()))?;
                warnings.push(format!("{error}; {number} is used"));
            }
            None => warnings.push(format!("{error}; it is ignored")),
        }
    }
    Ok(layer)
}

/// Only a warning, because scripts and other tools also use the prefix.
fn unknown(keys: &[Key], name: &str) -> String {
    if let Some((_, reason)) = KEYLESS.iter().find(|(keyless, _)| *keyless == name) {
        return format!("{name} is accepted, no effect: {reason}");
    }
    let nearest = nearest(name, keys.iter().filter_map(Key::variable).chain(SOURCES));
    format!(
        "unknown variable {} is ignored; the nearest is {nearest}",
        quoted(name)
    )
}
