//! A receive queue, plain or striding. It is always full: a buffer that is done goes straight back,
//! or a spare in its place.

use xlio_verbs::mlx5::{self, Layout};
use xlio_verbs::raw::WorkQueue;
use xlio_verbs::{CompletionChannel, Result};

use super::barrier;
use super::buffers::Buffers;
use super::clock::Conversion;
use super::completions::{Completions, Entry, Fault, RECEIVED};
use super::keys::Keys;
use super::screen::Screen;
use crate::{Buf, Pool, RingStats, RxPiece};

const FILLER: u32 = 1 << 31;

pub struct Receiver {
    layout: Layout,
    /// The buffer in each descriptor.
    posted: Vec<u32>,
    /// Descriptors used up.
    finished: u32,
    /// Bytes of the next one's buffer that are used up.
    offset: u32,
    /// Every frame needs a closer look, or has a buffer of its own.
    pub strict: bool,
    /// Its port is a bond's, and not in use.
    pub standby: bool,
    pub queue: WorkQueue,
    pub completions: Completions,
}

// SAFETY: the pointers lead into the queue that it keeps, and are written only through `&mut`.
unsafe impl Send for Receiver {}
// SAFETY: as above.
unsafe impl Sync for Receiver {}

/// What a ring's receivers share.
pub struct Intake {
    pub buffers: Buffers,
    pub screen: Screen,
    pub stats: RingStats,
}

