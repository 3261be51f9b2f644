//! The boundary between the stack and the sockets above it.

mod errors;
mod open;
mod snapshot;
mod tcp;
mod udp;

pub use errors::*;
pub use open::*;
pub use snapshot::*;
pub use tcp::*;
pub use udp::*;

use crate::Instant;

pub(crate) mod sealed {
    /// Keeps other crates from implementing the stack's traits, so that those can gain methods.
    pub trait Sealed {}
}

/// A protocol stack on one ring, driven entirely by its caller.
///
/// Socket calls queue frames on the ring; [`flush`](Self::flush) or [`poll`](Self::poll) sends them.
/// The caller steers flows to the ring. Packets of an unknown flow are dropped, never answered.
///
/// These four calls are all that an event loop needs. Sockets are made and moved, and their bytes sent
/// and received, through [`TcpStack`], [`TcpOpen`] and [`UdpStack`]. What else can be done to one
/// socket is on [`TcpControl`](crate::TcpControl) and [`UdpControl`](crate::UdpControl). The traits
/// are sealed: only [`NetStack`](crate::NetStack) implements them.
pub trait Stack: sealed::Sealed {
    /// Receives one batch, runs due timers and flushes. Returns how many frames came in.
    fn poll(&mut self, now: Instant) -> usize;

    /// Hands everything that may be sent to the device.
    fn flush(&mut self, now: Instant);

    /// When [`poll`](Self::poll) is due even if no frame arrives. Cheap, and may be early.
    fn next_deadline(&self) -> Option<Instant>;

    /// The next socket to which something happened. Events of one socket are merged.
    fn next_event(&mut self) -> Option<Event>;
}

/// Something happened to a socket. Raised where Linux would wake the socket's waiters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The value given when the socket was made.
    pub token: u64,
    /// What happened: each arrival of data raises `READABLE` anew.
    pub what: Readiness,
}

bitflags::bitflags! {
    /// A socket's condition. The first five have the values and meaning of `poll`'s flags.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Readiness: u32 {
        /// `POLLIN`.
        const READABLE = 0x1;
        /// `POLLOUT`.
        const WRITABLE = 0x4;
        /// `POLLERR`.
        const ERROR = 0x8;
        /// `POLLHUP`.
        const HANG_UP = 0x10;
        /// `POLLRDHUP`.
        const READ_HANG_UP = 0x2000;
        /// The connection has reached TIME-WAIT or CLOSED.
        const FINISHED = 1 << 16;
        /// The peer sent urgent data, which this stack leaves unacknowledged: export the connection.
        const URGENT = 1 << 17;
        /// Only in events: the peer has acknowledged bytes of a connection that sent without copying.
        const ACKNOWLEDGED = 1 << 18;
        /// Only in events: an ICMP error waits to be [taken](crate::NetStack::take_icmp).
        const ICMP = 1 << 19;
    }
}

/// What a firewall sees of an ICMP or ICMPv6 message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct IcmpHeader {
    /// Its sender.
    pub source: std::net::IpAddr,
    /// Its type.
    pub kind: u8,
    /// Its code.
    pub code: u8,
}

/// The first hop towards a destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// Our Ethernet address.
    pub source: [u8; 6],
    /// The next hop's Ethernet address.
    pub destination: [u8; 6],
    /// Largest IP packet.
    pub mtu: u32,
    /// IPv4's TTL or IPv6's hop limit.
    pub hop_limit: u8,
    /// IPv4's TOS or IPv6's traffic class.
    pub traffic_class: u8,
    /// IPv6's flow label, in the low 20 bits.
    pub flow_label: u32,
    /// TCP leaves IPv4's Don't Fragment flag off.
    pub may_fragment: bool,
    /// An 802.1Q tag to insert.
    pub vlan: Option<u16>,
    /// A TCP connection sends and receives nothing on it, as if every segment were lost.
    pub blocked: bool,
}

impl Path {
    /// An untagged path with a hop limit of 64.
    pub const fn new(source: [u8; 6], destination: [u8; 6], mtu: u32) -> Self {
        Self {
            source,
            destination,
            mtu,
            hop_limit: 64,
            traffic_class: 0,
            flow_label: 0,
            may_fragment: false,
            vlan: None,
            blocked: false,
        }
    }
}

/// What a receive call does with the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecvMode {
    /// Copies and removes them.
    Consume,
    /// Copies and leaves them.
    Peek,
    /// Removes as many as the buffers would hold, without copying.
    Discard,
}
