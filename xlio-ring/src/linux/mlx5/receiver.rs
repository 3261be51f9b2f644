//! A receive queue, plain or striding. It is always full: a buffer that is done goes straight back,
//! or a spare in its place.

use std::ops::Range;

use xlio_verbs::mlx5::{self, Layout};
use xlio_verbs::raw::WorkQueue;
use xlio_verbs::{CompletionChannel, Result};

use super::barrier;
use super::buffers::Buffers;
use super::clock::Conversion;
use super::completions::{Completions, Cqe, Fault, RECEIVED};
use super::filter::ReceiveFilter;
use super::keys::Keys;
use crate::pool::Relender;
use crate::{Buf, Pool, RingStats, RxPiece};

const FILLER: u32 = 1 << 31;

pub struct Receiver {
    layout: Layout,
    /// The buffer in each WQE.
    posted: Vec<u32>,
    /// WQEs used up.
    finished: u32,
    /// The next one's buffer, and where in that the next frame starts.
    buffer: u32,
    next: *mut u8,
    /// The address before which frames are [usual](Self::lend_usual), or 0 until a run has found
    /// that there is a spare.
    run_end: usize,
    /// The bytes in a stride, and in a buffer.
    stride: usize,
    capacity: usize,
    /// Every frame needs a closer look, or has a buffer of its own.
    strict: bool,
    /// Its port is a bond's, and not in use.
    standby: bool,
    /// Frames received here.
    pub frames: u64,
    pub queue: WorkQueue,
    pub completions: Completions,
}

// SAFETY: the pointers lead into the queue that it keeps, and are written only through `&mut`.
unsafe impl Send for Receiver {}
// SAFETY: as above.
unsafe impl Sync for Receiver {}

/// What a ring's receivers share.
pub struct ReceiveState {
    pub buffers: Buffers,
    pub filter: ReceiveFilter,
    pub stats: RingStats,
}

impl Receiver {
    pub fn new(keys: &Keys, channel: &CompletionChannel, buffers: &mut Buffers) -> Result<Self> {
        let (domain, shape) = (&keys.domain, buffers.shape);
        // A buffer is posted again only after its CQEs are read, so this cannot overflow.
        let completions = Completions::new(
            domain.device(),
            shape.buffers << shape.strides_shift,
            channel,
        )?;
        let queue = match shape.is_striding() {
            true => mlx5::striding_queue(
                domain,
                &completions.queue,
                shape.buffers,
                shape.stride_shift,
                shape.strides_shift,
            )?,
            false => WorkQueue::new(domain, &completions.queue, shape.buffers)?,
        };
        Ok(Self {
            layout: Layout::of_work_queue(&queue)?,
            posted: buffers
                .spare
                .split_off(buffers.spare.len() - shape.buffers as usize),
            finished: 0,
            buffer: 0,
            next: std::ptr::null_mut(),
            run_end: 0,
            stride: 1 << shape.stride_shift,
            capacity: 1 << shape.buffer_shift(),
            strict: false,
            standby: false,
            frames: 0,
            queue,
            completions,
        })
    }

    /// Whether the library made the format that this file writes.
    pub fn is_plain(&self, buffers: &Buffers) -> bool {
        let size = if buffers.shape.is_striding() { 32 } else { 16 };
        self.layout.stride == size
            && self.layout.count == buffers.shape.buffers
            && self.completions.is_plain()
    }

    /// Posts every WQE of an empty queue.
    pub fn fill(&mut self, buffers: &Buffers, keys: &Keys) {
        let size = self.layout.stride as usize;
        for (slot, &buffer) in self.posted.iter().enumerate() {
            // A striding WQE starts with 16 reserved bytes.
            let mut whole = [0; 32];
            whole[16..20].copy_from_slice(&(1u32 << buffers.shape.buffer_shift()).to_be_bytes());
            whole[20..24].copy_from_slice(&keys.regions[0]);
            whole[24..].copy_from_slice(&(buffers.start(buffer) as u64).to_be_bytes());
            // SAFETY: `is_plain` has checked the count and the size.
            unsafe {
                self.layout
                    .entries
                    .add(slot * size)
                    .copy_from(whole[32 - size..].as_ptr(), size)
            };
        }
        self.move_to(0, buffers);
        self.announce();
    }

