//! Which frames a ring takes.

use std::net::SocketAddr;

use crate::Transport;

/// Incoming packets for one socket. Addresses are as on the wire: never IPv4-mapped or wildcard.
///
/// A TCP flow includes the ICMP errors that quote it. A ring that is not
/// [exclusive](crate::Capabilities::exclusive) also takes the fragments sent to a UDP flow's
/// address; an exclusive ring leaves them to the kernel, unless the address is multicast or
/// broadcast, where both get a copy of everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Flow {
    /// TCP or UDP.
    pub transport: Transport,
    /// The packets' destination.
    pub local: SocketAddr,
    /// Their source, or `None` for any.
    pub remote: Option<SocketAddr>,
}
