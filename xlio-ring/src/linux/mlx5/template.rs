//! WQE templates for the transmit fast path.
//!
//! Nearly every frame has the same header lengths and offload as the last one. So those are checked,
//! and the WQE's layout is worked out from them, only when they change.

use super::wqe::{self, DS, EthOffloads, Head};
use crate::offload::ETHERNET;
use crate::{Offload, Transport, TxFrame};

/// The WQE of a frame that needs no segmentation and has all its headers in its head.
#[derive(Clone, Copy)]
pub struct WqeTemplate {
    head: usize,
    offload: u64,
    /// The longest payload, and the shortest that gets a data segment instead of going inline.
    pub max_payload: usize,
    pub min_gathered: usize,
    /// The start of the Ethernet segment, with the whole head inside.
    pub ethernet: [u8; DS],
    /// Where the data segment then lies, and the WQE's DS count and bytes of the SQ with it.
    pub data_segment_at: usize,
    pub ds_count: u64,
    pub footprint: usize,
}

#[inline(always)]
fn bits(offload: &Option<Offload>) -> u64 {
    const { assert!(size_of::<Transport>() + size_of::<bool>() + 3 * size_of::<u16>() == 8) };
    const { assert!(size_of::<Offload>() == 8) };
    // SAFETY: its fields fill the eight bytes. None of them has all bits set, as two are flags.
    offload.as_ref().map_or(u64::MAX, |offload| unsafe {
        std::mem::transmute_copy::<Offload, u64>(offload)
    })
}

impl WqeTemplate {
    /// Fits no frame.
    pub const NONE: Self = Self {
        head: usize::MAX,
        offload: 0,
        max_payload: 0,
        min_gathered: 0,
        ethernet: [0; _],
        data_segment_at: 0,
        ds_count: 0,
        footprint: 0,
    };

    /// The template of a valid frame, for packets of up to `max_packet` bytes.
    #[inline(always)]
    pub fn of(frame: &TxFrame<'_>, max_packet: usize, max_inline: usize) -> Option<Self> {
        let head = Head::new(frame.head)?.len();
        let mut max_payload = max_packet.checked_sub(head)?;
        if let Some(offload) = frame.offload {
            let start = usize::from(offload.transport_offset);
            let network = if offload.ipv6 { 40 } else { 20 };
            let transport = if offload.transport == Transport::Tcp {
                20
            } else {
                8
            };
            (usize::from(offload.header_len) == head
                && start >= ETHERNET + network
                && start + transport <= head)
                .then_some(())?;
            if offload.segment_size != 0 {
                max_payload = max_payload.min(offload.segment_size.into());
            }
        }
        let offloads = EthOffloads {
            checksums: frame.offload.is_some(),
            segment_size: 0,
        };
        let size = wqe::after(head) + DS;
        Some(Self {
            head,
            offload: bits(&frame.offload),
            max_payload,
            min_gathered: (max_inline + 1).saturating_sub(head),
            ethernet: wqe::ethernet(offloads, head),
            data_segment_at: size - DS,
            ds_count: (size / DS) as u64,
            footprint: wqe::footprint(size),
        })
    }

    /// The head of a frame that fits this template, whatever its payload.
    #[inline(always)]
    pub fn head<'a>(&self, frame: &TxFrame<'a>) -> Option<Head<'a>> {
        // SAFETY: `of` has seen a head of this length.
        (frame.head.len() == self.head && bits(&frame.offload) == self.offload)
            .then(|| unsafe { Head::new(frame.head).unwrap_unchecked() })
    }
}
