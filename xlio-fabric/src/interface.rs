//! Interfaces, and this host's addresses.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::{io, ptr};

use crate::address::Provider;
use crate::error::{Error, Result, invalid};

/// A part of libfabric's model that a program may depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "these are libfabric's terms")]
pub enum Feature {
    Messages,
    Tagged,
    Rma,
    DirectedReceive,
    MultiReceive,
    Inject,
    DeliveryComplete,
    ConnectionManagement,
    ScalableEndpoints,
    PassiveEndpoints,
    SharedReceiveContexts,
    Atomics,
}

/// One provider at one local address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Interface {
    /// The provider.
    pub provider: Provider,
    /// The local address: an IP address, or for `shm` the host's name.
    pub node: String,
    /// The network interface, RDMA device or libfabric domain.
    pub device: Option<String>,
    /// For `ofi`, libfabric's own name for its provider, such as `efa` or `lpp`.
    pub ofi_provider: Option<String>,
    /// For a link-local IPv6 address, the index of its network interface; otherwise 0.
    pub scope: u32,
}

impl Interface {
    /// Succeeds if endpoints here have `feature`, and otherwise answers "not supported".
    pub fn require(&self, feature: Feature) -> Result<()> {
        Err(Error::NotSupported(match feature {
            Feature::ConnectionManagement => "connection management",
            Feature::ScalableEndpoints => "scalable endpoints",
            Feature::PassiveEndpoints => "passive endpoints",
            Feature::SharedReceiveContexts => "shared receive contexts",
            _ => return Ok(()),
        }))
    }

    /// The IP network that it is on, as its first address and the length of its prefix.
    pub fn subnet(&self) -> Option<(IpAddr, u32)> {
        let ip = self.ip().ok()?;
        let own = (list_addresses().ok()?.into_iter()).find(|own| own.ip == ip)?;
        Some(match (ip, own.mask?) {
            (IpAddr::V4(ip), IpAddr::V4(mask)) => {
                (IpAddr::V4(ip & mask), mask.to_bits().count_ones())
            }
            (IpAddr::V6(ip), IpAddr::V6(mask)) => {
                (IpAddr::V6(ip & mask), mask.to_bits().count_ones())
            }
            _ => return None,
        })
    }

    pub(crate) fn new(provider: Provider, node: impl ToString, device: Option<String>) -> Self {
        Self {
            provider,
            node: node.to_string(),
            device,
            ofi_provider: None,
            scope: 0,
        }
    }

    pub(crate) fn ip(&self) -> Result<IpAddr> {
        (self.node.parse()).map_err(|_| invalid(format!("{:?} is not an IP address", self.node)))
    }
}

pub(crate) fn host_name() -> String {
    rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned()
}

fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

/// The [scope](Interface::scope) of an address of the network interface `name`.
pub(crate) fn scope_of(ip: IpAddr, name: &str) -> u32 {
    let index = || {
        let socket = xlio_shm::unix::socket().ok()?;
        rustix::net::netdevice::name_to_index(socket, name).ok()
    };
    is_link_local(ip).then(index).flatten().unwrap_or(0)
}

/// Puts a link-local address on the local link `scope`. A peer's own index means nothing here.
pub(crate) fn scoped(address: impl Into<SocketAddr>, scope: u32) -> SocketAddr {
    let mut address = address.into();
    if let SocketAddr::V6(v6) = &mut address {
        v6.set_scope_id(scope);
    }
    address
}

/// Each address of an interface that is up, with the interface's name.
pub(crate) fn local_addresses(link_local: bool) -> io::Result<Vec<(IpAddr, String)>> {
    let wanted = list_addresses()?
        .into_iter()
        .filter(|own| link_local || !is_link_local(own.ip));
    Ok(wanted.map(|own| (own.ip, own.device)).collect())
}

struct LocalAddress {
    ip: IpAddr,
    mask: Option<IpAddr>,
    device: String,
}

fn list_addresses() -> io::Result<Vec<LocalAddress>> {
    let mut list = ptr::null_mut();
    // SAFETY: `list` is a place for the result.
    if unsafe { libc::getifaddrs(&mut list) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut found = Vec::new();
    // SAFETY: libc made the list, each address is as long as its family says, and nothing
    // borrowed from it outlives the call that frees it.
    unsafe {
        let mut next = list;
        while let Some(entry) = next.as_ref() {
            next = entry.ifa_next;
            let Some(address) = xlio_fabric_abi::read_socket_address(entry.ifa_addr.cast()) else {
                continue;
            };
            if entry.ifa_flags & libc::IFF_UP as u32 != 0 {
                let mask = xlio_fabric_abi::read_socket_address(entry.ifa_netmask.cast());
                found.push(LocalAddress {
                    ip: address.ip(),
                    mask: mask.map(|mask| mask.ip()),
                    device: CStr::from_ptr(entry.ifa_name)
                        .to_string_lossy()
                        .into_owned(),
                });
            }
        }
        libc::freeifaddrs(list);
    }
    found.sort_by_key(|own| {
        (
            own.ip.is_loopback(),
            is_link_local(own.ip),
            own.ip.is_ipv6(),
        )
    });
    Ok(found)
}
