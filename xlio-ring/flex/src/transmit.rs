//! Virtual transmit queues, and the pools of descriptors and data blocks that they share.

use std::collections::VecDeque;
use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use xlio_ring::Offload;

use crate::cuckoo::Table;
use crate::descriptor::{CONTIGUOUS, Descriptor, REPORT};
use crate::rate::Rate;
use crate::{Completion, MAX_FRAME, Model};

pub(crate) const BLOCK: usize = 256;
/// An mlx5 descriptor has 18 bytes inline, and its pointer may not be empty.
const MIN_FRAME: usize = 19;

/// Why a frame was not queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PushError {
    /// The pool is full, or this queue has its share of it. Try again after some frames have left.
    Full,
    /// There is no such queue.
    NoQueue,
    /// The frame is not of 19 to [`MAX_FRAME`] bytes, or its offload asks for segmentation or does
    /// not fit its first 255.
    Unfit,
}

impl fmt::Display for PushError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Full => "the queue has its share of the pool",
            Self::NoQueue => "there is no such queue",
            Self::Unfit => "the frame's size or offload does not fit a descriptor",
        })
    }
}

impl std::error::Error for PushError {}

/// All that a queue owns. Positions count frames, and wrap.
#[derive(Clone, Copy, Default)]
pub(crate) struct Queue {
    pub pushed: u16,
    pub posted: u16,
    pub completed: u16,
    blocks: u16,
    /// Bytes that it may still post in this round.
    pub deficit: u32,
    pub is_active: bool,
    pub has_had_turn: bool,
    pub rate: Rate,
}

/// Blocks that a device may be reading while others are written, so never borrowed as a whole.
pub(crate) struct Data(pub NonNull<[u8]>);

// SAFETY: it owns plain memory, which is written only through `&mut Transmit`.
unsafe impl Send for Data {}
// SAFETY: as above.
unsafe impl Sync for Data {}

