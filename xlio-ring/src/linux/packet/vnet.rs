//! `struct virtio_net_hdr`, which precedes each frame on a socket with `PACKET_VNET_HDR`.

use crate::TxFrame;

pub const LEN: usize = 10;

const NEEDS_CSUM: u8 = 1;
const DATA_VALID: u8 = 2;
const GSO_TCPV4: u8 = 1;
const GSO_TCPV6: u8 = 4;
const GSO_ECN: u8 = 0x80;

/// The header that asks the kernel for the offloads of a checked frame of `len` bytes.
#[inline]
pub fn header(frame: &TxFrame<'_>, len: usize) -> [u8; LEN] {
    let mut bytes = [0; LEN];
    let Some(offload) = frame.offload else {
        return bytes;
    };
    bytes[0] = NEEDS_CSUM;
    bytes[2..4].copy_from_slice(&offload.header_len.to_ne_bytes());
    bytes[6..8].copy_from_slice(&offload.transport_offset.to_ne_bytes());
    bytes[8..].copy_from_slice(&(offload.checksum_offset() as u16).to_ne_bytes());
    if offload.is_cut(len) {
        // TCP's CWR flag has the same value.
        let ecn = frame.head[usize::from(offload.transport_offset) + 13] & GSO_ECN;
        bytes[1] = ecn | if offload.ipv6 { GSO_TCPV6 } else { GSO_TCPV4 };
        bytes[4..6].copy_from_slice(&offload.segment_size.to_ne_bytes());
    }
    bytes
}

/// Whether a received frame's checksum was verified, or was never computed on this host.
pub fn checksum_ok(header: &[u8; LEN]) -> bool {
    header[0] & (NEEDS_CSUM | DATA_VALID) != 0
}

pub fn segment_size(header: &[u8; LEN]) -> u16 {
    u16::from_ne_bytes([header[4], header[5]])
}
