//! The settings, as nested structs that mirror the dotted keys. Sizes are `u64` bytes.
//!
//! Some of upstream's keys are accepted but have no effect; [`Key::no_effect`](crate::Key::no_effect)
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

impl Settings {
    /// Every key, nested, with sizes in bytes. Saved as a file, it loads as the same settings.
    pub fn to_json(&self) -> serde_json::Value {
        let mut root = serde_json::Value::Null;
        for key in crate::keys() {
            let slot = key
                .name()
                .split('.')
                .fold(&mut root, |node, segment| &mut node[segment]);
            *slot = key.value(self).to_json();
        }
        root
    }
}
