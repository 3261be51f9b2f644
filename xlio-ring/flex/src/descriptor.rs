//! A transmit descriptor in eight bytes.

use xlio_ring::{Offload, Transport};

pub const CHECKSUM: u8 = 1;
const UDP: u8 = 2;
const IPV6: u8 = 4;
/// The pusher wants a completion.
pub const REPORT: u8 = 8;
/// The adapter is to write one.
pub const SIGNAL: u8 = 16;
/// Its blocks follow each other, so nobody need walk their chain.
pub const CONTIGUOUS: u8 = 32;

#[derive(Clone, Copy, Default)]
pub struct Descriptor {
    /// The first of a chain of data blocks.
    pub block: u16,
    pub len: u16,
    transport_offset: u8,
    pub header_len: u8,
    pub flags: u8,
}

const _: () = assert!(size_of::<Descriptor>() == 8);

impl Descriptor {
    /// `None` unless the offload is a checksum over headers that lie in the frame's first block.
    #[inline]
    pub fn new(frame: &[u8], offload: Option<Offload>) -> Option<Self> {
        let mut descriptor = Self {
            len: frame.len() as u16,
            ..Self::default()
        };
        let Some(offload) = offload else {
            return Some(descriptor);
        };
        let (is_udp, start) = (
            offload.transport == Transport::Udp,
            offload.transport_offset,
        );
        let is_tag =
            |at: &usize| matches!(frame.get(*at..at + 2), Some([0x81, 0x00] | [0x88, 0xa8]));
        let network = 14
            + 4 * [12, 16].iter().take_while(|at| is_tag(at)).count()
            + if offload.ipv6 { 40 } else { 20 };
        let headers = usize::from(start) + if is_udp { 8 } else { 20 }..=frame.len();
        (offload.segment_size == 0
            && usize::from(start) >= network
            && headers.contains(&offload.header_len.into()))
        .then_some(())?;
        (descriptor.transport_offset, descriptor.header_len) =
            (start as u8, offload.header_len.try_into().ok()?);
        descriptor.flags =
            CHECKSUM | if is_udp { UDP } else { 0 } | if offload.ipv6 { IPV6 } else { 0 };
        Some(descriptor)
    }

    #[inline]
    pub fn offload(&self) -> Option<Offload> {
        (self.flags & CHECKSUM != 0).then(|| {
            Offload::new(
                if self.flags & UDP != 0 {
                    Transport::Udp
                } else {
                    Transport::Tcp
                },
                self.flags & IPV6 != 0,
                self.transport_offset.into(),
                self.header_len.into(),
                0,
            )
        })
    }
}
