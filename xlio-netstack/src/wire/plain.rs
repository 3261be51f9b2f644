//! Parses the usual TCP frame in one go: no tag, IP option, fragment or mark, and only ACK, PSH and
//! a timestamp in the layout of RFC 7323 appendix A. Any other frame is left to the full parsers.

use xlio_ring::checksum::Checksum;

use super::ip::CE;
use super::tcp::{ACK, Header, PSH, TIMESTAMP_PREFIX, Timestamp};
use super::{Address, ETHERTYPE_IPV4, ETHERTYPE_IPV6, FlowKey, Seq, TCP, be16, be32, field};

/// Both addresses and both ports, which lie side by side in such a frame.
pub(crate) const ENDS_V4: usize = 12;
pub(crate) const ENDS_V6: usize = 36;

/// A frame of the family whose ends take `ENDS` bytes.
pub(crate) struct Plain<'a, const ENDS: usize> {
    frame: &'a [u8],
    pub ends: &'a [u8; ENDS],
    pub header: Header,
    /// Where the payload starts in the frame, and its length.
    pub offset: usize,
    pub len: usize,
}

impl<'a, const ENDS: usize> Plain<'a, ENDS> {
    const TRANSPORT: usize = 14 + if ENDS == ENDS_V4 { 20 } else { 40 };
    const ADDRESSES: usize = Self::TRANSPORT + 4 - ENDS;

    #[inline(always)]
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        Self::parse_if::<true>(frame).or_else(|| Self::parse_if::<false>(frame))
    }

    /// Takes only a frame with a timestamp, or only one without.
    #[inline(always)]
    pub fn parse_if<const HAS_TIMESTAMP: bool>(frame: &'a [u8]) -> Option<Self> {
        let words: u8 = if HAS_TIMESTAMP { 8 } else { 5 };
        let offset = Self::TRANSPORT + 4 * usize::from(words);
        let headers = frame.get(..offset)?;
        let tcp = &headers[Self::TRANSPORT..];
        if !masked(field(tcp, 12), [0xf0, !PSH, 0, 0], [words << 4, ACK, 0, 0])
            || (HAS_TIMESTAMP && field(tcp, 20) != TIMESTAMP_PREFIX)
        {
            return None;
        }
        let end = if ENDS == ENDS_V4 {
            end_of_v4(headers)
        } else {
            end_of_v6(headers)
        }?;
        let len = frame.get(offset..end)?.len();
        let timestamp = HAS_TIMESTAMP.then(|| Timestamp {
            value: be32(tcp, 24),
            echo: be32(tcp, 28),
        });
        Some(Self {
            frame,
            ends: headers[Self::ADDRESSES..].first_chunk()?,
            header: Header {
                seq: Seq(be32(tcp, 4)),
                ack: Seq(be32(tcp, 8)),
                flags: tcp[13],
                window: be16(tcp, 14),
                timestamp,
            },
            offset,
            len,
        })
    }

    /// The flow, should the frame be plain. It checks so little that it is only good as a hint.
    #[inline(always)]
    pub fn guess_flow(frame: &[u8]) -> Option<FlowKey> {
        let ends = frame.get(Self::ADDRESSES..)?.first_chunk::<ENDS>()?;
        let (ethertype, protocol) = match ENDS {
            ENDS_V4 => (ETHERTYPE_IPV4, frame[23]),
            _ => (ETHERTYPE_IPV6, frame[20]),
        };
        ((be16(frame, 12), protocol) == (ethertype, TCP)).then(|| flow(ends))?
    }

    /// The addresses of the pseudo-header come right before the segment.
    #[inline(always)]
    pub fn has_valid_checksum(&self) -> bool {
        let (mut sum, end) = (Checksum::new(), self.offset + self.len);
        sum.add_u32((end - Self::TRANSPORT) as u32 + u32::from(TCP));
        sum.add(&self.frame[Self::ADDRESSES..end]);
        sum.finish() == 0
    }
}

/// The flow that these ends name, unless an IPv6 packet claims a mapped address.
#[inline(always)]
pub(crate) fn flow<const ENDS: usize>(ends: &[u8; ENDS]) -> Option<FlowKey> {
    let (remote, local) = match ENDS {
        ENDS_V4 => (Address::v4(be32(ends, 0)), Address::v4(be32(ends, 4))),
        _ => (Address::v6(field(ends, 0)), Address::v6(field(ends, 16))),
    };
    (ENDS == ENDS_V4 || !(remote.is_v4() || local.is_v4())).then(|| FlowKey {
        local,
        remote,
        local_port: be16(ends, ENDS - 2),
        remote_port: be16(ends, ENDS - 4),
    })
}

#[inline(always)]
fn masked(bytes: [u8; 4], mask: [u8; 4], expected: [u8; 4]) -> bool {
    u32::from_ne_bytes(bytes) & u32::from_ne_bytes(mask) == u32::from_ne_bytes(expected)
}

/// Where the IP packet ends in the frame.
#[inline(always)]
fn end_of_v4(frame: &[u8]) -> Option<usize> {
    let [high, low] = ETHERTYPE_IPV4.to_be_bytes();
    let plain = masked(
        field(frame, 12),
        [0xff, 0xff, 0xff, 0],
        [high, low, 0x45, 0],
    ) && masked(field(frame, 20), [0x3f, 0xff, 0, 0xff], [0, 0, 0, TCP])
        && frame[15] & CE != CE;
    // A sum of words is 0xffff in one's complement if it is a multiple of that.
    let sum = || {
        (0..5)
            .map(|word| u64::from(u32::from_ne_bytes(field(frame, 14 + 4 * word))))
            .sum::<u64>()
    };
    (plain && sum().is_multiple_of(0xffff)).then(|| 14 + usize::from(be16(frame, 16)))
}

#[inline(always)]
fn end_of_v6(frame: &[u8]) -> Option<usize> {
    let [high, low] = ETHERTYPE_IPV6.to_be_bytes();
    let plain = masked(
        field(frame, 12),
        [0xff, 0xff, 0xf0, 0],
        [high, low, 0x60, 0],
    ) && frame[20] == TCP
        && frame[15] >> 4 & CE != CE;
    plain.then(|| 54 + usize::from(be16(frame, 18)))
}
