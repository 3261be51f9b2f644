//! Interfaces under MXL's names for providers.

use std::net::UdpSocket;

use xlio_fabric::{Interface, Provider, Query};

use super::TargetInfo;
use crate::error::{Result, invalid};

/// `efa`, `verbs`, `tcp`, `shm`, or `ofi:NAME` for another of libfabric's providers.
pub fn provider_name(interface: &Interface) -> String {
    match interface.ofi_provider.as_deref() {
        Some("efa") => "efa".into(),
        Some(name) => format!("ofi:{name}"),
        None => interface.provider.to_string(),
    }
}

/// The interfaces of a [provider](provider_name), or of `any`, at `node` or anywhere. `any` lists
/// `efa`, `verbs`, `tcp` and `shm` in that order, and `ofi` all that libfabric has.
pub fn interfaces(provider: &str, node: Option<&str>) -> Result<Vec<Interface>> {
    let query = node.map_or_else(Query::new, |node| Query::new().node(node));
    let query = match provider.to_ascii_lowercase().as_str() {
        "any" => {
            let mut found = Vec::new();
            // Loading libfabric is slow, and EFA shows as an RDMA device.
            let has_rdma = std::fs::read_dir("/sys/class/infiniband")
                .is_ok_and(|mut devices| devices.next().is_some());
            for provider in &["efa", "verbs", "tcp", "shm"][usize::from(!has_rdma)..] {
                found.extend(interfaces(provider, node)?);
            }
            found.retain(|interface| {
                interface.provider != Provider::Shm
                    || node.is_none_or(|node| node == interface.node)
            });
            return Ok(found);
        }
        "efa" => query.ofi_provider("efa"),
        name => match (name.strip_prefix("ofi:"), name.parse()) {
            (Some(name), _) => query.ofi_provider(name),
            (None, Ok(provider)) => query.provider(provider),
            (None, Err(_)) => {
                return Err(invalid(format!(
                    "{provider:?} is not a provider: use any, efa, verbs, tcp, shm or ofi:NAME"
                )));
            }
        },
    };
    Ok(xlio_fabric::interfaces(&query)?)
}

/// The interface of a target's provider that the route to it uses, or else the first.
pub fn interface_towards(target: &TargetInfo) -> Result<Interface> {
    // Connecting a UDP socket sends nothing.
    let source = target.ip().and_then(|ip| {
        let socket = UdpSocket::bind(if ip.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
        socket.connect((ip, 9)).ok()?;
        Some(socket.local_addr().ok()?.ip().to_string())
    });
    let found = interfaces(target.provider(), None)?;
    let routed = found
        .iter()
        .find(|interface| Some(&interface.node) == source.as_ref());
    routed
        .or(found.first())
        .cloned()
        .ok_or_else(|| invalid(format!("this host has no {} interface", target.provider())))
}