impl Drop for Data {
    fn drop(&mut self) {
        // SAFETY: it came from a box.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

/// Any number of transmit queues, in memory that is sized by what the link can have in flight.
///
/// A quarter of the pool is kept for queues that have nothing pending. Of the rest, a queue may take
/// no more than it leaves free, so a stuck one ends up with half.
///
/// A [`Pipeline`](crate::Pipeline) sends its frames through a ring; a [`Bus`](crate::Bus) lets an
/// adapter fetch them.
pub struct Transmit {
    pub(crate) queues: Box<[Queue]>,
    /// The queues that have frames to post.
    pub(crate) active: VecDeque<u16>,
    pub(crate) descriptors: Box<[Descriptor]>,
    free_descriptors: Vec<u16>,
    /// Has a frame until it completes, or a pipeline posts it.
    pub(crate) table: Table,
    /// A ring keeps them too: safe code can swap this value out of its pipeline.
    pub(crate) data: Arc<Data>,
    /// For each block, the next of its frame or of the free ones.
    links: Box<[u16]>,
    first_free: u16,
    free_blocks: usize,
    completions: VecDeque<Completion>,
    /// Reports that are asked for and not yet taken.
    reports: usize,
}

#[inline]
pub(crate) fn key(queue: u16, position: u16) -> u32 {
    u32::from(queue) << 16 | u32::from(position)
}

impl Transmit {
    /// Allocates all that it will need. A slow link gets room for a few of the largest frames.
    pub fn new(model: &Model) -> Self {
        let slots = (model.descriptors()[0] as usize)
            .next_power_of_two()
            .max(256);
        let blocks = (model.buffers()[0] as usize).max(4 * MAX_FRAME) / BLOCK;
        Self {
            queues: vec![Queue::default(); model.queues()].into(),
            active: VecDeque::with_capacity(model.queues()),
            descriptors: vec![Descriptor::default(); slots].into(),
            free_descriptors: (0..slots as u16).rev().collect(),
            table: Table::new(slots),
            data: Arc::new(Data(NonNull::from(vec![0; blocks * BLOCK].leak()))),
            links: (1..=blocks as u16).collect(),
            first_free: 0,
            free_blocks: blocks,
            completions: VecDeque::with_capacity(slots),
            reports: 0,
        }
    }

    /// How many queues there are.
    pub fn queues(&self) -> usize {
        self.queues.len()
    }

    /// The frames of all queues that have not completed.
    pub fn pending(&self) -> usize {
        self.descriptors.len() - self.free_descriptors.len()
    }

    /// Copies a frame to the end of a queue. `offload` can have its checksum finished.
    #[inline]
    pub fn push(
        &mut self,
        queue: usize,
        frame: &[u8],
        offload: Option<Offload>,
    ) -> Result<(), PushError> {
        self.append(queue, frame, offload, 0).map(drop)
    }

    /// The same, and gives the position that its [completion](Self::next_completion) will name.
    /// Completions that are not taken push back too.
    pub fn push_reported(
        &mut self,
        queue: usize,
        frame: &[u8],
        offload: Option<Offload>,
    ) -> Result<u16, PushError> {
        if self.reports == self.descriptors.len() {
            return Err(PushError::Full);
        }
        self.append(queue, frame, offload, REPORT)
            .inspect(|_| self.reports += 1)
    }

    /// The oldest completion that has not been taken.
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.completions.pop_front().inspect(|_| self.reports -= 1)
    }

    #[inline(always)]
    fn append(
        &mut self,
        index: usize,
        frame: &[u8],
        offload: Option<Offload>,
        flags: u8,
    ) -> Result<u16, PushError> {
        let queue = self.queues.get_mut(index).ok_or(PushError::NoQueue)?;
        let fits = (MIN_FRAME..=MAX_FRAME).contains(&frame.len());
        let mut descriptor = Descriptor::new(frame, offload)
            .filter(|_| fits)
            .ok_or(PushError::Unfit)?;
        let (blocks, position) = (frame.len().div_ceil(BLOCK), queue.pushed);
        let frames = usize::from(position.wrapping_sub(queue.completed));
        let open =
            |free: usize, all: usize| free.saturating_sub(if frames == 0 { 0 } else { all / 4 });
        if usize::from(queue.blocks) + blocks > open(self.free_blocks, self.links.len())
            || frames >= open(self.free_descriptors.len(), self.descriptors.len())
        {
            return Err(PushError::Full);
        }
        let slot = self.free_descriptors.pop().ok_or(PushError::Full)?;
        (queue.pushed, queue.blocks) = (position.wrapping_add(1), queue.blocks + blocks as u16);
        if !std::mem::replace(&mut queue.is_active, true) {
            self.active.push_back(index as u16);
        }
        descriptor.block = self.first_free;
        let (first, len);
        (first, len, self.first_free) = self.run(self.first_free, frame.len());
        descriptor.flags |= flags | if len == frame.len() { CONTIGUOUS } else { 0 };
        self.descriptors[usize::from(slot)] = descriptor;
        self.free_blocks -= blocks;
        self.table.insert(key(index as u16, position), slot);
        let (mut to, (mut piece, mut rest)) = (first, frame.split_at(len));
        loop {
            // SAFETY: nothing reads blocks that were free.
            unsafe { to.copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            if rest.is_empty() {
                return Ok(position);
            }
            let len;
            (to, len, self.first_free) = self.run(self.first_free, rest.len());
            (piece, rest) = rest.split_at(len);
        }
    }

    /// Where a chain starts, how many of `len` bytes lie there in one piece, and where it goes on.
    #[inline(always)]
    fn run(&self, first: u16, len: usize) -> (*mut u8, usize, u16) {
        // Counting, and not following the links, lets the processor load them all at once.
        let (mut block, mut room) = (usize::from(first), BLOCK);
        while room < len && usize::from(self.links[block]) == block + 1 {
            (block, room) = (block + 1, room + BLOCK);
        }
        // A block that has a link exists.
        (self.start(first), room.min(len), self.links[block])
    }

    #[inline(always)]
    fn start(&self, block: u16) -> *mut u8 {
        let data = self.data.0.cast::<u8>().as_ptr();
        data.wrapping_add(usize::from(block) * BLOCK)
    }

    #[inline]
    pub(crate) fn slot(&self, queue: u16, position: u16) -> Option<usize> {
        let (_, slot) = self.table.find(key(queue, position))?;
        Some(slot.into())
    }

    /// A frame's bytes, if they lie in one piece.
    #[inline(always)]
    pub(crate) fn whole(&self, descriptor: Descriptor) -> Option<&[u8]> {
        // SAFETY: these blocks exist and are the frame's, so nothing writes them.
        (descriptor.flags & CONTIGUOUS != 0).then(|| unsafe {
            std::slice::from_raw_parts(self.start(descriptor.block), descriptor.len.into())
        })
    }

    /// A frame's bytes, in as few pieces as its blocks allow.
    #[inline]
    pub(crate) fn pieces(&self, descriptor: Descriptor) -> impl Iterator<Item = &[u8]> {
        let (mut block, mut left) = (descriptor.block, usize::from(descriptor.len));
        std::iter::from_fn(move || {
            (left > 0).then(|| {
                let (start, len, next) = self.run(block, left);
                (block, left) = (next, left - len);
                // SAFETY: as in `whole`.
                unsafe { std::slice::from_raw_parts(start, len) }
            })
        })
    }

    /// Frees a queue's oldest frame.
    pub(crate) fn complete(&mut self, index: u16, syndrome: u8, ticks: u64) {
        let position = self.queues[usize::from(index)].completed;
        if let Some((at, slot)) = self.table.find(key(index, position)) {
            self.table.remove(at);
            self.free(index, slot, syndrome, ticks);
        }
    }

    /// The same, for one that has left the table.
    #[inline(always)]
    pub(crate) fn free(&mut self, index: u16, slot: u16, syndrome: u8, ticks: u64) {
        let queue = &mut self.queues[usize::from(index)];
        let (position, descriptor) = (queue.completed, self.descriptors[usize::from(slot)]);
        let blocks = descriptor.len.div_ceil(BLOCK as u16);
        let last = match descriptor.flags & CONTIGUOUS {
            0 => (1..blocks).fold(descriptor.block, |block, _| self.links[usize::from(block)]),
            _ => descriptor.block + blocks - 1,
        };
        self.links[usize::from(last)] = std::mem::replace(&mut self.first_free, descriptor.block);
        self.free_blocks += usize::from(blocks);
        self.free_descriptors.push(slot);
        (queue.completed, queue.blocks) = (position.wrapping_add(1), queue.blocks - blocks);
        if descriptor.flags & REPORT != 0 {
            self.completions.push_back(Completion {
                queue: index,
                position,
                syndrome,
                ticks,
            });
        }
    }
}

impl fmt::Debug for Transmit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} frames in {} queues", self.pending(), self.queues())
    }
}
