//! Frames on their way in and out.

use crate::{Buf, Span};

/// A received frame, or one piece of it. All headers lie in the first piece.
#[derive(Debug)]
#[non_exhaustive]
pub struct RxPiece {
    /// The bytes. The first piece starts with the Ethernet header.
    pub buf: Buf,
    /// The frame continues in the next piece. The other fields count only on the first.
    pub more: bool,
    /// The TCP or UDP checksum needs no check: it was verified, or the frame never left the host.
    pub checksum_ok: bool,
    /// Payload bytes in each original packet, when several were coalesced. Otherwise 0.
    pub segment_size: u16,
    /// Arrival in nanoseconds of `CLOCK_REALTIME`, or 0 when the device does not say.
    pub timestamp: u64,
    /// What `AnyRing::flow_tag` gives for the flow that the device matched, or 0 when it does not say.
    pub flow_tag: u32,
}

/// A frame to send: `head` followed by `payload`.
#[derive(Clone, Copy, Debug)]
pub struct TxFrame<'a> {
    /// Copied at once: all headers, and any payload that is not in the pool.
    pub head: &'a [u8],
    /// Read until the device is done.
    pub payload: &'a [Span],
    /// Work left to the ring. With `None` the frame goes out as it is.
    pub offload: Option<Offload>,
}

/// The part of a frame that the ring finishes.
///
/// The headers describe the whole frame, the IPv4 header checksum is complete, and the transport
/// checksum field holds the folded, uncomplemented pseudo-header sum (length included).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offload {
    /// The protocol whose checksum to finish.
    pub transport: Transport,
    /// Whether the network header is IPv6.
    pub ipv6: bool,
    /// Offset of the transport header in the frame.
    pub transport_offset: u16,
    /// Length of all headers.
    pub header_len: u16,
    /// Payload bytes in each TCP segment, or 0 to send one packet.
    pub segment_size: u16,
}

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Transport {
    /// RFC 9293.
    Tcp,
    /// RFC 768.
    Udp,
}
