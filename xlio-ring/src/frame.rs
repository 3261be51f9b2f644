//! Frames on their way in and out.

use crate::{Buf, Span};

/// The key of [`RxPiece::flow_hash`]: the usual one for receive-side scaling.
pub const HASH_KEY: [u8; 40] =
    *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\
    \xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";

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
    /// The Toeplitz hash of its addresses and ports with [`HASH_KEY`], or 0 when the device does not say.
    pub flow_hash: u32,
}

impl RxPiece {
    /// A whole frame of which the device says nothing more: its checksum has yet to be verified.
    #[inline]
    pub const fn new(buf: Buf) -> Self {
        Self {
            buf,
            more: false,
            checksum_ok: false,
            segment_size: 0,
            timestamp: 0,
            flow_tag: 0,
            flow_hash: 0,
        }
    }
}

/// A frame to send: `head` followed by `payload`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TxFrame<'a> {
    /// Copied at once: all headers, and any payload that is not in the pool.
    pub head: &'a [u8],
    /// Read until the device is done.
    pub payload: &'a [Span],
    /// Work left to the ring. With `None` the frame goes out as it is.
    pub offload: Option<Offload>,
}

impl<'a> TxFrame<'a> {
    /// A frame with these fields.
    #[inline]
    pub const fn new(head: &'a [u8], payload: &'a [Span], offload: Option<Offload>) -> Self {
        Self {
            head,
            payload,
            offload,
        }
    }
}

/// The part of a frame that the ring finishes.
///
/// The headers describe the whole frame, the IPv4 header checksum is complete, and the transport
/// checksum field holds the folded, uncomplemented pseudo-header sum (length included).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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

impl Offload {
    /// An offload with these fields.
    #[inline]
    pub const fn new(
        transport: Transport,
        ipv6: bool,
        transport_offset: u16,
        header_len: u16,
        segment_size: u16,
    ) -> Self {
        Self {
            transport,
            ipv6,
            transport_offset,
            header_len,
            segment_size,
        }
    }
}

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub enum Transport {
    /// RFC 9293.
    Tcp,
    /// RFC 768.
    Udp,
}
