//! The settings, as nested structs that mirror the dotted keys. Sizes are `u64` bytes.
//!
//! Some of upstream's keys are accepted but have no effect; [`Key::no_effect`]
//! says which, and why.

mod acceleration;
mod core;
mod hardware;
mod monitor;
mod network;
mod performance;
mod reasons;
mod rings;

pub use self::acceleration::*;
pub use self::core::*;
pub use self::hardware::*;
pub use self::monitor::*;
pub use self::network::*;
pub use self::performance::*;
pub use self::rings::*;

use crate::key::Section;
use crate::rules::{groups, rule_file};
use crate::{Error, Key, Rules};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

sections! {
    /// Every setting.
    Settings {
        => acceleration_control: AccelerationControl, profiles: Profiles, core: Core, network: Network,
           performance: Performance, monitor: Monitor, hardware_features: HardwareFeatures,
           applications: Applications
    }
}

choices! {
    /// A feature that can be forced either way or left to the library.
    Toggle {
        /// The library decides.
        Auto = -1 "auto",
        /// Off.
        Disable = 0 "disable",
        /// On.
        Enable = 1 "enable",
    }
}

/// Every key, in the order of the reference.
pub fn keys() -> Vec<Key> {
    let mut keys = Vec::with_capacity(160);
    Settings::describe("", &mut keys);
    keys
}

impl Settings {
    /// Puts the statements of a rule file in front of the rules. Errors name `origin` and the line.
    pub fn prepend_rules(&mut self, origin: &str, statements: &str) -> Result<(), Error> {
        let groups = groups(&rule_file(origin, statements)?)?;
        self.acceleration_control.rules.splice(..0, groups);
        Ok(())
    }

    /// The rules for `program`, which is a path or a base name.
    pub fn rules_for(&self, program: &str) -> Rules {
        let control = &self.acceleration_control;
        Rules::select(
            &control.rules,
            program,
            &control.app_id,
            control.default_acceleration,
        )
    }

    /// Every key, nested, with sizes in bytes. Saved as a file, it loads as the same settings.
    pub fn to_json(&self) -> serde_json::Value {
        let mut root = serde_json::Value::Null;
        for key in keys() {
            let slot = key
                .name()
                .split('.')
                .fold(&mut root, |node, segment| &mut node[segment]);
            *slot = key.value(self).to_json();
        }
        root
    }
}
