//! Parses Ethernet, 802.1Q, IPv4 (RFC 791) and IPv6 (RFC 8200).

use xlio_ring::checksum::{self, Checksum};
use xlio_ring::{Pool, Span};

use super::{
    Address, ETHERTYPE_IPV4, ETHERTYPE_IPV6, ETHERTYPE_VLAN, FRAGMENT, FlowKey, be16, be32, field,
    fold,
};
use crate::counters::Discard::{self, BadChecksum, Malformed, Unsupported};

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const DESTINATION_OPTIONS: u8 = 60;
const MAX_EXTENSIONS: usize = 8;

/// The ECN field's codepoints (RFC 3168 section 5).
pub(crate) const ECT: u8 = 0b10;
pub(crate) const CE: u8 = 0b11;

/// An IP packet whose headers were checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Packet {
    pub source: Address,
    pub destination: Address,
    pub protocol: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    /// The VLAN identifier, or 0.
    pub vlan: u16,
    /// Where the payload starts in the frame.
    pub offset: usize,
    /// The payload's length, without link padding.
    pub len: usize,
    pub fragment: Option<Fragment>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Fragment {
    pub id: u32,
    pub offset: u16,
    pub more: bool,
}

impl Packet {
    /// The flow of a transport header that starts with both ports.
    #[inline]
    pub fn flow(&self, header: &[u8]) -> FlowKey {
        FlowKey {
            local: self.destination,
            remote: self.source,
            local_port: be16(header, 2),
            remote_port: be16(header, 0),
        }
    }

    /// Checks a transport checksum that covers the pseudo-header and all of `spans`.
    #[inline(always)]
    pub fn verify(&self, pool: &Pool, spans: impl Iterator<Item = Span>) -> Result<(), Discard> {
        let mut sum = Checksum::new();
        if self.protocol != super::ICMP {
            sum.add_u16(fold(
                self.source.sum() + self.destination.sum() + u64::from(self.protocol),
            ));
            sum.add_u32(self.len as u32);
        }
        spans.for_each(|span| sum.add(pool.bytes(span)));
        if sum.finish() == 0 {
            Ok(())
        } else {
            Err(BadChecksum)
        }
    }
}

/// The sender's Ethernet address.
pub(crate) fn link_source(frame: &[u8]) -> [u8; 6] {
    field(frame, 6)
}

/// Whether a frame was sent to a multicast or broadcast Ethernet address.
pub(crate) fn link_is_group(frame: &[u8]) -> bool {
    frame.first().is_some_and(|byte| byte & 1 == 1)
}

/// Parses a frame of `frame_len` bytes, of which `head` holds all headers.
pub(crate) fn parse(head: &[u8], frame_len: usize) -> Result<Packet, Discard> {
    if head.len() < 18 {
        return Err(Malformed);
    }
    let (ethertype, vlan, start) = match be16(head, 12) {
        ETHERTYPE_VLAN => (be16(head, 16), be16(head, 14) & 0xfff, 18),
        ethertype => (ethertype, 0, 14),
    };
    let mut packet = match ethertype {
        ETHERTYPE_IPV4 => parse_v4(&head[start..])?,
        ETHERTYPE_IPV6 => parse_v6(&head[start..])?,
        _ => return Err(Unsupported),
    };
    packet.offset += start;
    packet.vlan = vlan;
    if packet.offset + packet.len > frame_len {
        return Err(Malformed);
    }
    Ok(packet)
}

#[inline(always)]
pub(super) fn parse_v4(bytes: &[u8]) -> Result<Packet, Discard> {
    let header: &[u8; 20] = bytes.first_chunk().ok_or(Malformed)?;
    let offset = if header[0] == 0x45 {
        let words = header.as_chunks::<4>().0.iter();
        if fold(words.map(|word| u64::from(u32::from_ne_bytes(*word))).sum()) != 0xffff {
            return Err(BadChecksum);
        }
        20
    } else {
        skip_v4_options(bytes)?
    };
    let fragment = be16(header, 6);
    Ok(Packet {
        source: Address::v4(be32(header, 12)),
        destination: Address::v4(be32(header, 16)),
        protocol: header[9],
        hop_limit: header[8],
        traffic_class: header[1],
        vlan: 0,
        offset,
        len: usize::from(be16(header, 2))
            .checked_sub(offset)
            .ok_or(Malformed)?,
        fragment: (fragment & 0x3fff != 0).then(|| Fragment {
            id: be16(header, 4).into(),
            offset: fragment << 3,
            more: fragment & 0x2000 != 0,
        }),
    })
}

