//! Checksum and segmentation offload in software, for devices that lack them.

use crate::checksum::{self, Checksum};
use crate::{Capabilities, Offload, Pool, Transport, TxError, TxFrame};

pub(crate) const ETHERNET: usize = 14;

const FIN: u8 = 0x01;
const PSH: u8 = 0x08;
const CWR: u8 = 0x80;

impl Offload {
    /// Offset of the checksum field in the transport header.
    pub fn checksum_offset(&self) -> usize {
        match self.transport {
            Transport::Tcp => 16,
            Transport::Udp => 6,
        }
    }

    /// Completes the transport checksum of a frame that passed [`TxFrame::check`].
    pub(crate) fn finish(&self, frame: &mut [u8]) {
        let transport = &mut frame[self.transport_offset.into()..];
        let sum = self.field(checksum::of(transport));
        put(transport, self.checksum_offset(), sum);
    }

    /// RFC 768: a zero in the field means "no checksum".
    pub(crate) fn field(&self, sum: u16) -> u16 {
        if sum == 0 && self.transport == Transport::Udp {
            0xffff
        } else {
            sum
        }
    }

    /// Whether a frame of `len` bytes becomes several packets.
    #[inline]
    pub(crate) fn is_cut(&self, len: usize) -> bool {
        self.segment_size > 0 && len > usize::from(self.header_len) + usize::from(self.segment_size)
    }

    /// How many packets a frame of `len` bytes becomes.
    pub(crate) fn segments(&self, len: usize) -> usize {
        match usize::from(self.segment_size) {
            0 => 1,
            size => (len - usize::from(self.header_len)).div_ceil(size).max(1),
        }
    }

    /// Writes packet number `index` of the frame `whole` to `out`, its checksum still unfinished.
    pub(crate) fn segment(&self, whole: &[u8], index: usize, out: &mut Vec<u8>) {
        let (headers, payload) = whole.split_at(self.header_len.into());
        let tcp = usize::from(self.transport_offset);
        let start = index * usize::from(self.segment_size);
        let end = payload.len().min(start + usize::from(self.segment_size));
        out.clear();
        out.extend_from_slice(headers);
        out.extend_from_slice(&payload[start..end]);
        let len = out.len();

        let network = network_offset(headers);
        let ip = &mut out[network..tcp];
        if self.ipv6 {
            put(ip, 4, (len - network - 40) as u16);
        } else {
            put(ip, 2, (len - network) as u16);
            put(ip, 4, get(ip, 4).wrapping_add(index as u16));
            put(ip, 10, 0);
            put(ip, 10, checksum::of(ip));
        }

        let header = &mut out[tcp..];
        let sequence = u32::from_be_bytes([header[4], header[5], header[6], header[7]]);
        header[4..8].copy_from_slice(&sequence.wrapping_add(start as u32).to_be_bytes());
        if index > 0 {
            header[13] &= !CWR;
        }
        if end < payload.len() {
            header[13] &= !(FIN | PSH);
        }
        // RFC 1624: swap the whole frame's length for this packet's in the pseudo-header sum.
        let mut sum = Checksum::new();
        sum.add_u16(get(header, 16));
        sum.add_u32(!((whole.len() - tcp) as u32));
        sum.add_u32((len - tcp) as u32);
        put(header, 16, sum.fold());
    }
}

impl TxFrame<'_> {
    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.head.len() + self.payload.iter().map(|span| span.len()).sum::<usize>()
    }

    /// Whether its payload is the caller's own memory, which was lent so as not to be copied.
    #[cfg(feature = "packet")]
    #[inline]
    pub(crate) fn borrows(&self, pool: &Pool) -> bool {
        (self.payload.iter()).any(|&span| pool.foreign_key(span).is_some())
    }

    /// The frame's length, if a ring with these capabilities can send it.
    #[inline(always)]
    pub fn check(&self, capabilities: &Capabilities) -> Result<usize, TxError> {
        let len = self.len();
        if self.head.len() < ETHERNET {
            return Err(TxError::Malformed);
        }
        let link = network_offset(self.head);
        if self.payload.len() > capabilities.max_tx_spans || len > link + 40 + 0xffff {
            return Err(TxError::TooLarge);
        }
        let Some(offload) = self.offload else {
            return Ok(len);
        };
        let network = if offload.ipv6 { 40 } else { 20 };
        let (transport, can_segment) = match offload.transport {
            Transport::Tcp => (20, true),
            Transport::Udp => (8, false),
        };
        let start = usize::from(offload.transport_offset);
        if start < link + network
            || !(start + transport..=self.head.len()).contains(&offload.header_len.into())
        {
            return Err(TxError::Malformed);
        }
        if offload.is_cut(len) && (!can_segment || len - link > capabilities.max_tso) {
            return Err(TxError::TooLarge);
        }
        Ok(len)
    }

    /// Writes the frame's bytes to `out`, which has the length that [`Self::check`] gave.
    #[inline(always)]
    pub(crate) fn copy_to(&self, pool: &Pool, out: &mut [u8]) {
        let (head, mut rest) = out.split_at_mut(self.head.len());
        head.copy_from_slice(self.head);
        for &span in self.payload {
            let (bytes, to);
            (bytes, (to, rest)) = (pool.bytes(span), rest.split_at_mut(span.len()));
            // A span that nobody holds reads as empty.
            to[..bytes.len()].copy_from_slice(bytes);
        }
    }

    /// Writes the frame's bytes to `out`, and finishes the transport checksum in the same pass. This
    /// is all that a ring without offloads has to do with a frame that passed [`Self::check`].
    ///
    /// # Panics
    /// If the frame did not pass, or `out` is shorter than the length that the check gave.
    #[inline]
    pub fn finish_to(&self, pool: &Pool, out: &mut [u8]) {
        let Some(offload) = self.offload else {
            return self.copy_to(pool, out);
        };
        let start = usize::from(offload.transport_offset);
        let (mut sum, mut at) = (Checksum::new(), self.head.len());
        out[..at].copy_from_slice(self.head);
        sum.add(&self.head[start..]);
        for &span in self.payload {
            sum.add_and_copy(pool.bytes(span), &mut out[at..]);
            at += span.len();
        }
        put(
            out,
            start + offload.checksum_offset(),
            offload.field(sum.finish()),
        );
    }

    /// Appends the frame's bytes to `out`.
    #[inline(always)]
    pub(crate) fn gather(&self, pool: &Pool, out: &mut Vec<u8>) {
        out.extend_from_slice(self.head);
        for &span in self.payload {
            out.extend_from_slice(pool.bytes(span));
        }
    }
}

/// Where the IP header starts: after the Ethernet header and up to two VLAN tags.
#[inline]
pub(crate) fn network_offset(head: &[u8]) -> usize {
    let is_tag = |at: usize| matches!(head.get(at..at + 2), Some([0x81, 0x00] | [0x88, 0xa8]));
    ETHERNET + 4 * [12, 16].into_iter().take_while(|&at| is_tag(at)).count()
}

pub(crate) fn get(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

pub(crate) fn put(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}
