//! What the descriptors of frames with alike headers have in common.
//!
//! Nearly every frame has the same header lengths and offload as the last one, so those are checked,
//! and what follows from them is worked out, only when they change.

use super::descriptor::{self, Head, UNIT, Work};
use crate::offload::ETHERNET;
use crate::{Offload, Transport, TxFrame};

/// A form of single packets that have all their headers in the head.
#[derive(Clone, Copy)]
pub struct Form {
    head: usize,
    offload: u64,
    /// The longest payload, and the shortest that is not copied.
    pub max_payload: usize,
    pub min_pointed: usize,
    /// The start of the Ethernet segment, with the whole head inside.
    pub ethernet: [u8; UNIT],
    /// Where the pointer then lies, and the descriptor's units and footprint with it.
    pub pointer_at: usize,
    pub units: u64,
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

impl Form {
    /// Fits no frame.
    pub const NONE: Self = Self {
        head: usize::MAX,
        offload: 0,
        max_payload: 0,
        min_pointed: 0,
        ethernet: [0; _],
        pointer_at: 0,
        units: 0,
        footprint: 0,
    };

    /// The form of a well-formed frame, for packets of up to `max_packet` bytes.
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
        let work = Work {
            checksums: frame.offload.is_some(),
            segment_size: 0,
        };
        let size = descriptor::after(head) + UNIT;
        Some(Self {
            head,
            offload: bits(&frame.offload),
            max_payload,
            min_pointed: (max_inline + 1).saturating_sub(head),
            ethernet: descriptor::ethernet(work, head),
            pointer_at: size - UNIT,
            units: (size / UNIT) as u64,
            footprint: descriptor::footprint(size),
        })
    }

    /// The head of a frame that has this form, whatever its payload.
    #[inline(always)]
    pub fn head<'a>(&self, frame: &TxFrame<'a>) -> Option<Head<'a>> {
        // SAFETY: `of` has seen a head of this length.
        (frame.head.len() == self.head && bits(&frame.offload) == self.offload)
            .then(|| unsafe { Head::new(frame.head).unwrap_unchecked() })
    }
}
