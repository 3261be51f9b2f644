//! From a route and a socket's options to the link header and limits of its frames.

use std::net::IpAddr;

use xlio_host::{Host, Link, Route, RouteKey};
use xlio_netstack::Path;
use xlio_ring::Flow;

use crate::Reason;

/// What a socket's options say about its frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathOptions {
    /// The TTL or hop limit, instead of the route's.
    pub hop_limit: Option<u8>,
    /// The same where the route has none, instead of 64.
    pub default_hop_limit: Option<u8>,
    /// IPv6's flow label.
    pub flow_label: u32,
    /// Whether TCP sets Don't Fragment. By default it does, unless the route's MTU is locked.
    pub dont_fragment: Option<bool>,
    /// IPv4's TOS or IPv6's traffic class.
    pub traffic_class: u8,
    /// An 802.1Q tag to insert.
    pub vlan: Option<u16>,
    /// A ceiling on the MTU.
    pub mtu: Option<u32>,
}

impl PathOptions {
    pub(crate) fn path(&self, link: &Link, route: Option<&Route>, next_hop: [u8; 6]) -> Path {
        let limits = [route.and_then(|route| route.mtu), Some(65_535)];
        let mtu = limits.into_iter().flatten().fold(link.mtu, u32::min);
        let mut path = Path::new(link.address, next_hop, mtu);
        path.hop_limit = (route.and_then(|route| route.hop_limit))
            .or(self.default_hop_limit)
            .unwrap_or(path.hop_limit);
        path.may_fragment = route.is_some_and(|route| route.mtu_is_locked);
        self.apply(path)
    }

    pub(crate) fn apply(&self, mut path: Path) -> Path {
        path.mtu = path.mtu.min(self.mtu.unwrap_or(u32::MAX));
        path.hop_limit = self.hop_limit.unwrap_or(path.hop_limit);
        path.may_fragment = !self.dont_fragment.unwrap_or(!path.may_fragment);
        path.flow_label = self.flow_label;
        (path.traffic_class, path.vlan) = (self.traffic_class, self.vlan);
        path
    }
}

/// The kernel's route for a flow, if that is a plain one over a link.
pub fn route_on_link(host: &impl Host, key: &RouteKey) -> Result<Route, Reason> {
    let route = host.route(key).map_err(|_| Reason::NoRoute)?;
    match route.encapsulated || route.broadcast {
        true => Err(Reason::Tunnel),
        false => Ok(route),
    }
}

/// The frames that arrive for a connected socket.
pub fn flow_of(key: &RouteKey) -> Flow {
    Flow {
        transport: key.transport,
        local: key.local,
        remote: Some(key.remote),
    }
}

/// A group's Ethernet address (RFC 1112 section 6.4 and RFC 2464 section 7).
pub(crate) fn multicast_address(group: IpAddr) -> [u8; 6] {
    match group {
        IpAddr::V4(group) => {
            let [_, a, b, c] = group.octets();
            [0x01, 0x00, 0x5e, a & 0x7f, b, c]
        }
        IpAddr::V6(group) => {
            let [.., a, b, c, d] = group.octets();
            [0x33, 0x33, a, b, c, d]
        }
    }
}
