//! UDP's side of the boundary.

use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;

use super::sealed::Sealed;
use crate::store::Key;
use crate::{Instant, Path, RecvMode, UdpError};

/// The UDP calls of a [`Stack`](crate::Stack). Addresses are as on the wire, never IPv4-mapped.
pub trait UdpStack: Sealed {
    /// Makes a receive queue of at most `buffer` bytes. It hears nothing until it is
    /// [bound](crate::UdpControl::bind).
    ///
    /// Each datagram counts 128 bytes more than its length. An empty queue takes any datagram.
    fn udp_open(&mut self, buffer: u32, token: u64) -> UdpId;

    /// Sends one datagram, in fragments if the path needs them. No queue is needed for this.
    fn udp_send(
        &mut self,
        now: Instant,
        header: &UdpHeader,
        data: &[IoSlice<'_>],
    ) -> Result<(), UdpError>;

    /// Takes the oldest datagram. What does not fit `into` is cut off.
    fn udp_recv(
        &mut self,
        id: UdpId,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Option<Datagram>;

    /// Like [`udp_recv`](Self::udp_recv), and appends the datagrams that came with the oldest, as
    /// `UDP_GRO` does: up to 64 of one flow and size, of which the last may be shorter. Only those
    /// that fit `into` whole are appended.
    fn udp_recv_coalesced(
        &mut self,
        id: UdpId,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Option<Datagram>;

    /// Puts a datagram that [`udp_recv`](Self::udp_recv) gave whole at the end of the queue again.
    /// That raises no event.
    fn udp_requeue(&mut self, id: UdpId, datagram: &Datagram, payload: &[u8]);

    /// The length of the oldest datagram, if there is one.
    fn udp_pending(&self, id: UdpId) -> Option<usize>;
}

/// Names a UDP receive queue. A stale id names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct UdpId(pub(crate) Key);

/// Where and how a datagram goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UdpHeader {
    /// Our address.
    pub source: SocketAddr,
    /// The receiver's.
    pub destination: SocketAddr,
    /// The first hop.
    pub path: Path,
    /// Cut the data into datagrams of this size, like `UDP_SEGMENT`. 0 sends one.
    pub segment_size: u16,
    /// Fail rather than fragment.
    pub dont_fragment: bool,
    /// Set IPv4's Don't Fragment flag on a datagram that fits the path's MTU (RFC 1191 section 2).
    pub discovers_mtu: bool,
}

impl UdpHeader {
    /// One datagram, which may be fragmented.
    pub const fn new(source: SocketAddr, destination: SocketAddr, path: Path) -> Self {
        Self {
            source,
            destination,
            path,
            segment_size: 0,
            dont_fragment: false,
            discovers_mtu: true,
        }
    }
}

/// What is known of a received datagram.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Datagram {
    /// Its whole length, even if it was cut off.
    pub len: usize,
    /// If several datagrams were coalesced, the length of each but the last. Otherwise 0.
    pub segment_size: u16,
    /// The sender.
    pub source: SocketAddr,
    /// The address that it was sent to.
    pub destination: SocketAddr,
    /// IPv4's TTL or IPv6's hop limit.
    pub hop_limit: u8,
    /// IPv4's TOS or IPv6's traffic class.
    pub traffic_class: u8,
    /// Arrival in nanoseconds of `CLOCK_REALTIME`, or 0 when the ring does not say.
    pub timestamp: u64,
    /// Datagrams that this queue had dropped for lack of room when this one arrived.
    pub drops: u32,
}
