//! A flow that wants to leave the kernel.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use serde::{Deserialize, Serialize};
use xlio_ring::Transport;

use super::security;
use crate::{ListedSocket, RouteKey, Shadow};

/// Which of a flow's packets would leave the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Direction {
    /// Those that arrive.
    Inbound,
    /// Those that are sent.
    Outbound,
    /// All, as with TCP.
    Both,
}

impl Direction {
    pub(super) fn has_inbound(self) -> bool {
        self != Self::Outbound
    }

    pub(super) fn has_outbound(self) -> bool {
        self != Self::Inbound
    }

    /// `true` if it includes arriving packets, and `false` if it includes leaving ones.
    pub(super) fn inbound_and_outbound(self) -> impl Iterator<Item = bool> {
        let inbound = self.has_inbound().then_some(true);
        inbound
            .into_iter()
            .chain(self.has_outbound().then_some(false))
    }
}

/// What would carry a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Carrier {
    /// Memory that two processes on this host share. That needs no privilege, so the parts of the
    /// policy that the process may not read are left to the verdict on its handshake.
    SharedMemory,
    /// A ring that receives after the interface's XDP program has run.
    Ring,
    /// The same, or queues of its own on the adapter if that is NVIDIA's.
    RingOrAdapter,
}

/// Everything about a flow that the host's policy can look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Request {
    /// Its addresses and what else routing sees. An unspecified remote address asks for the flows
    /// of all peers at once, which is granted only where nothing filters.
    pub key: RouteKey,
    /// The interface that it would use.
    pub interface: u32,
    /// Which of its packets.
    pub direction: Direction,
    /// What would carry it.
    pub carrier: Carrier,
    /// `SO_PRIORITY`, which `IP_TOS` sets too.
    pub priority: u32,
    /// The socket's group.
    pub gid: Option<u32>,
    /// The socket's `SO_COOKIE`.
    pub cookie: u64,
    /// Whether its packets carry security labels or other IP options.
    pub is_labelled: bool,
    /// Whether its first packets have passed through the kernel in this direction.
    pub kernel_has_carried: bool,
}

impl Request {
    /// For a flow of `shadow` whose first packets the kernel has carried.
    pub fn new(
        shadow: Shadow<'_>,
        key: RouteKey,
        interface: u32,
        direction: Direction,
        carrier: Carrier,
    ) -> Self {
        Self {
            priority: shadow.get(libc::SOL_SOCKET, libc::SO_PRIORITY).unwrap_or(0),
            gid: rustix::fs::fstat(shadow).ok().map(|stat| stat.st_gid),
            cookie: shadow.cookie().unwrap_or(0),
            is_labelled: security::is_labelled(shadow),
            ..Self::without_socket(key, interface, direction, carrier)
        }
    }

    /// For another process's connection on shared memory, which the kernel routes through `interface`.
    pub fn for_listed(socket: &ListedSocket, gid: u32, interface: u32) -> Self {
        let (direction, carrier) = (Direction::Both, Carrier::SharedMemory);
        Self {
            priority: socket.priority,
            gid: Some(gid),
            cookie: socket.cookie,
            ..Self::without_socket(socket.key, interface, direction, carrier)
        }
    }

    pub(crate) fn without_socket(
        key: RouteKey,
        interface: u32,
        direction: Direction,
        carrier: Carrier,
    ) -> Self {
        Self {
            key,
            interface,
            direction,
            carrier,
            priority: 0,
            gid: None,
            cookie: 0,
            is_labelled: false,
            kernel_has_carried: true,
        }
    }

    pub(super) fn is_for_any_peer(&self) -> bool {
        self.key.remote.ip().is_unspecified()
    }

    /// Whether a hand-back [redelivers](crate::Agent::redeliver) what the program has not read.
    pub(super) fn may_be_redelivered(&self) -> bool {
        self.key.transport == Transport::Udp && self.direction.has_inbound()
    }

    pub(super) fn is_same_host(&self) -> bool {
        self.carrier == Carrier::SharedMemory
    }
}

/// The unspecified address and port of the same family.
pub fn anywhere(like: SocketAddr) -> SocketAddr {
    let ip: IpAddr = match like {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    SocketAddr::new(ip, 0)
}
