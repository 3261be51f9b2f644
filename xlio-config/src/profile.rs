//! Upstream's profiles, reduced to the keys that take effect here.

use config::Value;

use crate::layer::{self, Layer};
use crate::settings::Profile;
use crate::{Error, Key, Settings};

const MEMORY: &str = "core.resources.memory_limit";
const NODELAY: &str = "network.protocols.tcp.nodelay.enable";
const LINGER_0: &str = "network.protocols.tcp.linger_0";
const WMEM: &str = "network.protocols.tcp.wmem";
const READ_SPIN: &str = "performance.polling.blocking_rx_poll_usec";
const WAIT_SPIN: &str = "performance.polling.iomux.poll_usec";
const KERNEL_ATTENTION: &str = "performance.polling.rx_kernel_fd_attention_level";
const DRAIN: &str = "performance.completion_queue.periodic_drain_msec";
const CPUS: &str = "performance.threading.cpu_affinity";

pub(crate) fn values(profile: Profile) -> &'static [(&'static str, &'static str)] {
    match profile {
        Profile::None => &[],
        Profile::Latency => &[
            (READ_SPIN, "-1"),
            (WAIT_SPIN, "-1"),
            (DRAIN, "100"),
            (NODELAY, "true"),
            (CPUS, "0"),
        ],
        Profile::UltraLatency => &[
            (READ_SPIN, "-1"),
            (WAIT_SPIN, "-1"),
            (DRAIN, "0"),
            (NODELAY, "true"),
            (CPUS, "0"),
            (MEMORY, "128 MiB"),
            (KERNEL_ATTENTION, "0"),
        ],
        Profile::Nginx => &[
            (DRAIN, "0"),
            (WMEM, "2 MiB"),
            (WAIT_SPIN, "0"),
            (MEMORY, "4 GiB"),
        ],
        Profile::NginxDpu => &[
            (DRAIN, "0"),
            (WMEM, "2 MiB"),
            (WAIT_SPIN, "0"),
            (MEMORY, "1 GiB"),
        ],
        Profile::NvmeBf3 => &[
            (DRAIN, "0"),
            (LINGER_0, "true"),
            (NODELAY, "true"),
            (CPUS, "0"),
            (MEMORY, "256 MiB"),
        ],
    }
}

/// The layer of the profile that the user's own settings select.
pub(crate) fn layer(keys: &[Key], explicit: &Settings) -> Result<Layer, Error> {
    let profile = explicit.profiles.spec;
    let mut layer = Layer::default();
    for &(name, value) in values(profile) {
        let origin = format!("profile {profile}");
        let key =
            layer::find(keys, name).ok_or_else(|| layer::unknown(keys, name, false, &origin))?;
        layer.insert(key, Value::new(Some(&origin), value))?;
    }
    Ok(layer)
}
