//! One source of settings. Each value is checked as it is added, even if a later layer hides it.

use config::{ConfigError, Map, Source, Value, ValueKind};

use crate::error::{nearest, quoted};
use crate::value::{Invalid, shown};
use crate::{Error, Key, Settings};

/// Other names that upstream has had for a key.
const RENAMED: [(&str, &str); 2] = [
    ("monitor.exit_report", "monitor.report.mode"),
    (
        "hardware_features.memory_registration.relaxed_ordering",
        "hardware_features.relaxed_ordering",
    ),
];

#[derive(Clone, Debug, Default)]
pub(crate) struct Layer {
    values: Map<String, Value>,
    /// One line for each wrong value that stops nothing.
    pub warnings: Vec<String>,
}

impl Layer {
    pub fn get(&self, key: &Key) -> Option<&Value> {
        self.values.get(key.name())
    }

    pub fn insert(&mut self, key: &Key, raw: Value) -> Result<(), Error> {
        let origin = raw.origin().unwrap_or_default();
        if matches!(&raw.kind, ValueKind::String(text) if text.contains(['\u{fffd}', '\0'])) {
            return Err(Error::new(
                origin,
                format!("{}: the value is not UTF-8 text", key.name()),
            ));
        }
        if let Some(earlier) = self.get(key).and_then(Value::origin) {
            return Err(Error::new(
                origin,
                format!("{} is already set by {earlier}", key.name()),
            ));
        }
        match assign(key, &raw, &mut Settings::default()) {
            Ok(()) => drop(self.values.insert(key.name().to_owned(), raw)),
            Err(error) if key.no_effect().is_some() => self
                .warnings
                .push(format!("{error}; it is ignored, and would have no effect")),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

impl Source for Layer {
    fn clone_into_box(&self) -> Box<dyn Source + Send + Sync> {
        Box::new(self.clone())
    }

    fn collect(&self) -> Result<Map<String, Value>, ConfigError> {
        Ok(self.values.clone())
    }
}

/// Parses `raw` into the key's field.
pub(crate) fn assign(key: &Key, raw: &Value, settings: &mut Settings) -> Result<(), Error> {
    let field = key.value_mut(settings);
    field.set(raw, key.spec).map_err(|invalid| {
        let (origin, message) = match invalid {
            Invalid::Part { origin, message } => (origin, message),
            Invalid::NotAllowed => {
                let allowed = field.shape(key.spec).describe(key.spec);
                (
                    None,
                    format!("{} is not valid; allowed: {allowed}", shown(raw)),
                )
            }
        };
        let origin = origin.as_deref().or(raw.origin()).unwrap_or_default();
        Error::new(origin, format!("{}: {message}", key.name()))
    })
}

/// The key with this full name.
pub(crate) fn find<'a>(keys: &'a [Key], name: &str) -> Option<&'a Key> {
    let name = RENAMED
        .iter()
        .find(|(old, _)| *old == name)
        .map_or(name, |(_, new)| new);
    keys.iter().find(|key| key.name() == name)
}

/// Whether a key's other name starts like this.
pub(crate) fn has_renamed(prefix: &str) -> bool {
    RENAMED.iter().any(|(old, _)| old.starts_with(prefix))
}

/// The error for a name that is no key. It offers the nearest key, or the nearest section.
pub(crate) fn unknown(keys: &[Key], name: &str, is_section: bool, origin: &str) -> Error {
    let names = keys.iter().map(Key::name);
    // A variable stands for its key, and a section for its switch or else its first key.
    let inside = |key: &&Key| format!(".{}", key.name()).contains(&format!(".{name}."));
    let meant = (keys.iter().find(|key| key.variable() == Some(name))).or_else(|| {
        keys.iter()
            .filter(inside)
            .min_by_key(|key| !key.name().ends_with(&format!("{name}.enable")))
    });
    let nearest = if let (Some(key), false) = (meant, is_section) {
        key.name()
    } else if is_section {
        nearest(
            name,
            names.flat_map(|key| key.match_indices('.').map(|(dot, _)| &key[..dot])),
        )
    } else {
        nearest(name, names)
    };
    Error::new(
        origin,
        format!("unknown key {}; the nearest is {nearest}", quoted(name)),
    )
}
