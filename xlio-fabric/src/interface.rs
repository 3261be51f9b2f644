//! Finding the interfaces that endpoints can be opened on.

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::{fmt, io, ptr};

use crate::error::{Doing, Error, Result, invalid};
use crate::provider::{ofi, verbs};

/// A way to reach peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Provider {
    /// The system's libfabric, and through it EFA and FabreX.
    Ofi,
    /// Shared memory, between processes of one user in one network namespace.
    Shm,
    /// TCP, through the user-space stack or the kernel.
    Tcp,
    /// Reliable queue pairs on InfiniBand or RoCE.
    Verbs,
}

impl Provider {
    const NAMES: [(Self, &str); 4] = [
        (Self::Ofi, "ofi"),
        (Self::Shm, "shm"),
        (Self::Tcp, "tcp"),
        (Self::Verbs, "verbs"),
    ];
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for Provider {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::NAMES
            .iter()
            .find(|(_, name)| name.eq_ignore_ascii_case(text));
        found.map(|(provider, _)| *provider).ok_or_else(|| {
            invalid(format!(
                "{text:?} is not a provider: use ofi, shm, tcp or verbs"
            ))
        })
    }
}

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
            Feature::Atomics => "atomics",
            _ => return Ok(()),
        }))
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

/// Which interfaces to list. An empty query lists all.
#[derive(Clone, Debug, Default)]
pub struct Query {
    provider: Option<Provider>,
    ofi_provider: Option<String>,
    node: Option<String>,
    link_local: bool,
}

impl Query {
    /// A query for every interface.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only this provider's.
    pub fn provider(mut self, provider: Provider) -> Self {
        self.provider = Some(provider);
        self
    }

    /// Only those of `ofi` on the named libfabric provider.
    pub fn ofi_provider(mut self, name: &str) -> Self {
        self.ofi_provider = Some(name.into());
        self.provider(Provider::Ofi)
    }

    /// Only those at this address or host name. `0.0.0.0` and `::` give a `tcp` interface that
    /// listens on every address.
    pub fn node(mut self, node: &str) -> Self {
        self.node = Some(node.into());
        self
    }

    /// Also `tcp` and `verbs` at link-local IPv6 addresses, which reach only peers on that link.
    pub fn link_local(mut self) -> Self {
        self.link_local = true;
        self
    }
}

/// Lists interfaces, by provider in alphabetical order and with loopback addresses last. The
/// order is no recommendation. A provider whose library or hardware is absent lists nothing.
pub fn interfaces(query: &Query) -> Result<Vec<Interface>> {
    let wants = |provider| query.provider.is_none_or(|wanted| wanted == provider);
    let addresses = local_addresses(query.link_local).doing("list this host's addresses")?;
    let mut found = Vec::new();
    if wants(Provider::Ofi) {
        found.extend(ofi::interfaces(query.ofi_provider.as_deref()));
    }
    if wants(Provider::Shm) {
        found.push(Interface::new(Provider::Shm, host_name(), None));
    }
    if wants(Provider::Tcp) {
        let tcp = |(ip, name): &(IpAddr, String)| Interface {
            scope: scope_of(*ip, name),
            ..Interface::new(Provider::Tcp, ip, Some(name.clone()))
        };
        found.extend(addresses.iter().map(tcp));
    }
    if wants(Provider::Verbs) {
        found.extend(verbs::interfaces(&addresses));
    }
    let Some(node) = &query.node else {
        return Ok(found);
    };
    let node = node.trim_start_matches('[').trim_end_matches(']');
    let is_named = found.iter().all(|interface| interface.node == node);
    let ips: Vec<_> = match is_named {
        true => Vec::new(),
        false => (node, 0)
            .to_socket_addrs()
            .into_iter()
            .flatten()
            .map(|at| at.ip())
            .collect(),
    };
    // Shared memory is at every address of its host, but is listed there only when asked for.
    let is_here = ips
        .iter()
        .any(|ip| ip.is_loopback() || addresses.iter().any(|(own, _)| own == ip));
    found.retain(|interface| {
        interface.node == node
            || interface.ip().is_ok_and(|ip| ips.contains(&ip))
            || (is_here && query.provider == Some(Provider::Shm))
    });
    if wants(Provider::Tcp) {
        let is_unlisted = |ip: &&IpAddr| {
            ip.is_unspecified()
                || (ip.is_ipv4() && ip.is_loopback() && addresses.iter().all(|(own, _)| own != *ip))
        };
        found.extend(
            ips.iter()
                .filter(is_unlisted)
                .map(|ip| Interface::new(Provider::Tcp, ip, None)),
        );
    }
    Ok(found)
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
    match std::ffi::CString::new(name) {
        // SAFETY: that is a C string.
        Ok(name) if is_link_local(ip) => unsafe { libc::if_nametoindex(name.as_ptr()) },
        _ => 0,
    }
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
            let is_wanted = link_local || !is_link_local(address.ip());
            if entry.ifa_flags & libc::IFF_UP as u32 != 0 && is_wanted {
                found.push((
                    address.ip(),
                    CStr::from_ptr(entry.ifa_name)
                        .to_string_lossy()
                        .into_owned(),
                ));
            }
        }
        libc::freeifaddrs(list);
    }
    found.sort_by_key(|(ip, _)| (ip.is_loopback(), is_link_local(*ip), ip.is_ipv6()));
    Ok(found)
}
