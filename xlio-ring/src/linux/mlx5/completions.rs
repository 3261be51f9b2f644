//! Reading a completion queue directly.

use xlio_verbs::mlx5::{self, Layout};
use xlio_verbs::{CompletionChannel, CompletionQueue, Device, Result};

use super::barrier;

const SIZE: usize = 64;
pub const SENT: u8 = 0;
pub const RECEIVED: u8 = 2;
const RECEIVE_ERROR: u8 = 14;
const INVALID: u8 = 15;

/// A CQE that the adapter has finished. It stays so until [`Completions::release`].
#[derive(Clone, Copy)]
pub struct Cqe(*const u8);

impl Cqe {
    #[inline(always)]
    fn field<T: Copy, const AT: usize>(self) -> T {
        const { assert!(AT + size_of::<T>() <= SIZE && AT.is_multiple_of(align_of::<T>())) };
        // SAFETY: inside the CQE, and aligned as the CQE is.
        unsafe { self.0.add(AT).cast::<T>().read() }
    }

    /// The byte that the adapter writes last.
    ///
    /// # Safety
    /// It lies in a queue, finished or not.
    #[inline(always)]
    unsafe fn last_byte(self) -> u8 {
        // SAFETY: passed on to the caller.
        unsafe { self.0.add(SIZE - 1).read_volatile() }
    }

    /// The place after it, for [`Cursor::frame_at`].
    #[inline(always)]
    pub fn following(self) -> Self {
        Self(self.0.wrapping_add(SIZE))
    }

    /// Whether it has this opcode and the plain format.
    #[inline(always)]
    pub fn is(self, opcode: u8) -> bool {
        self.field::<u8, 63>() & 0xfc == opcode << 4
    }

    /// Whether the frame is a whole TCP or UDP packet.
    #[inline(always)]
    pub fn is_transport(self) -> bool {
        // Bit 7 marks a fragment, and the three below it name the transport.
        self.field::<i8, 29>() >= 0x10
    }

    pub fn is_udp(self) -> bool {
        self.field::<u8, 29>() >> 4 == 2
    }

    /// Whether it reports a frame that was lost while the queue goes on, such as one that was longer
    /// than its buffer. These are the syndromes after which Linux's driver does not recover a queue.
    #[inline(always)]
    pub fn is_frame_error(self) -> bool {
        const LOCAL_QP_OPERATION: u8 = 0x02;
        const LOCAL_PROTECTION: u8 = 0x04;
        const FLUSHED: u8 = 0x05;
        let syndrome = self.field::<u8, 55>();
        self.is(RECEIVE_ERROR)
            && !matches!(syndrome, LOCAL_QP_OPERATION | LOCAL_PROTECTION | FLUSHED)
    }

    /// How many frames found no WQE in the receive queue since the CQE before, up to 255.
    #[inline(always)]
    pub fn drops(self) -> u8 {
        self.field::<_, 56>()
    }

    #[inline(always)]
    pub fn checksums_ok(self) -> bool {
        self.field::<u8, 28>() & 0x06 == 0x06
    }

    /// Whether it is a whole TCP or UDP packet with good checksums.
    #[inline(always)]
    pub fn is_sound(self) -> bool {
        u16::from_le(self.field::<_, 28>()) & 0x8006 == 0x0006
    }

    /// The frame's length. On a striding queue its strides and the filler bit lie above that.
    #[inline(always)]
    pub fn byte_count(self) -> u32 {
        u32::from_be(self.field::<_, 44>())
    }

    #[inline(always)]
    pub fn ticks(self) -> u64 {
        u64::from_be(self.field::<_, 48>())
    }

    #[inline(always)]
    pub fn flow_hash(self) -> u32 {
        u32::from_be(self.field::<_, 12>())
    }

    #[inline(always)]
    pub fn flow_tag(self) -> u32 {
        u32::from_be_bytes(self.field::<_, 57>()) >> 8
    }

    /// The descriptor that it completes. On a striding queue, the frame's first stride.
    #[inline(always)]
    pub fn counter(self) -> u16 {
        u16::from_be(self.field::<_, 60>())
    }

    pub fn fault(self) -> Fault {
        Fault {
            opcode: self.field::<u8, 63>() >> 4,
            syndrome: self.field::<_, 55>(),
            vendor: self.field::<_, 54>(),
        }
    }
}

/// A completion that reports an error, or makes no sense.
#[derive(Clone, Copy, Debug)]
pub struct Fault {
    opcode: u8,
    syndrome: u8,
    vendor: u8,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self {
            opcode,
            syndrome,
            vendor,
        } = self;
        write!(
            f,
            "completion opcode {opcode}, syndrome {syndrome:#04x}, vendor syndrome {vendor:#04x}"
        )
    }
}

/// A place in the queue.
pub struct Cursor {
    /// The CQE at `index`, and the queue's last.
    next: Cqe,
    last: Cqe,
    /// The last byte of a received frame's CQE in this lap. Its low bit flips with each.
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
    /// The CQE is in this lap of the queue.
    #[inline(always)]
    pub unsafe fn frame_at(&self, cqe: Cqe) -> Option<Cqe> {
        // SAFETY: passed on to the caller.
        (unsafe { cqe.last_byte() } == self.received).then(|| {
            barrier::from_device();
            cqe
        })
    }

    /// The next place, for [`Self::frame_at`], and how many follow it in this lap.
    #[inline(always)]
    pub fn rest_of_lap(&self) -> (Cqe, usize) {
        (self.next, (self.last.0.addr() - self.next.0.addr()) / SIZE)
    }

    /// Whether a CQE is not its lap's last, and no frame follows it.
    ///
    /// # Safety
    /// It is in this lap of the queue.
    #[inline(always)]
    pub unsafe fn is_lone(&self, cqe: Cqe) -> bool {
        // SAFETY: the first check keeps to the lap.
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
    /// `cqe` is `entries` further on, in this lap.
    #[inline(always)]
    pub unsafe fn skip_to(&mut self, cqe: Cqe, entries: u32) {
        (self.next, self.index) = (cqe, self.index.wrapping_add(entries));
    }
}

pub struct Completions {
    pub cursor: Cursor,
    layout: Layout,
    /// Events taken so far. The adapter ignores an arming that does not know of the last one.
    pub events: u32,
    pub queue: CompletionQueue,
}

// SAFETY: the pointers lead into the queue that it keeps, and are written only through `&mut`.
unsafe impl Send for Completions {}
// SAFETY: as above.
unsafe impl Sync for Completions {}

impl Completions {
    pub fn new(device: &Device, entries: u32, channel: &CompletionChannel) -> Result<Self> {
        let queue = mlx5::completion_queue(device, entries, Some(channel))?;
        let layout = Layout::of_completion_queue(&queue)?;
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

    /// Whether the library made the format that was asked for.
    pub fn is_plain(&self) -> bool {
        self.layout.stride as usize == SIZE && self.layout.count.is_power_of_two()
    }

    /// Lets the adapter reuse the entries before the cursor.
    #[inline]
    pub fn release(&mut self) {
        barrier::from_device();
        // SAFETY: the record's first word is ours to write.
        unsafe {
            self.layout
                .record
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
        // SAFETY: the record's second word and the register are the queue's.
        unsafe {
            self.layout.record.add(1).write_volatile(request.to_be());
            barrier::ring(
                self.layout.register,
                (u64::from(request) << 32 | u64::from(self.layout.number)).to_be(),
            );
        }
    }
}
