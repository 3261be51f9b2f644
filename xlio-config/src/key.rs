//! What is known about each key apart from its value.

use crate::spec::Spec;
use crate::value::Setting;

/// A struct of settings, addressed by dotted path.
pub(crate) trait Section {
    fn describe(prefix: &str, keys: &mut Vec<Key>);
    fn get(&self, path: &str) -> Option<&dyn Setting>;
    fn get_mut(&mut self, path: &str) -> Option<&mut dyn Setting>;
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

    pub(crate) fn value<'a>(&self, settings: &'a impl Section) -> &'a dyn Setting {
        settings
            .get(&self.name)
            .expect("keys and fields come from one declaration")
    }

    pub(crate) fn value_mut<'a>(&self, settings: &'a mut impl Section) -> &'a mut dyn Setting {
        settings
            .get_mut(&self.name)
            .expect("keys and fields come from one declaration")
    }
}