    pub fn set_role(&mut self, standby: bool, strict: bool) {
        (self.standby, self.strict) = (standby, standby || strict);
        if self.strict {
            self.run_end = 0;
        }
    }

    #[inline(always)]
    fn move_to(&mut self, wqe: u32, buffers: &Buffers) {
        self.finished = wqe;
        self.buffer = self.posted[self.slot()];
        (self.next, self.run_end) = (buffers.start(self.buffer), 0);
    }

    #[inline(always)]
    fn announce(&mut self) {
        barrier::to_device();
        // SAFETY: the record's first word is ours to write.
        unsafe {
            self.layout
                .record
                .write_volatile((self.finished.wrapping_add(self.layout.count) & 0xffff).to_be())
        };
    }

    /// Starts afresh after an error.
    pub fn restart(&mut self, buffers: &mut Buffers, keys: &Keys) -> Result<()> {
        self.queue.reset()?;
        self.completions.discard();
        self.retire(buffers);
        self.queue.start()?;
        self.fill(buffers, keys);
        Ok(())
    }

    #[inline(always)]
    fn slot(&self) -> usize {
        (self.finished & (self.layout.count - 1)) as usize
    }

    /// Moves on from a WQE, and puts a spare in it if its buffer has frames on loan.
    fn retire(&mut self, buffers: &mut Buffers) {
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
        self.completions.cursor.peek().is_some()
    }

    /// Takes the next CQE, whatever it is, if `batch` has room for a frame. False if it took none.
    #[inline(always)]
    pub fn receive_any(
        &mut self,
        batch: &mut Vec<RxPiece>,
        pool: &mut Pool,
        rx: &mut ReceiveState,
        clock: &Conversion,
    ) -> std::result::Result<bool, Fault> {
        let Some(cqe) = self
            .completions
            .cursor
            .peek()
            .filter(|_| batch.len() < batch.capacity())
        else {
            return Ok(false);
        };
        let finished = self.finished;
        if !self.receive_one(cqe, batch, pool, rx, clock) {
            return Err(cqe.fault());
        }
        self.completions.release();
        if self.finished != finished {
            self.announce();
        }
        Ok(true)
    }