#[cold]
fn skip_v4_options(bytes: &[u8]) -> Result<usize, Discard> {
    let [first @ 0x46..=0x4f, ..] = *bytes else {
        return Err(Malformed);
    };
    let header = bytes.get(..usize::from(first & 0xf) * 4).ok_or(Malformed)?;
    if checksum::of(header) != 0 {
        return Err(BadChecksum);
    }
    let mut options = &header[20..];
    loop {
        options = match *options {
            [] | [0, ..] => return Ok(header.len()),
            [1, ..] => &options[1..],
            // Source routes, which Linux refuses too (RFC 7126 sections 4.3 and 4.4).
            [131 | 137, ..] => return Err(Unsupported),
            [_, len @ 2..=255, ..] => options.get(len.into()..).ok_or(Malformed)?,
            _ => return Err(Malformed),
        };
    }
}

#[inline(always)]
pub(super) fn parse_v6(bytes: &[u8]) -> Result<Packet, Discard> {
    let header: &[u8; 40] = bytes.first_chunk().ok_or(Malformed)?;
    let packet = Packet {
        source: Address::v6(field(header, 8)),
        destination: Address::v6(field(header, 24)),
        protocol: header[6],
        hop_limit: header[7],
        traffic_class: (be16(header, 0) >> 4) as u8,
        vlan: 0,
        offset: 40,
        len: be16(header, 4).into(),
        fragment: None,
    };
    if header[0] >> 4 != 6 || packet.source.is_v4() || packet.destination.is_v4() {
        return Err(Malformed);
    }
    match packet.protocol {
        HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS => skip_extensions(bytes, packet),
        _ => Ok(packet),
    }
}

/// RFC 8200 section 4.
#[cold]
fn skip_extensions(bytes: &[u8], mut packet: Packet) -> Result<Packet, Discard> {
    for count in 0..=MAX_EXTENSIONS {
        let kind = packet.protocol;
        if packet.fragment.is_some()
            || !matches!(kind, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS)
        {
            return Ok(packet);
        }
        let rest = &bytes[packet.offset..];
        let units = if kind == FRAGMENT {
            0
        } else {
            be16(rest, 0) & 0xff
        };
        let header = rest.get(..usize::from(units + 1) * 8).ok_or(Malformed)?;
        match kind {
            HOP_BY_HOP if count > 0 => return Err(Malformed),
            // Segments are left, so the packet is not for us yet.
            ROUTING if header[3] != 0 => return Err(Unsupported),
            // RFC 5095 deprecates type 0, and stock firewalls drop it.
            ROUTING if header[2] == 0 => return Err(Unsupported),
            ROUTING => {}
            FRAGMENT => {
                let word = be16(header, 2);
                // RFC 6946: a fragment that is the whole packet is handled apart from others.
                packet.fragment = (word & 0xfff9 != 0).then(|| Fragment {
                    id: be32(header, 4),
                    offset: word & !7,
                    more: word & 1 != 0,
                });
            }
            _ => skip_v6_options(&header[2..])?,
        }
        packet.protocol = header[0];
        packet.offset += header.len();
        packet.len = packet.len.checked_sub(header.len()).ok_or(Malformed)?;
    }
    Err(Unsupported)
}

/// RFC 8200 section 4.2: an unknown option may be skipped only if its two high bits are clear.
fn skip_v6_options(mut options: &[u8]) -> Result<(), Discard> {
    loop {
        options = match *options {
            [] => return Ok(()),
            [0, ..] => &options[1..],
            [0x40..=0xff, ..] => return Err(Unsupported),
            [_, len, ..] => options.get(usize::from(len) + 2..).ok_or(Malformed)?,
            _ => return Err(Malformed),
        };
    }
}
