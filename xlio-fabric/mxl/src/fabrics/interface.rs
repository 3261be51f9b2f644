//! Interfaces under MXL's names for providers.

use std::net::{IpAddr, UdpSocket};

use xlio_fabric::{Interface, Provider, Query};

use super::TargetInfo;
use crate::error::{Result, invalid, require};

/// `efa`, `verbs`, `tcp`, `shm`, or `ofi:NAME` for another of libfabric's providers.
pub fn provider_name(interface: &Interface) -> String {
    match interface.ofi_provider.as_deref() {
        Some("efa") => "efa".into(),
        Some(name) => format!("ofi:{name}"),
        None => interface.provider.to_string(),
    }
}

fn query(provider: &str) -> Result<Query> {
    let query = Query::new().link_local();
    match (provider.strip_prefix("ofi:"), provider.parse()) {
        _ if provider == "efa" => Ok(query.ofi_provider("efa")),
        (Some(name), _) => Ok(query.ofi_provider(name)),
        (None, Ok(provider)) => Ok(query.provider(provider)),
        (None, Err(_)) => Err(invalid(format!(
            "{provider:?} is not a provider: use any, efa, verbs, tcp, shm or ofi:NAME"
        ))),
    }
}

/// libfabric's name for an EFA domain is the device's with `-rdm`.
fn is_on_device(interface: &Interface, name: &str) -> bool {
    let device = interface.device.as_deref();
    device.is_some_and(|device| device == name || device.strip_suffix("-rdm") == Some(name))
}

/// The interfaces of a [provider](provider_name), or of `any`. `any` lists `efa`, `verbs`, `tcp`
/// and `shm` in that order, and `ofi` all that libfabric has.
///
/// `node` leaves only those at an address or host name, on a device, or at `ADDRESS%INTERFACE`.
/// The address of an EFA device is its GID.
pub fn interfaces(provider: &str, node: Option<&str>) -> Result<Vec<Interface>> {
    let provider = provider.to_ascii_lowercase();
    let queries = match provider.as_str() {
        "any" => {
            // Loading libfabric is slow, and EFA shows as an RDMA device.
            let has_rdma = std::fs::read_dir("/sys/class/infiniband")
                .is_ok_and(|mut devices| devices.next().is_some());
            let providers = &["efa", "verbs", "tcp", "shm"][usize::from(!has_rdma)..];
            providers
                .iter()
                .copied()
                .map(query)
                .collect::<Result<_>>()?
        }
        provider => vec![query(provider)?],
    };
    let list = |node: Option<&str>| {
        let mut found = Vec::new();
        for query in &queries {
            let query = node.map_or(query.clone(), |node| query.clone().node(node));
            let mut more = xlio_fabric::interfaces(&query)?;
            // The first is the default, and a link-local address is of use only on purpose.
            more.sort_by_key(|interface| interface.scope != 0);
            found.extend(more);
        }
        Result::Ok(found)
    };
    let mut found = list(None)?;
    let Some(node) = node else { return Ok(found) };
    if found.iter().any(|interface| is_on_device(interface, node)) {
        found.retain(|interface| is_on_device(interface, node));
        return Ok(found);
    }
    let node = node.trim_start_matches('[').trim_end_matches(']');
    let (address, zone) = node
        .split_once('%')
        .map_or((node, None), |(ip, zone)| (ip, Some(zone)));
    let scope = zone.map(|zone| zone.parse().unwrap_or_else(|_| index_of(zone)));
    found = list(Some(address))?;
    found.retain(|interface| match interface.provider {
        Provider::Shm => provider != "any" || node == interface.node,
        _ => scope.is_none_or(|scope| scope == interface.scope),
    });
    Ok(found)
}

/// 0 if there is no such network interface.
fn index_of(name: &str) -> u32 {
    let index = |socket| rustix::net::netdevice::name_to_index(socket, name).ok();
    xlio_shm::unix::socket().ok().and_then(index).unwrap_or(0)
}

/// The interface of a target's provider that the route to it uses, or else the first.
pub fn interface_towards(target: &TargetInfo) -> Result<Interface> {
    let (provider, ip) = (target.provider(), target.ip());
    let mut found = interfaces(provider, None)?;
    let source = match ip {
        Some(IpAddr::V6(ip)) if ip.is_unicast_link_local() && provider != "efa" => {
            found.retain(|interface| interface.scope != 0);
            let is_here = found
                .iter()
                .any(|interface| interface.node == ip.to_string());
            require!(
                is_here || found.len() <= 1,
                "the target's address {ip} is link-local: name the interface on its link, with -n"
            );
            Some(ip.to_string())
        }
        // Connecting a UDP socket sends nothing.
        _ => ip.and_then(|ip| {
            let socket = UdpSocket::bind(if ip.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
            socket.connect((ip, 9)).ok()?;
            Some(socket.local_addr().ok()?.ip().to_string())
        }),
    };
    let routed = (found.iter()).find(|interface| Some(&interface.node) == source.as_ref());
    routed.or(found.first()).cloned().ok_or_else(|| {
        let advice = match provider == "efa" || provider.starts_with("ofi") {
            true => "; that needs libfabric.so.1, built with this provider",
            false => "",
        };
        invalid(format!("this host has no {provider} interface{advice}"))
    })
}
