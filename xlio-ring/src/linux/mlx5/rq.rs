//! A receive queue (RQ). Each WQE has one buffer: for one frame, or on a striding RQ for many.
//!
//! Frames are lent to the caller where the adapter put them. The RQ is always full: when a WQE is
//! used up, it is posted again at once, with a spare buffer if its own still has frames on loan.
//!
//! `receive_any` handles every CQE. `receive_single` and `receive_burst` are fast paths for untagged
//! TCP and UDP with good checksums, in the middle of a striding buffer.

use std::ops::Range;

use xlio_verbs::mlx5::{Adapter, Layout, StrideShape};
use xlio_verbs::raw::WorkQueue;
use xlio_verbs::{CompletionChannel, Result};
use zerocopy::IntoBytes;
use zerocopy::big_endian::{U32, U64};

use super::barrier;
use super::buffers::Buffers;
use super::clock::Conversion;
use super::cq::{Cq, Cqe, CqeError, RECEIVED};
use super::filter::ReceiveFilter;
use super::keys::Keys;
use crate::pool::Relender;
use crate::{Buf, Pool, RingStats, RxPiece};

/// In a CQE's byte count: it has no frame, and only uses up the strides that were too few for the next.
const FILLER: u32 = 1 << 31;

/// `struct mlx5_wqe_data_seg`.
#[derive(Default, IntoBytes)]
#[repr(C)]
struct DataSegment {
    byte_count: U32,
    lkey: [u8; 4],
    address: U64,
}

/// A frame in a receive buffer.
struct Placed {
    start: *mut u8,
    len: u32,
    /// The bytes of the strides that it takes.
    size: u32,
}

pub struct Rq {
    layout: Layout,
    /// The buffer in each WQE.
    posted: Vec<u32>,
    /// WQEs used up.
    finished: u32,
    /// The next one's buffer, and where in that the next frame starts.
    buffer: u32,
    next: *mut u8,
    /// The address before which frames may take the [fast path](Self::lend_fast), or 0 until a
    /// burst has found that there is a spare buffer.
    fast_end: usize,
    /// The bytes in a stride, and in a buffer.
    stride: usize,
    capacity: usize,
    /// The fast paths are off: every frame has to be filtered or hashed, or has a buffer of its own.
    slow_path_only: bool,
    /// Its port is a bond's, and not in use.
    standby: bool,
    /// Frames received here.
    pub frames: u64,
    pub queue: WorkQueue,
    pub cq: Cq,
}

// SAFETY: the pointers lead into the queue that it keeps, and are written only through `&mut`.
unsafe impl Send for Rq {}
// SAFETY: as above.
unsafe impl Sync for Rq {}

/// What the RQs of a ring's ports share.
pub struct ReceiveState {
    pub buffers: Buffers,
    pub filter: ReceiveFilter,
    pub stats: RingStats,
}

impl Rq {
    pub fn new(
        adapter: &impl Adapter,
        channel: &CompletionChannel,
        buffers: &mut Buffers,
    ) -> Result<Self> {
        let shape = buffers.shape;
        // A buffer is posted again only after its CQEs are read, so this cannot overflow.
        let cq = Cq::new(adapter, shape.buffers << shape.strides_shift, channel)?;
        let striding = shape.is_striding().then_some(StrideShape {
            stride_bytes: shape.stride_shift,
            strides: shape.strides_shift,
        });
        let (queue, layout) = adapter.receive_queue(&cq.queue, shape.buffers, striding)?;
        Ok(Self {
            layout,
            posted: buffers
                .spare
                .split_off(buffers.spare.len() - shape.buffers as usize),
            finished: 0,
            buffer: 0,
            next: std::ptr::null_mut(),
            fast_end: 0,
            stride: 1 << shape.stride_shift,
            capacity: 1 << shape.buffer_shift(),
            slow_path_only: false,
            standby: false,
            frames: 0,
            queue,
            cq,
        })
    }

    /// Whether libmlx5 made the format that this file writes.
    pub fn has_expected_format(&self, buffers: &Buffers) -> bool {
        let size = if buffers.shape.is_striding() { 32 } else { 16 };
        self.layout.stride == size
            && self.layout.count == buffers.shape.buffers
            && self.cq.has_expected_format()
    }