    /// The usual case: a sound, untagged frame that leaves room in its buffer, lent with the record
    /// of one that has come back. Moves `start` past it. Without `buffers`, that loan must have been
    /// from the same buffer.
    ///
    /// # Safety
    /// `cqe` is a received frame, and `start` where the last one ended.
    #[inline(always)]
    unsafe fn lend_usual(
        &self,
        cqe: Cqe,
        start: &mut *mut u8,
        loans: &mut Relender<'_>,
        buffers: Option<&mut Buffers>,
    ) -> Option<Buf> {
        // A filler's mark makes it too large.
        let bytes = cqe.byte_count();
        let size = (bytes >> 16) as usize * self.stride;
        // SAFETY: the first check keeps the frame inside the buffer, which is not posted again while
        // it has loans. Owners are buffers' numbers.
        unsafe {
            if start.addr() + size >= self.run_end
                || !cqe.is_sound()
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
    /// `count` frames were lent from `bytes`, and `cqe` follows theirs in the same lap.
    #[inline(always)]
    unsafe fn account(
        &mut self,
        loans: Relender<'_>,
        count: usize,
        bytes: Range<*mut u8>,
        cqe: Cqe,
    ) {
        loans.finish(bytes.end.addr() - bytes.start.addr());
        (self.next, self.frames) = (bytes.end, self.frames + count as u64);
        // SAFETY: passed on to the caller.
        unsafe { self.completions.cursor.skip_to(cqe, count as u32) };
    }

    /// Takes one frame, if it is usual. That spares a request or a reply the setting up of a run.
    ///
    /// # Safety
    /// `cqe` is the cursor's frame, and not the last of its lap.
    #[inline(always)]
    pub unsafe fn receive_lone(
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
                && let Some(buf) = self.lend_usual(cqe, &mut start, &mut loans, None)
            {
                self.account(loans, 1, from..start, cqe.following());
                batch
                    .as_mut_ptr()
                    .add(filled)
                    .write(describe(buf, true, cqe, clock));
                batch.set_len(filled + 1);
                self.completions.release();
                return true;
            }
        }
        false
    }

    /// Appends usual frames to `batch` without growing it.
    #[inline(never)]
    pub fn receive_run(
        &mut self,
        batch: &mut Vec<RxPiece>,
        pool: &mut Pool,
        buffers: &mut Buffers,
        clock: &Conversion,
    ) {
        // Drops are reported with the first frame of a new WQE, and a run never crosses into one.
        let is_usual = (self.completions.cursor.frame()).is_some_and(|cqe| cqe.drops() == 0);
        if self.strict || !is_usual || !buffers.can_lend() {
            self.run_end = 0;
            return;
        }
        self.run_end = buffers.start(self.buffer).addr() + self.capacity;
        let Some(mut loans) = pool.relender(self.capacity) else {
            return;
        };
        let (cursor, filled, mut start) = (&self.completions.cursor, batch.len(), self.next);
        let (mut cqe, most) = cursor.rest_of_lap();
        // SAFETY: `last` keeps to the lap and the batch.
        unsafe {
            let first = batch.as_mut_ptr().add(filled);
            let (mut piece, last) = (first, first.add(most.min(batch.capacity() - filled)));
            while piece != last
                && cursor.frame_at(cqe).is_some()
                && let Some(buf) = self.lend_usual(cqe, &mut start, &mut loans, Some(buffers))
            {
                piece.write(describe(buf, true, cqe, clock));
                (piece, cqe) = (piece.add(1), cqe.following());
            }
            let count = piece.offset_from_unsigned(first);
            batch.set_len(filled + count);
            self.account(loans, count, self.next..start, cqe);
        }
        self.completions.release();
    }

    /// Any case. False if the CQE reports that the queue has failed, or is not what must come next.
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
        self.completions.cursor.advance();
        rx.stats.rx_drops += u64::from(cqe.drops());
        if !is_filler {
            // SAFETY: the checks above keep the frame inside its buffer.
            let buf = unsafe { self.admit(cqe, (start, len, size), buffer, pool, rx) };
            self.frames += u64::from(buf.is_some());
            batch.extend(buf.map(|buf| RxPiece {
                flow_hash: cqe.flow_hash(),
                ..describe(buf, cqe.checksums_ok(), cqe, clock)
            }));
        }
        self.next = start.wrapping_add(size as usize);
        if offset + size == capacity {
            self.retire(&mut rx.buffers);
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
        self.completions.cursor.advance();
        rx.stats.rx_drops += 1;
        self.next = next;
        if next == end {
            self.retire(&mut rx.buffers);
        }
        true
    }

    /// Lends a frame that is for the caller, or copies it if no buffer could stand in for its own.
    ///
    /// # Safety
    /// `len` of the `size` bytes at `start` are a frame that the adapter has put in `buffer`.
    #[inline(always)]
    unsafe fn admit(
        &self,
        cqe: Cqe,
        (start, len, size): (*mut u8, u32, u32),
        buffer: u32,
        pool: &mut Pool,
        rx: &mut ReceiveState,
    ) -> Option<Buf> {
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
        buf,
        more: false,
        checksum_ok,
        segment_size: 0,
        timestamp: clock.nanoseconds(cqe.ticks()),
        flow_tag: cqe.flow_tag(),
        flow_hash: 0,
    }
}
