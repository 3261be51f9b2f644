//! The TCP header (RFC 9293 section 3.1) and its options (RFC 2018, RFC 7323).

use arrayvec::ArrayVec;

use super::{Seq, be16, be32};
use crate::counters::Discard::{self, Malformed};

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const PSH: u8 = 0x08;
pub(crate) const ACK: u8 = 0x10;
pub(crate) const URG: u8 = 0x20;
pub(crate) const ECE: u8 = 0x40;
pub(crate) const CWR: u8 = 0x80;

/// RFC 7323 section 2.3.
pub(crate) const MAX_SCALE: u8 = 14;
/// The layout of RFC 7323 appendix A: two NOPs, then the timestamp option's kind and length.
pub(super) const TIMESTAMP_PREFIX: [u8; 4] = [1, 1, 8, 10];

pub(crate) type SackBlocks = ArrayVec<(Seq, Seq), 4>;
/// Encoded options other than the timestamp, padded to whole words.
pub(crate) type OptionBytes = ArrayVec<u8, 40>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timestamp {
    pub value: u32,
    pub echo: u32,
}

/// The fields that segments in both directions have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub seq: Seq,
    pub ack: Seq,
    pub flags: u8,
    pub window: u16,
    pub timestamp: Option<Timestamp>,
}

/// The options that count only on a SYN.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SynOptions {
    pub mss: Option<u16>,
    pub scale: Option<u8>,
    pub sack: bool,
}

/// A received segment, without its payload.
#[derive(Clone, Debug)]
pub(crate) struct Segment {
    pub seq: Seq,
    pub ack: Seq,
    pub flags: u8,
    pub window: u16,
    pub urgent: u16,
    pub timestamp: Option<Timestamp>,
    pub syn: SynOptions,
    pub sacks: SackBlocks,
    pub header_len: usize,
    /// Payload bytes.
    pub len: u32,
    /// How many segments were coalesced into this one.
    pub count: u32,
    /// The IP header says Congestion Experienced.
    pub congested: bool,
}

impl Segment {
    /// Parses the front of a segment of `len` bytes.
    pub fn parse(bytes: &[u8], len: usize) -> Result<Self, Discard> {
        let (mut segment, options) = Self::parse_fixed(bytes, len)?;
        segment.parse_options(options);
        Ok(segment)
    }

    /// A segment that [`Plain`](super::plain::Plain) has parsed.
    #[inline(always)]
    pub fn plain(header: Header, len: u32) -> Self {
        Self {
            seq: header.seq,
            ack: header.ack,
            flags: header.flags,
            window: header.window,
            urgent: 0,
            timestamp: header.timestamp,
            syn: SynOptions::default(),
            sacks: SackBlocks::new(),
            header_len: if header.timestamp.is_some() { 32 } else { 20 },
            len,
            count: 1,
            congested: false,
        }
    }

    #[inline(always)]
    fn parse_fixed(bytes: &[u8], len: usize) -> Result<(Self, &[u8]), Discard> {
        let header: &[u8; 20] = bytes.first_chunk().ok_or(Malformed)?;
        let header_len = usize::from(header[12] >> 4) * 4;
        let options = bytes.get(20..header_len).ok_or(Malformed)?;
        let segment = Self {
            seq: Seq(be32(header, 4)),
            ack: Seq(be32(header, 8)),
            flags: header[13],
            window: be16(header, 14),
            urgent: be16(header, 18),
            timestamp: None,
            syn: SynOptions::default(),
            sacks: SackBlocks::new(),
            header_len,
            len: len.checked_sub(header_len).ok_or(Malformed)? as u32,
            count: 1,
            congested: false,
        };
        Ok((segment, options))
    }

    /// As in Linux, a broken option ends the list but not the segment.
    fn parse_options(&mut self, mut options: &[u8]) {
        loop {
            let len = match *options {
                [1, ..] => 1,
                [2..=255, len @ 2..=255, ..] => usize::from(len),
                _ => return,
            };
            let Some((option, rest)) = options.split_at_checked(len) else {
                return;
            };
            options = rest;
            match (option[0], len) {
                (2, 4) => self.syn.mss = Some(be16(option, 2)).filter(|&mss| mss != 0),
                (3, 3) => self.syn.scale = Some(option[2].min(MAX_SCALE)),
                (4, 2) => self.syn.sack = true,
                (5, 10 | 18 | 26 | 34) => {
                    let blocks = option[2..].chunks_exact(8);
                    self.sacks = blocks
                        .map(|block| (Seq(be32(block, 0)), Seq(be32(block, 4))))
                        .collect();
                }
                (8, 10) => {
                    self.timestamp = Some(Timestamp {
                        value: be32(option, 2),
                        echo: be32(option, 6),
                    })
                }
                _ => {}
            }
        }
    }

    /// Whether any of `flags` is set.
    #[inline]
    pub fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    /// The sequence number after it.
    #[inline]
    pub fn end(&self) -> Seq {
        self.seq + self.len + u32::from(self.has(SYN)) + u32::from(self.has(FIN))
    }
}

impl SynOptions {
    pub fn encode(&self) -> OptionBytes {
        let mss = self
            .mss
            .map(u16::to_be_bytes)
            .map(|[high, low]| [2, 4, high, low]);
        let sack = self.sack.then_some([1, 1, 4, 2]);
        let scale = self.scale.map(|shift| [1, 3, 3, shift]);
        [mss, sack, scale].into_iter().flatten().flatten().collect()
    }
}

pub(crate) fn encode_sacks(blocks: &[(Seq, Seq)]) -> OptionBytes {
    let mut bytes = OptionBytes::new();
    if !blocks.is_empty() {
        bytes.extend([1, 1, 5, 2 + 8 * blocks.len() as u8]);
        bytes.extend(
            blocks
                .iter()
                .flat_map(|(start, end)| [start.0, end.0])
                .flat_map(u32::to_be_bytes),
        );
    }
    bytes
}