    /// Posts every WQE of an empty queue.
    pub fn fill(&mut self, buffers: &Buffers, keys: &Keys) {
        let size = self.layout.stride as usize;
        for (slot, &buffer) in self.posted.iter().enumerate() {
            let segment = DataSegment {
                byte_count: U32::new(1 << buffers.shape.buffer_shift()),
                lkey: keys.regions[0],
                address: U64::new(buffers.start(buffer) as u64),
            };
            // A striding WQE starts with 16 reserved bytes.
            let whole: [u8; 32] = zerocopy::transmute!([DataSegment::default(), segment]);
            // SAFETY: `has_expected_format` has checked the count and the size.
            unsafe {
                self.layout
                    .entries
                    .add(slot * size)
                    .copy_from(whole[32 - size..].as_ptr(), size)
            };
        }
        self.move_to(0, buffers);
        self.update_doorbell_record();
    }

    pub fn set_role(&mut self, standby: bool, slow_path_only: bool) {
        (self.standby, self.slow_path_only) = (standby, standby || slow_path_only);
        if self.slow_path_only {
            self.fast_end = 0;
        }
    }

    #[inline(always)]
    fn move_to(&mut self, wqe: u32, buffers: &Buffers) {
        self.finished = wqe;
        self.buffer = self.posted[self.slot()];
        (self.next, self.fast_end) = (buffers.start(self.buffer), 0);
    }

    #[inline(always)]
    fn update_doorbell_record(&mut self) {
        barrier::to_device();
        // SAFETY: the doorbell record's first word is ours to write.
        unsafe {
            self.layout
                .doorbell_record
                .write_volatile((self.finished.wrapping_add(self.layout.count) & 0xffff).to_be())
        };
    }

    /// Starts afresh after an error.
    pub fn restart(&mut self, buffers: &mut Buffers, keys: &Keys) -> Result<()> {
        self.queue.reset()?;
        self.cq.discard();
        self.repost(buffers);
        self.queue.start()?;
        self.fill(buffers, keys);
        Ok(())
    }

    #[inline(always)]
    fn slot(&self) -> usize {
        (self.finished & (self.layout.count - 1)) as usize
    }

    /// Moves on from a WQE, and puts a spare in it if its buffer has frames on loan.
    fn repost(&mut self, buffers: &mut Buffers) {
        let slot = self.slot();
        let users = &mut buffers.users[self.posted[slot] as usize];
        // Nothing is lent unless there is a spare.
        if let Some(spare) = buffers.spare.pop_if(|_| *users > 1) {
            (*users, self.posted[slot]) = (*users - 1, spare);
            let (end, address) = (
                (slot + 1) * self.layout.stride as usize,
                buffers.start(spare) as u64,
            );
            // SAFETY: the address ends the WQE, which the adapter is done with.
            unsafe {
                self.layout
                    .entries
                    .add(end - 8)
                    .cast::<u64>()
                    .write(address.to_be())
            };
        }
        self.move_to(self.finished.wrapping_add(1), buffers);
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.cq.cursor.peek().is_some()
    }

    /// Takes the next CQE, whatever it is, if `batch` has room for a frame. False if it took none.
    #[inline(always)]
    pub fn receive_any(
        &mut self,
        batch: &mut Vec<RxPiece>,
        pool: &mut Pool,
        rx: &mut ReceiveState,
        clock: &Conversion,
    ) -> std::result::Result<bool, CqeError> {
        let Some(cqe) = self
            .cq
            .cursor
            .peek()
            .filter(|_| batch.len() < batch.capacity())
        else {
            return Ok(false);
        };
        let finished = self.finished;
        if !self.receive_one(cqe, batch, pool, rx, clock) {
            return Err(cqe.error());
        }
        self.cq.release();
        if self.finished != finished {
            self.update_doorbell_record();
        }
        Ok(true)
    }

