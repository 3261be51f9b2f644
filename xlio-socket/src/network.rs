//! From a socket's addresses to an interface and a next hop.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET};
use xlio_host::{Link, Route, RouteKey, Routes, Shadow, canonical};
use xlio_netstack::Path;
use xlio_ring::Transport;

use crate::interface::Interface;
use crate::{Reason, Runtime, lock};

/// Next hops to keep fresh. Beyond this, new destinations stay on the kernel.
const MAX_NEIGHBOURS: usize = 16_384;

/// The kernel's tables, in the namespace that the runtime serves.
pub(crate) struct Network {
    pub(crate) routes: Routes,
    pub(crate) namespace: u64,
    /// The next hops in use, by interface and IP address.
    pub(crate) neighbours: BTreeMap<(u32, IpAddr), [u8; 6]>,
}

/// The way to one destination.
pub(crate) struct Hop {
    pub(crate) interface: &'static Interface,
    pub(crate) link: Link,
    pub(crate) route: Route,
}

impl Runtime {
    /// Runs `task` with the kernel's tables, which are opened at first use.
    pub(crate) fn network<T>(
        &self,
        task: impl FnOnce(&mut Network) -> Result<T, Reason>,
    ) -> Result<T, Reason> {
        match &mut *lock(&self.network) {
            Some(network) => task(network),
            empty => {
                let routes = Routes::open()?;
                task(empty.insert(Network {
                    namespace: routes.namespace(),
                    routes,
                    neighbours: BTreeMap::new(),
                }))
            }
        }
    }

    /// The named interfaces that exist.
    pub(crate) fn links(&'static self) -> Result<Vec<(&'static Interface, Link)>, Reason> {
        self.network(|network| {
            let link = |interface: &Interface| match interface.engine() {
                Some(engine) => Some(engine.link.clone()),
                None => network.routes.link(&interface.name.name).ok(),
            };
            Ok(self
                .interfaces_of(0)
                .iter()
                .filter_map(|interface| Some((interface, link(interface)?)))
                .collect())
        })
    }

    /// Refuses a socket that was made in another network namespace.
    pub(crate) fn check_namespace(&self, shadow: Shadow<'_>) -> Result<(), Reason> {
        self.network(|network| match network.namespace == shadow.namespace() {
            true => Ok(()),
            false => Err(Reason::lasting("it belongs to another network namespace")),
        })
    }

    /// The named interface that the kernel would send this through.
    pub(crate) fn hop(&'static self, key: &RouteKey) -> Result<Hop, Reason> {
        let route = self.network(|network| {
            network
                .routes
                .route(key)
                .map_err(|_| Reason::passing("there is no route"))
        })?;
        if route.encapsulated || route.broadcast {
            return Err(Reason::lasting("its route is a tunnel or a broadcast"));
        }
        let named = self
            .links()?
            .into_iter()
            .find(|(_, link)| link.index == route.interface);
        let (interface, link) = named.ok_or(Reason::NOT_NAMED)?;
        Ok(Hop {
            interface,
            link,
            route,
        })
    }

    /// The hop's link header and limits. From now on housekeeping keeps its neighbour fresh.
    ///
    /// `known` is the next hop's address so far, which serves while the kernel has none.
    pub(crate) fn path(
        &self,
        hop: &Hop,
        key: &RouteKey,
        hop_limit: u8,
        known: Option<[u8; 6]>,
    ) -> Result<Path, Reason> {
        let next_hop = match key.remote.ip() {
            _ if hop.link.loopback => [0; 6],
            // RFC 1112 section 6.4 and RFC 2464 section 7.
            IpAddr::V4(group) if group.is_multicast() => {
                let [_, a, b, c] = group.octets();
                [0x01, 0x00, 0x5e, a & 0x7f, b, c]
            }
            IpAddr::V6(group) if group.is_multicast() => {
                let [.., a, b, c, d] = group.octets();
                [0x33, 0x33, a, b, c, d]
            }
            _ => self.neighbour(hop.link.index, hop.route.next_hop, known)?,
        };
        let mtu = [hop.route.mtu, self.options.mtu]
            .into_iter()
            .flatten()
            .fold(hop.link.mtu, u32::min);
        let mut path = Path::new(hop.link.address, next_hop, mtu.min(65_535));
        path.hop_limit = hop
            .route
            .hop_limit
            .filter(|_| hop_limit == path.hop_limit)
            .unwrap_or(hop_limit);
        path.traffic_class = key.tos;
        Ok(path)
    }

    fn neighbour(
        &self,
        interface: u32,
        ip: IpAddr,
        known: Option<[u8; 6]>,
    ) -> Result<[u8; 6], Reason> {
        self.network(|network| {
            if network.neighbours.len() >= MAX_NEIGHBOURS && known.is_none() {
                return Err(Reason::passing("too many next hops are in use"));
            }
            let found = network.routes.neighbour(interface, ip).address;
            if found.is_none() && known.is_some() {
                lock(&self.agent).solicit(&network.routes, interface, ip);
            }
            let address = found
                .or(known)
                .ok_or(Reason::passing("its next hop is not resolved"))?;
            network.neighbours.insert((interface, ip), address);
            Ok(address)
        })
    }
}

/// What the kernel's routing sees of a socket that sends from `local` to `remote`.
pub(crate) fn route_key(
    shadow: Shadow<'_>,
    transport: Transport,
    local: SocketAddr,
    remote: SocketAddr,
) -> RouteKey {
    let mut key = RouteKey::new(transport, canonical(local), canonical(remote));
    let tos = if key.remote.is_ipv4() {
        shadow.int(IPPROTO_IP, libc::IP_TOS)
    } else {
        shadow.int(IPPROTO_IPV6, libc::IPV6_TCLASS)
    };
    key.tos = tos.unwrap_or(0) as u8;
    key.interface = shadow.get(SOL_SOCKET, libc::SO_BINDTOIFINDEX).unwrap_or(0);
    key.mark = shadow.get(SOL_SOCKET, libc::SO_MARK).unwrap_or(0);
    key.uid = rustix::fs::fstat(shadow).ok().map(|stat| stat.st_uid);
    key
}

/// The socket's TTL or hop limit towards `remote`.
pub(crate) fn hop_limit(shadow: Shadow<'_>, remote: IpAddr) -> u8 {
    let (level, name) = match (remote.is_ipv4(), remote.is_multicast()) {
        (true, false) => (IPPROTO_IP, libc::IP_TTL),
        (true, true) => (IPPROTO_IP, libc::IP_MULTICAST_TTL),
        (false, false) => (IPPROTO_IPV6, libc::IPV6_UNICAST_HOPS),
        (false, true) => (IPPROTO_IPV6, libc::IPV6_MULTICAST_HOPS),
    };
    shadow.int(level, name).unwrap_or(64) as u8
}
