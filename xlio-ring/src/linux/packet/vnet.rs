//! `struct virtio_net_hdr`, which precedes each frame on a socket with `PACKET_VNET_HDR`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::TxFrame;

pub const LEN: usize = size_of::<Header>();

const NEEDS_CSUM: u8 = 1;
const DATA_VALID: u8 = 2;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;
const GSO_ECN: u8 = 0x80;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    flags: u8,
    gso_type: u8,
    hdr_len: u16,
    pub gso_size: u16,
    csum_start: u16,
    csum_offset: u16,
}

impl Header {
    /// Asks the kernel for the offloads of a checked frame of `len` bytes.
    #[inline]
    pub fn new(frame: &TxFrame<'_>, len: usize) -> Self {
        let mut header = Self::default();
        let Some(offload) = frame.offload else {
            return header;
        };
        (header.flags, header.hdr_len) = (NEEDS_CSUM, offload.header_len);
        header.csum_start = offload.transport_offset;
        header.csum_offset = offload.checksum_offset() as u16;
        if offload.is_cut(len) {
            // TCP's CWR flag has the same value.
            let ecn = frame.head[usize::from(offload.transport_offset) + 13] & GSO_ECN;
            header.gso_type = ecn | if offload.ipv6 { GSO_TCPV6 } else { GSO_TCPV4 };
            header.gso_size = offload.segment_size;
        }
        header
    }

    /// Whether a received frame's checksum was verified, or was never computed on this host.
    pub fn checksum_ok(&self) -> bool {
        self.flags & (NEEDS_CSUM | DATA_VALID) != 0
    }
}
