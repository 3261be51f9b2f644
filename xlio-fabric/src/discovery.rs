//! Finding the interfaces that endpoints can be opened on, and opening their providers.

use std::net::{IpAddr, ToSocketAddrs};

use crate::address::Provider;
use crate::error::{Doing, Result};
use crate::interface::{Interface, host_name, local_addresses, scope_of};
use crate::options::Options;
use crate::provider::{Transport, ofi, shm, tcp, verbs};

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

/// Opens the provider of `interface` for one domain.
pub(crate) fn open_transport(
    interface: &Interface,
    options: &Options,
) -> Result<Box<dyn Transport>> {
    Ok(match interface.provider {
        Provider::Shm => Box::new(shm::Shm::new(options)),
        Provider::Tcp => Box::new(tcp::Tcp::new(interface, options)?),
        Provider::Verbs => Box::new(verbs::Verbs::open(interface, options)?),
        Provider::Ofi => Box::new(ofi::Ofi::open(interface)?),
    })
}