impl Receiver {
    pub fn new(keys: &Keys, channel: &CompletionChannel, buffers: &mut Buffers) -> Result<Self> {
        let (domain, shape) = (&keys.domain, buffers.shape);
        // A buffer is posted again only after its entries are read, so this cannot overflow.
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
            offset: 0,
            strict: false,
            standby: false,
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

    /// Posts every descriptor of an empty queue.
    pub fn fill(&mut self, buffers: &Buffers, keys: &Keys) {
        let size = self.layout.stride as usize;
        for (slot, &buffer) in self.posted.iter().enumerate() {
            // A striding descriptor starts with 16 reserved bytes.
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
        (self.finished, self.offset) = (0, 0);
        self.announce();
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

    /// Moves on from a descriptor, and puts a spare in it if its buffer has frames on loan.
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
            // SAFETY: the address ends the descriptor, which the adapter is done with.
            unsafe {
                self.layout
                    .entries
                    .add(end - 8)
                    .cast::<u64>()
                    .write(address.to_be())
            };
        }
        (self.finished, self.offset) = (self.finished.wrapping_add(1), 0);
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.completions.cursor.peek().is_some()
    }

    /// Appends frames to `batch` without growing it.
    #[inline(always)]
    pub fn receive(
        &mut self,
        batch: &mut Vec<RxPiece>,
        pool: &mut Pool,
        intake: &mut Intake,
        clock: &Conversion,
    ) -> std::result::Result<(), Fault> {
        let finished = self.finished;
        // Bounded, in case all that comes is dropped.
        let mut patience = batch.capacity();
        let result = loop {
            if !self.strict {
                self.receive_run(batch, pool, &mut intake.buffers, clock);
            }
            let Some(entry) = self
                .completions
                .cursor
                .peek()
                .filter(|_| batch.len() < batch.capacity() && patience > 0)
            else {
                break Ok(());
            };
            if !self.receive_one(entry, batch, pool, intake, clock) {
                break Err(entry.fault());
            }
            patience -= 1;
        };
        self.completions.release();
        if self.finished != finished {
            self.announce();
        }
        result
    }

    /// The usual case: sound, untagged frames that leave room in their buffer, each lent with the
    /// record of one that has come back.
    #[inline(never)]
    fn receive_run(
        &mut self,
        batch: &mut Vec<RxPiece>,
        pool: &mut Pool,
        buffers: &mut Buffers,
        clock: &Conversion,
    ) {
        let (shift, capacity) = (
            buffers.shape.stride_shift,
            1 << buffers.shape.buffer_shift(),
        );
        let Some(mut loans) = pool.relender(capacity).filter(|_| buffers.can_lend()) else {
            return;
        };
        let (buffer, (mut run, len), filled) = (
            self.posted[self.slot()],
            self.completions.cursor.run(),
            batch.len(),
        );
        let (first, end) = (
            buffers.start(buffer).wrapping_add(self.offset as usize),
            buffers.start(buffer).addr() + capacity,
        );
        let (users, room) = (buffers.users.as_mut_ptr(), batch.spare_capacity_mut());
        let (mut start, mut piece) = (first, room.as_mut_ptr().cast::<RxPiece>());
        let (first_piece, last) = (piece, piece.wrapping_add(len.min(room.len())));
        // SAFETY: `last` keeps to both the run and the batch. The checks keep each frame inside the
        // buffer, which is not posted again while it has loans, and owners are buffers' numbers.
        let count = unsafe {
            while piece != last
                && let Some(entry) = run.frame()
                && entry.is_sound()
            {
                // A filler's mark makes it too large.
                let bytes = entry.byte_count();
                let (size, len) = (((bytes >> 16) as usize) << shift, bytes & 0xffff);
                let next = start.wrapping_add(size);
                if next.addr() >= end
                    || len as usize > size
                    || start.add(12).cast::<[u8; 2]>().read() == [0x81, 0]
                {
                    break;
                }
                match loans
                    .returned()
                    .map(|owner| &mut *users.add(owner as usize))
                {
                    None | Some(1) => break,
                    Some(users) => *users -= 1,
                }
                piece.write(describe(
                    loans.lend(start, len, size as u32, buffer),
                    true,
                    entry,
                    clock,
                ));
                (start, piece) = (next, piece.add(1));
            }
            let count = piece.offset_from_unsigned(first_piece);
            batch.set_len(filled + count);
            *users.add(buffer as usize) += count as u32;
            count
        };
        loans.finish(start.addr() - first.addr());
        self.offset += (start.addr() - first.addr()) as u32;
        self.completions.cursor.advance(count as u32);
    }

    /// Any case. False if the entry reports an error, or is not what must come next.
    #[inline(never)]
    fn receive_one(
        &mut self,
        entry: Entry,
        batch: &mut Vec<RxPiece>,
        pool: &mut Pool,
        intake: &mut Intake,
        clock: &Conversion,
    ) -> bool {
        let (shape, bytes) = (intake.buffers.shape, entry.byte_count());
        let (offset, strides, len) = match shape.is_striding() {
            true => (
                u32::from(entry.counter()) << shape.stride_shift,
                bytes >> 16 & 0x3fff,
                bytes & 0xffff,
            ),
            false => (0, 1, bytes),
        };
        let (size, capacity) = (strides << shape.stride_shift, 1 << shape.buffer_shift());
        let is_filler = shape.is_striding() && bytes & FILLER != 0;
        if !entry.is(RECEIVED)
            || offset != self.offset
            || offset + size > capacity
            || len > size && !is_filler
        {
            return false;
        }
        self.completions.cursor.advance(1);
        let buffer = self.posted[self.slot()];
        if !is_filler {
            let start = intake.buffers.start(buffer).wrapping_add(offset as usize);
            // SAFETY: the checks above keep the frame inside its buffer.
            let buf = unsafe { self.admit(entry, (start, len, size), buffer, pool, intake) };
            batch.extend(buf.map(|buf| RxPiece {
                flow_hash: entry.flow_hash(),
                ..describe(buf, entry.checksums_ok(), entry, clock)
            }));
        }
        self.offset += size;
        if self.offset == capacity {
            self.retire(&mut intake.buffers);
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
        entry: Entry,
        (start, len, size): (*mut u8, u32, u32),
        buffer: u32,
        pool: &mut Pool,
        intake: &mut Intake,
    ) -> Option<Buf> {
        // SAFETY: passed on to the caller. Nobody else knows of the frame yet.
        let whole = unsafe { std::slice::from_raw_parts_mut(start, len as usize) };
        let frame = intake
            .screen
            .admit(whole, entry.is_transport(), self.standby, pool)?;
        let skipped = len - frame.len() as u32;
        intake.buffers.collect(pool);
        if intake.buffers.can_lend() {
            // SAFETY: as above.
            let lent = unsafe {
                pool.lend_bytes(frame.as_mut_ptr(), len - skipped, size - skipped, buffer)
            };
            if lent.is_some() {
                intake.buffers.users[buffer as usize] += 1;
                return lent;
            }
        }
        let Some(mut buf) = pool.alloc(frame.len()) else {
            intake.stats.rx_drops += 1;
            return None;
        };
        pool.append(&mut buf, frame);
        Some(buf)
    }
}

#[inline(always)]
fn describe(buf: Buf, checksum_ok: bool, entry: Entry, clock: &Conversion) -> RxPiece {
    RxPiece {
        buf,
        more: false,
        checksum_ok,
        segment_size: 0,
        timestamp: clock.nanoseconds(entry.ticks()),
        flow_tag: entry.flow_tag(),
        flow_hash: 0,
    }
}
