//! `XLIO_INLINE_CONFIG`: `key=value` pairs, separated by `,` or `;`.

use config::Value;

use crate::error::quoted;
use crate::layer::{self, Layer};
use crate::{Error, Key};

pub(crate) const VARIABLE: &str = "XLIO_INLINE_CONFIG";

pub(crate) fn parse(keys: &[Key], text: &str, origin: &str) -> Result<Layer, Error> {
    let mut layer = Layer::default();
    for clause in text.split([';', '\n']) {
        let mut pairs: Vec<(&str, String)> = Vec::new();
        for piece in clause
            .split(',')
            .map(str::trim)
            .filter(|piece| !piece.is_empty())
        {
            match (piece.split_once('='), pairs.last_mut()) {
                (Some((name, value)), _) => pairs.push((name.trim(), value.trim().to_owned())),
                // The comma was inside a list, as in `cpu_affinity=0,2`.
                (None, Some((_, value))) => value.extend([",", piece]),
                (None, None) => {
                    return Err(Error::new(
                        origin,
                        format!("{} is not KEY=VALUE", quoted(piece)),
                    ));
                }
            }
        }
        for (name, value) in pairs {
            let raw = Value::new(Some(&origin.to_owned()), unquoted(&value));
            layer.insert(resolve(keys, name, origin)?, raw)?;
        }
    }
    Ok(layer)
}

/// One value for `XLIO_INLINE_CONFIG` from several, of which later ones win.
///
/// Each comes with the origin that an error in it is to name.
pub fn merge_inline<'a>(
    parts: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> Result<String, Error> {
    let (keys, mut pairs) = (crate::keys(), std::collections::BTreeMap::new());
    for (text, origin) in parts {
        let layer = parse(&keys, text, origin)?;
        pairs.extend(
            keys.iter()
                .filter_map(|key| Some((key.name(), layer.get(key)?.to_string()))),
        );
    }
    let pairs: Vec<_> = pairs
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
        .collect();
    Ok(pairs.join(";"))
}

fn unquoted(value: &str) -> &str {
    let inside = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or_else(|| inside('\'')).unwrap_or(value)
}

/// The key with this name, or the only one that ends in these whole segments.
fn resolve<'a>(keys: &'a [Key], name: &str, origin: &str) -> Result<&'a Key, Error> {
    if let Some(key) = layer::find(keys, name) {
        return Ok(key);
    }
    let tail = format!(".{name}");
    match keys
        .iter()
        .filter(|key| key.name().ends_with(&tail))
        .collect::<Vec<_>>()[..]
    {
        [] => Err(layer::unknown(keys, name, false, origin)),
        [key] => Ok(key),
        ref several => {
            let names = several
                .iter()
                .map(|key| key.name())
                .collect::<Vec<_>>()
                .join(", ");
            Err(Error::new(
                origin,
                format!("{} is ambiguous; it could be {names}", quoted(name)),
            ))
        }
    }
}
