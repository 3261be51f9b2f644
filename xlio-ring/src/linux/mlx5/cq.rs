//! Polling a completion queue (CQ) directly.
//!
//! The adapter writes CQEs into a ring, and flips their owner bit at each pass over it. We tell it
//! how far we have read in the CQ's doorbell record, and ask for an interrupt by its doorbell.

use xlio_verbs::mlx5::{Adapter, Layout};
use xlio_verbs::{CompletionChannel, CompletionQueue, Result};
use zerocopy::big_endian::{U16, U32, U64};

use super::barrier;

const SIZE: usize = size_of::<Cqe64>();
/// CQE opcodes.
pub const SENT: u8 = 0;
pub const RECEIVED: u8 = 2;
const RECEIVE_ERROR: u8 = 14;
const INVALID: u8 = 15;

/// `struct mlx5_cqe64` of Linux and rdma-core.
#[repr(C)]
struct Cqe64 {
    _lro: [u8; 12],
    rss_hash_result: U32,
    _hash_type_and_checksum: [u8; 12],
    /// `hds_ip_ext` says which checksums are right, and `l4_l3_hdr_type` which headers there are.
    parsed: [u8; 2],
    _vlan_and_immediate: [u8; 14],
    byte_cnt: U32,
    /// In an error CQE, its last two bytes are the vendor's syndrome and the syndrome.
    timestamp: U64,
    /// A count of dropped frames, above the flow tag.
    sop_drop_qpn: U32,
    wqe_counter: U16,
    _signature: u8,
    /// The opcode, the format, and in the lowest bit the owner.
    op_own: u8,
}

const _: () = assert!(SIZE == 64);

/// A CQE that the adapter has finished. It stays so until [`Cq::release`].
#[derive(Clone, Copy)]
pub struct Cqe(*const u8);

impl Cqe {
    #[inline(always)]
    fn fields(&self) -> &Cqe64 {
        // SAFETY: the adapter leaves a finished CQE alone, and any bytes are valid for it.
        unsafe { &*self.0.cast() }
    }

    /// `op_own`, which the adapter writes last.
    ///
    /// # Safety
    /// It lies in a queue, finished or not.
    #[inline(always)]
    unsafe fn last_byte(self) -> u8 {
        // SAFETY: passed on to the caller.
        unsafe { self.0.add(SIZE - 1).read_volatile() }
    }

    /// The slot after it, for [`Cursor::frame_at`].
    #[inline(always)]
    pub fn following(self) -> Self {
        Self(self.0.wrapping_add(SIZE))
    }

    /// Whether it has this opcode and the plain format.
    #[inline(always)]
    pub fn is(self, opcode: u8) -> bool {
        self.fields().op_own & 0xfc == opcode << 4
    }

    /// Whether the frame is a whole TCP or UDP packet.
    #[inline(always)]
    pub fn is_transport(self) -> bool {
        // Bit 7 marks a fragment, and the three below it name the transport.
        self.fields().parsed[1] as i8 >= 0x10
    }

    pub fn is_udp(self) -> bool {
        self.fields().parsed[1] >> 4 == 2
    }

    /// Whether it reports a frame that was lost while the queue goes on, such as one that was longer
    /// than its buffer. These are the syndromes after which Linux's driver does not recover a queue.
    #[inline(always)]
    pub fn is_frame_error(self) -> bool {
        const LOCAL_QP_OPERATION: u8 = 0x02;
        const LOCAL_PROTECTION: u8 = 0x04;
        const FLUSHED: u8 = 0x05;
        let syndrome = self.error().syndrome;
        self.is(RECEIVE_ERROR)
            && !matches!(syndrome, LOCAL_QP_OPERATION | LOCAL_PROTECTION | FLUSHED)
    }

    /// How many frames found no WQE in the receive queue since the CQE before, up to 255.
    #[inline(always)]
    pub fn drops(self) -> u8 {
        self.fields().sop_drop_qpn.to_bytes()[0]
    }

    #[inline(always)]
    pub fn checksums_ok(self) -> bool {
        self.fields().parsed[0] & 0x06 == 0x06
    }

    /// Whether it is a whole TCP or UDP packet with good checksums.
    #[inline(always)]
    pub fn is_good_transport(self) -> bool {
        u16::from_le_bytes(self.fields().parsed) & 0x8006 == 0x0006
    }

    /// The frame's length. On a striding queue its strides and the filler bit lie above that.
    #[inline(always)]
    pub fn byte_count(self) -> u32 {
        self.fields().byte_cnt.get()
    }

    #[inline(always)]
    pub fn ticks(self) -> u64 {
        self.fields().timestamp.get()
    }

    #[inline(always)]
    pub fn flow_hash(self) -> u32 {
        self.fields().rss_hash_result.get()
    }

    #[inline(always)]
    pub fn flow_tag(self) -> u32 {
        // Loading from the tag's first byte and shifting takes fewer instructions than masking.
        const TAG: usize = std::mem::offset_of!(Cqe64, sop_drop_qpn) + 1;
        // SAFETY: as in `fields`, and the four bytes lie inside the CQE.
        u32::from_be_bytes(unsafe { self.0.add(TAG).cast::<[u8; 4]>().read() }) >> 8
    }

    /// The WQE that it completes. On a striding queue, the frame's first stride.
    #[inline(always)]
    pub fn counter(self) -> u16 {
        self.fields().wqe_counter.get()
    }