    /// Lends an untagged frame with good checksums that leaves room in its buffer, reusing the pool
    /// entry of a loan that has come back. Moves `start` past it. Without `buffers`, that loan must
    /// have been from the same buffer.
    ///
    /// # Safety
    /// `cqe` is a received frame, and `start` where the last one ended.
    #[inline(always)]
    unsafe fn lend_fast(
        &self,
        cqe: Cqe,
        start: &mut *mut u8,
        loans: &mut Relender<'_>,
        buffers: Option<&mut Buffers>,
    ) -> Option<Buf> {
        // The filler bit makes it too large.
        let bytes = cqe.byte_count();
        let size = (bytes >> 16) as usize * self.stride;
        // SAFETY: the first check keeps the frame inside the buffer, which is not posted again while
        // it has loans. Owners are buffers' numbers.
        unsafe {
            if start.addr() + size >= self.fast_end
                || !cqe.is_good_transport()
                || start.add(12).cast::<[u8; 2]>().read() == [0x81, 0]
            {
                return None;
            }
            let owner = loans.returned()?;
            if *owner != self.buffer {
                std::hint::cold_path();
                let buffers = buffers?;
                buffers.end_loan(*owner);
                *buffers.users.get_unchecked_mut(self.buffer as usize) += 1;
                *owner = self.buffer;
            }
            // A length beyond the strides would make the frame read as empty.
            let buf = loans.lend(*start, bytes & 0xffff, size as u32);
            *start = start.add(size);
            Some(buf)
        }
    }

    /// # Safety
    /// `count` frames were lent from `bytes`, and `cqe` follows theirs in the same pass.
    #[inline(always)]
    unsafe fn finish_fast(
        &mut self,
        loans: Relender<'_>,
        count: usize,
        bytes: Range<*mut u8>,
        cqe: Cqe,
    ) {
        loans.finish(bytes.end.addr() - bytes.start.addr());
        (self.next, self.frames) = (bytes.end, self.frames + count as u64);
        // SAFETY: passed on to the caller.
        unsafe { self.cq.cursor.skip_to(cqe, count as u32) };
    }

    /// Takes one frame on the fast path. That spares a request or a reply the setting up of a burst.
    ///
    /// # Safety
    /// `cqe` is the cursor's frame, and not the last of its pass.
    #[inline(always)]
    pub unsafe fn receive_single(
        &mut self,
        cqe: Cqe,
        batch: &mut Vec<RxPiece>,
        pool: &mut Pool,
        clock: &Conversion,
    ) -> bool {
        let (filled, from, mut start) = (batch.len(), self.next, self.next);
        // SAFETY: passed on to the caller, and the first check keeps to the batch.
        unsafe {
            if filled != batch.capacity()
                && let Some(mut loans) = pool.relender(self.capacity)
                && let Some(buf) = self.lend_fast(cqe, &mut start, &mut loans, None)
            {
                self.finish_fast(loans, 1, from..start, cqe.following());
                batch
                    .as_mut_ptr()
                    .add(filled)
                    .write(describe(buf, true, cqe, clock));
                batch.set_len(filled + 1);
                self.cq.release();
                return true;
            }
        }
        false
    }

    /// Appends frames to `batch` without growing it, for as long as they suit the fast path.
    #[inline(never)]
    pub fn receive_burst(
        &mut self,
        batch: &mut Vec<RxPiece>,
        pool: &mut Pool,
        buffers: &mut Buffers,
        clock: &Conversion,
    ) {
        // Drops are reported with the first frame of a new WQE, and a burst never crosses into one.
        let is_fast = (self.cq.cursor.frame()).is_some_and(|cqe| cqe.drops() == 0);
        if self.slow_path_only || !is_fast || !buffers.can_lend() {
            self.fast_end = 0;
            return;
        }
        self.fast_end = buffers.start(self.buffer).addr() + self.capacity;
        let Some(mut loans) = pool.relender(self.capacity) else {
            return;
        };
        let (cursor, filled, mut start) = (&self.cq.cursor, batch.len(), self.next);
        let (mut cqe, most) = cursor.rest_of_pass();
        // SAFETY: `last` keeps to the pass and the batch.
        unsafe {
            let first = batch.as_mut_ptr().add(filled);
            let (mut piece, last) = (first, first.add(most.min(batch.capacity() - filled)));
            while piece != last
                && cursor.frame_at(cqe).is_some()
                && let Some(buf) = self.lend_fast(cqe, &mut start, &mut loans, Some(buffers))
            {
                piece.write(describe(buf, true, cqe, clock));
                (piece, cqe) = (piece.add(1), cqe.following());
            }
            let count = piece.offset_from_unsigned(first);
            batch.set_len(filled + count);
            self.finish_fast(loans, count, self.next..start, cqe);
        }
        self.cq.release();
    }

