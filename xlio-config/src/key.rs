//! What is known about each key apart from its value.

use crate::Settings;
use crate::value::Setting;

/// A struct of settings, addressed by dotted path.
pub(crate) trait Section {
    fn describe(prefix: &str, keys: &mut Vec<Key>);
    fn get(&self, path: &str) -> Option<&dyn Setting>;
    fn get_mut(&mut self, path: &str) -> Option<&mut dyn Setting>;
}

/// The constant part of a key's declaration.
#[derive(Debug)]
pub(crate) struct Spec {
    /// Empty when the key has no variable.
    pub variable: &'static str,
    /// Words that mean something else in the variable than in a file.
    pub legacy_words: &'static [(&'static str, &'static str)],
    pub min: i64,
    pub max: i64,
    pub power_of_two: bool,
    /// Upstream's default where ours differs.
    #[cfg_attr(not(feature = "schema"), expect(dead_code))]
    pub upstream: Option<&'static str>,
    pub no_effect: Option<&'static str>,
    /// Upstream has no such variable, so no existing script relies on a wrong value being tolerated.
    pub is_own: bool,
}

/// Starts the declaration of a key that `variable` also sets.
pub(crate) const fn var(variable: &'static str) -> Spec {
    Spec {
        variable,
        legacy_words: &[],
        min: i64::MIN,
        max: i64::MAX,
        power_of_two: false,
        upstream: None,
        no_effect: None,
        is_own: false,
    }
}

impl Spec {
    pub const fn own(self) -> Self {
        Self {
            is_own: true,
            ..self
        }
    }

    pub const fn min(self, min: i64) -> Self {
        Self { min, ..self }
    }

    pub const fn range(self, min: i64, max: i64) -> Self {
        Self { min, max, ..self }
    }

    pub const fn power_of_two(self) -> Self {
        Self {
            power_of_two: true,
            ..self
        }
    }

    pub const fn legacy(self, legacy_words: &'static [(&'static str, &'static str)]) -> Self {
        Self {
            legacy_words,
            ..self
        }
    }

    pub const fn upstream(self, default: &'static str) -> Self {
        Self {
            upstream: Some(default),
            ..self
        }
    }

    pub const fn no_effect(self, reason: &'static str) -> Self {
        Self {
            no_effect: Some(reason),
            ..self
        }
    }
}

/// The description of one setting.
#[derive(Clone, Debug)]
pub struct Key {
    name: String,
    description: &'static str,
    pub(crate) spec: &'static Spec,
}

impl Key {
    pub(crate) fn new(name: String, description: &'static str, spec: &'static Spec) -> Self {
        Self {
            name,
            description,
            spec,
        }
    }

    /// The dotted path, such as `network.protocols.tcp.wmem`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the key means.
    pub fn description(&self) -> &str {
        self.description.trim()
    }

    /// The environment variable that sets this key alone.
    pub fn variable(&self) -> Option<&str> {
        Some(self.spec.variable).filter(|variable| !variable.is_empty())
    }

    /// Why the key is accepted but changes nothing, or `None` when it takes effect.
    pub fn no_effect(&self) -> Option<&str> {
        self.spec.no_effect
    }

    pub(crate) fn value<'a>(&self, settings: &'a Settings) -> &'a dyn Setting {
        settings
            .get(&self.name)
            .expect("keys and fields come from one declaration")
    }

    pub(crate) fn value_mut<'a>(&self, settings: &'a mut Settings) -> &'a mut dyn Setting {
        settings
            .get_mut(&self.name)
            .expect("keys and fields come from one declaration")
    }
}

/// Every key, in the order of the reference.
pub fn keys() -> Vec<Key> {
    let mut keys = Vec::with_capacity(160);
    Settings::describe("", &mut keys);
    keys
}