    #[inline(always)]
    pub fn error(self) -> CqeError {
        let [.., vendor, syndrome] = self.fields().timestamp.to_bytes();
        CqeError {
            opcode: self.fields().op_own >> 4,
            syndrome,
            vendor,
        }
    }
}

/// An error CQE, or one that is not what had to come next.
#[derive(Clone, Copy, Debug)]
pub struct CqeError {
    opcode: u8,
    syndrome: u8,
    vendor: u8,
}

impl std::fmt::Display for CqeError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            opcode,
            syndrome,
            vendor,
        } = self;
        write!(
            f,
            "CQE opcode {opcode}, syndrome {syndrome:#04x}, vendor syndrome {vendor:#04x}"
        )
    }
}

/// The consumer's position in a CQ.
pub struct Cursor {
    /// The CQE at `index`, and the queue's last.
    next: Cqe,
    last: Cqe,
    /// `op_own` of a received frame's CQE in this pass. The owner bit flips with each.
    received: u8,
    count: u32,
    index: u32,
}

impl Cursor {
    #[inline(always)]
    pub fn peek(&self) -> Option<Cqe> {
        // SAFETY: inside the queue.
        let last = unsafe { self.next.last_byte() };
        // New entries have an invalid opcode.
        if (last ^ self.received) & 1 != 0 || last >> 4 == INVALID {
            return None;
        }
        barrier::from_device();
        Some(self.next)
    }

    /// The next CQE, if it is a received frame.
    #[inline(always)]
    pub fn frame(&self) -> Option<Cqe> {
        // SAFETY: inside the queue.
        unsafe { self.frame_at(self.next) }
    }

    /// # Safety
    /// The CQE is in this pass over the queue.
    #[inline(always)]
    pub unsafe fn frame_at(&self, cqe: Cqe) -> Option<Cqe> {
        // SAFETY: passed on to the caller.
        (unsafe { cqe.last_byte() } == self.received).then(|| {
            barrier::from_device();
            cqe
        })
    }

    /// The next slot, for [`Self::frame_at`], and how many follow it in this pass.
    #[inline(always)]
    pub fn rest_of_pass(&self) -> (Cqe, usize) {
        (self.next, (self.last.0.addr() - self.next.0.addr()) / SIZE)
    }

    /// Whether a CQE is not in the CQ's last slot, and no frame follows it.
    ///
    /// # Safety
    /// It is in this pass over the queue.
    #[inline(always)]
    pub unsafe fn is_single(&self, cqe: Cqe) -> bool {
        // SAFETY: the first check keeps to the pass.
        cqe.0 != self.last.0 && unsafe { self.frame_at(cqe.following()) }.is_none()
    }

    #[inline(always)]
    pub fn advance(&mut self) {
        self.index = self.index.wrapping_add(1);
        if self.next.0 == self.last.0 {
            self.next.0 = self.next.0.wrapping_sub(self.count as usize * SIZE);
            self.received ^= 1;
        }
        self.next = self.next.following();
    }

    /// # Safety
    /// `cqe` is `entries` further on, in this pass.
    #[inline(always)]
    pub unsafe fn skip_to(&mut self, cqe: Cqe, entries: u32) {
        (self.next, self.index) = (cqe, self.index.wrapping_add(entries));
    }
}

pub struct Cq {
    pub cursor: Cursor,
    layout: Layout,
    /// Events taken so far. The adapter ignores an arming that does not know of the last one.
    pub events: u32,
    pub queue: CompletionQueue,
}

// SAFETY: the pointers lead into the queue that it keeps, and are written only through `&mut`.
unsafe impl Send for Cq {}
// SAFETY: as above.
unsafe impl Sync for Cq {}

impl Cq {
    pub fn new(adapter: &impl Adapter, entries: u32, channel: &CompletionChannel) -> Result<Self> {
        let (queue, layout) = adapter.completion_queue(entries, channel)?;
        let cursor = Cursor {
            next: Cqe(layout.entries),
            last: Cqe(layout
                .entries
                .wrapping_add((layout.count as usize).wrapping_sub(1) * SIZE)),
            received: RECEIVED << 4,
            count: layout.count,
            index: 0,
        };
        Ok(Self {
            cursor,
            layout,
            events: 0,
            queue,
        })
    }

    /// Whether libmlx5 made 64-byte CQEs, which its environment variables can override.
    pub fn has_expected_format(&self) -> bool {
        self.layout.stride as usize == SIZE && self.layout.count.is_power_of_two()
    }

    /// Lets the adapter reuse the entries before the cursor.
    #[inline]
    pub fn release(&mut self) {
        barrier::from_device();
        // SAFETY: the doorbell record's consumer index is ours to write.
        unsafe {
            self.layout
                .doorbell_record
                .write_volatile((self.cursor.index & 0x00ff_ffff).to_be())
        };
    }

    /// Skips all that waits.
    pub fn discard(&mut self) {
        while self.cursor.peek().is_some() {
            self.cursor.advance();
        }
        self.release();
    }

    /// Asks for an event once there is a CQE at the cursor.
    pub fn arm(&mut self) {
        let request = (self.events & 3) << 28 | self.cursor.index & 0x00ff_ffff;
        // SAFETY: the doorbell record's second word and the doorbell are the queue's.
        unsafe {
            self.layout
                .doorbell_record
                .add(1)
                .write_volatile(request.to_be());
            barrier::ring_doorbell(
                self.layout.doorbell,
                (u64::from(request) << 32 | u64::from(self.layout.number)).to_be(),
            );
        }
    }
}
