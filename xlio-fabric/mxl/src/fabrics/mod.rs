//! Copying a flow to other hosts by remote write.
//!
//! A [`Target`] owns the copy and gives a [`TargetInfo`]. An [`Initiator`] on the source's host is
//! told that, and sends to any number of targets. Each side must keep making progress.

mod follow;
mod info;
mod initiator;
mod interface;
mod message;
mod route;
mod target;

use std::time::Duration;

pub use info::TargetInfo;
pub use initiator::{Initiator, TargetId};
pub use interface::{interface_towards, interfaces, provider_name};
pub use route::Status;
pub use target::{Arrival, Statistics, Target};
pub use xlio_fabric::{Interface, Options};

use crate::Result;

/// Where an endpoint is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// One of [`interfaces`].
    pub interface: Interface,
    /// A port, or for `shm` a name. Without it a target derives one from its domain and flow, so
    /// that it is found again after a restart, and takes any if that is in use.
    pub service: Option<String>,
    /// The transport's settings.
    pub options: Options,
}

impl Config {
    /// On `interface`, with the settings of the environment and a peer timeout of 3 seconds.
    pub fn new(interface: Interface) -> Result<Self> {
        let mut options = Options::default();
        options.peer_timeout = Duration::from_secs(3);
        Ok(Self {
            interface,
            service: None,
            options: options.with_env()?,
        })
    }
}