    /// The slow path. False if the CQE reports that the queue has failed, or is not what must come next.
    #[inline(always)]
    fn receive_one(
        &mut self,
        cqe: Cqe,
        batch: &mut Vec<RxPiece>,
        pool: &mut Pool,
        rx: &mut ReceiveState,
        clock: &Conversion,
    ) -> bool {
        let (shape, bytes) = (rx.buffers.shape, cqe.byte_count());
        let (offset, strides, len) = match shape.is_striding() {
            true => (
                u32::from(cqe.counter()) << shape.stride_shift,
                bytes >> 16 & 0x3fff,
                bytes & 0xffff,
            ),
            false => (0, 1, bytes),
        };
        let (size, capacity) = (strides << shape.stride_shift, self.capacity as u32);
        let (buffer, start) = (self.buffer, self.next);
        if cqe.is_frame_error() {
            return self.skip_lost_frame(size, rx);
        }
        let is_filler = shape.is_striding() && bytes & FILLER != 0;
        if !cqe.is(RECEIVED)
            || rx.buffers.start(buffer).wrapping_add(offset as usize) != start
            || offset + size > capacity
            || len > size && !is_filler
        {
            return false;
        }
        self.cq.cursor.advance();
        rx.stats.rx_drops += u64::from(cqe.drops());
        if !is_filler {
            // SAFETY: the checks above keep the frame inside its buffer.
            let buf = unsafe { self.admit(cqe, Placed { start, len, size }, buffer, pool, rx) };
            self.frames += u64::from(buf.is_some());
            batch.extend(buf.map(|buf| RxPiece {
                flow_hash: cqe.flow_hash(),
                ..describe(buf, cqe.checksums_ok(), cqe, clock)
            }));
        }
        self.next = start.wrapping_add(size as usize);
        if offset + size == capacity {
            self.repost(&mut rx.buffers);
        }
        true
    }

    /// Passes over the `size` bytes that a lost frame has used up. False if the buffer has fewer.
    #[cold]
    fn skip_lost_frame(&mut self, size: u32, rx: &mut ReceiveState) -> bool {
        let end = rx.buffers.start(self.buffer).wrapping_add(self.capacity);
        let next = self.next.wrapping_add(size as usize);
        if next > end {
            return false;
        }
        self.cq.cursor.advance();
        rx.stats.rx_drops += 1;
        self.next = next;
        if next == end {
            self.repost(&mut rx.buffers);
        }
        true
    }

    /// Lends a frame that is for the caller, or copies it if no buffer could stand in for its own.
    ///
    /// # Safety
    /// The adapter has put the frame in `buffer`.
    #[inline(always)]
    unsafe fn admit(
        &self,
        cqe: Cqe,
        frame: Placed,
        buffer: u32,
        pool: &mut Pool,
        rx: &mut ReceiveState,
    ) -> Option<Buf> {
        let Placed { start, len, size } = frame;
        // SAFETY: passed on to the caller. Nobody else knows of the frame yet.
        let whole = unsafe { std::slice::from_raw_parts_mut(start, len as usize) };
        let frame = rx.filter.admit(whole, cqe, self.standby, pool)?;
        let skipped = len - frame.len() as u32;
        rx.buffers.collect(pool);
        if rx.buffers.can_lend() {
            // SAFETY: as above.
            let lent = unsafe {
                pool.lend_bytes(frame.as_mut_ptr(), len - skipped, size - skipped, buffer)
            };
            if lent.is_some() {
                rx.buffers.users[buffer as usize] += 1;
                return lent;
            }
        }
        let Some(mut buf) = pool.alloc(frame.len()) else {
            rx.stats.rx_drops += 1;
            return None;
        };
        pool.append(&mut buf, frame);
        Some(buf)
    }
}

#[inline(always)]
fn describe(buf: Buf, checksum_ok: bool, cqe: Cqe, clock: &Conversion) -> RxPiece {
    RxPiece {
        checksum_ok,
        timestamp: clock.nanoseconds(cqe.ticks()),
        flow_tag: cqe.flow_tag(),
        ..RxPiece::new(buf)
    }
}
