//! Copying a flow to other hosts by remote write.
//!
//! A [`Target`] owns the copy and gives a [`TargetInfo`]. An [`Initiator`] on the source's host is
//! told that, and sends to any number of targets. Each side must keep making progress.
//!
//! Either end may be the MXL SDK's. A target listens for two [protocols](Protocol), and an
//! initiator chooses by what the target info holds.

mod capabilities;
mod follow;
mod info;
mod initiator;
mod interface;
mod link;
mod native;
mod receiver;
mod route;
mod sdk;
mod secret;
mod sender;
mod source;
mod statistics;
mod target;

use std::time::Duration;

use xlio_fabric::Provider;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use capabilities::{Capabilities, capabilities};
pub use info::TargetInfo;
pub use initiator::{Initiator, TargetId};
pub use interface::{interface_towards, interfaces, provider_name};
pub use receiver::Arrival;
pub use route::{Protocol, Status};
pub use statistics::Statistics;
pub use target::Target;
pub use xlio_fabric::{Interface, Options};

use crate::Result;

/// Audio passes through a ring of entries at the target. Each begins with this.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct EntryHeader {
    /// One past its newest sample.
    head: u64,
    /// The samples of each channel.
    count: u64,
}

const ENTRY_HEADER: usize = size_of::<EntryHeader>();
/// An initiator that has been silent for this long gives way to another.
const TAKEOVER: Duration = Duration::from_secs(2);
/// The two protocols cannot be slept on together. While one is, the other waits this long at most.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Where an endpoint is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// One of [`interfaces`].
    pub interface: Interface,
    /// A port, or for `shm` a name. Without it a target derives one from its domain and flow, so
    /// that it is found again after a restart, and takes any if that is in use. A target that
    /// listens for both protocols gives this to the SDK's, and derives the other.
    pub service: Option<String>,
    /// The least size of a target's completion queues for the SDK's protocol.
    pub cq_depth: usize,
    /// The transport's settings.
    pub options: Options,
}

impl Config {
    /// On `interface`, with the settings of the environment and a peer timeout of 3 seconds.
    pub fn new(interface: Interface) -> Result<Self> {
        let mut options = Options::default();
        options.peer_timeout = Duration::from_secs(3);
        // Where no kernel answers for this end, a pause in its calls would look like its death.
        options.progress_thread = match interface.provider {
            Provider::Shm => false,
            Provider::Tcp => !options.clone().with_env()?.interfaces.is_empty(),
            _ => true,
        };
        Ok(Self {
            interface,
            service: None,
            cq_depth: 0,
            options: options.with_env()?,
        })
    }
}

/// Turns off libfabric's registration cache unless the environment has chosen, as the SDK does. The
/// cache asks for every access right, so it cannot take a reader's mapping, and keeps keys alive.
///
/// # Safety
/// No other thread may be using the environment.
pub unsafe fn disable_registration_cache() {
    const VARIABLE: &str = "FI_MR_CACHE_MONITOR";
    if std::env::var_os(VARIABLE).is_none() {
        // SAFETY: the caller's promise.
        unsafe { std::env::set_var(VARIABLE, "disabled") };
    }
}
