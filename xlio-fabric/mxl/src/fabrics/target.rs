//! The receiving side.

use std::time::{Duration, Instant};

use uuid::Uuid;
use xlio_fabric::Provider;

use super::info::{Extension, description, network_namespace};
use super::receiver::{Arrival, Committer, Receiver};
use super::secret::Secret;
use super::{Config, POLL_INTERVAL, Statistics, TargetInfo, native, sdk};
use crate::{Domain, Flow, Result, Writer};

/// Receives a flow from one initiator at a time, ours or the SDK's. Video and data land directly
/// in the flow's grain files.
pub struct Target {
    sdk: Option<sdk::Listener>,
    native: native::Listener,
    receiver: Receiver,
    info: TargetInfo,
}

/// A service for the native protocol and one for the SDK's, by FNV-1a of the flow's directory.
fn usual_services(flow: &Flow, config: &Config) -> [String; 2] {
    let path = flow.directory.as_os_str().as_encoded_bytes();
    let hash = path.iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    let interface = &config.interface;
    let has_ports =
        interface.provider != Provider::Shm && interface.node.parse::<std::net::IpAddr>().is_ok();
    [0, 6000].map(|offset| match has_ports {
        // Below the ports that Linux hands out.
        true => (20_000 + (hash % 12_000 + offset) % 12_000).to_string(),
        false => format!("mxl-{hash:016x}"),
    })
}

impl Target {
    /// Listens, and commits what arrives to the writer's flow.
    pub fn new(writer: Writer, config: &Config) -> Result<Self> {
        Self::open(Receiver::new(Committer::Target(writer)), config)
    }

    /// Listens for a flow that the application writes by other means, such as the SDK's `libmxl`.
    /// What arrives is put in place, and the application commits it.
    pub fn without_commits(domain: &Domain, flow: Uuid, config: &Config) -> Result<Self> {
        let flow = domain.flow(flow, true)?;
        Self::open(Receiver::new(Committer::Application(flow)), config)
    }

    fn open(receiver: Receiver, config: &Config) -> Result<Self> {
        let (flow, service) = (receiver.flow(), config.service.as_deref());
        let (secret, [usual, usual_for_sdk]) = (Secret::of(flow)?, usual_services(flow, config));
        let sdk = sdk::Listener::open(config, &usual_for_sdk, &receiver, &secret);
        let native_service = service.filter(|_| !matches!(sdk, Ok(Some(_))));
        let native = native::Listener::open(config, native_service, &usual, secret.text())?;
        let mut info = native.info(&receiver)?;
        let sdk = sdk.unwrap_or_else(|error| {
            tracing::warn!("the SDK's initiators cannot reach this target: {error}");
            None
        });
        if let Some(sdk) = &sdk {
            info.fabric_address = sdk.address(info.ip());
            info.regions = sdk.regions();
        }
        let is_shm = config.interface.provider == Provider::Shm;
        info.extension = Some(Extension {
            address: info.address.to_string(),
            secret: secret.text(),
            format: description(flow.definition()),
            namespace: network_namespace().filter(|_| is_shm),
        });
        Ok(Self {
            sdk,
            native,
            receiver,
            info,
        })
    }

    /// What initiators need. An older one stays good while the address does.
    pub fn info(&self) -> &TargetInfo {
        &self.info
    }

    /// The flow that it writes.
    pub fn flow(&self) -> &Flow {
        self.receiver.flow()
    }

    /// What has arrived and what was lost.
    pub fn statistics(&self) -> Statistics {
        self.receiver.statistics
    }

    /// Makes progress until something has arrived. Gives `None` after `timeout`, which may be
    /// zero, or when a signal handler has run.
    pub fn progress(&mut self, timeout: Duration) -> Result<Option<Arrival>> {
        let Self {
            native, receiver, ..
        } = self;
        let Some(sdk) = &mut self.sdk else {
            return native.poll(receiver, false, timeout);
        };
        let start = Instant::now();
        loop {
            let is_native = native.is_active();
            if let Some(arrival) = sdk.poll(receiver, is_native)? {
                if sdk.is_active() {
                    native.close_session();
                }
                return Ok(Some(arrival));
            }
            let left = timeout.saturating_sub(start.elapsed()).min(POLL_INTERVAL);
            let (sleeps_on_sdk, now) = (!is_native && sdk.has_callers(), Instant::now());
            let wait = if sleeps_on_sdk { Duration::ZERO } else { left };
            if let Some(arrival) = native.poll(receiver, sdk.is_active(), wait)? {
                if matches!(arrival, Arrival::Connected(_)) {
                    sdk.close_callers(receiver)?;
                }
                return Ok(Some(arrival));
            }
            let is_interrupted = match sleeps_on_sdk {
                true => !left.is_zero() && !sdk.sleep(left),
                false => now.elapsed() < left,
            };
            if left.is_zero() || is_interrupted {
                return Ok(None);
            }
        }
    }
}
