//! A send queue: descriptors, doorbells, and what the adapter may still be reading.

use std::collections::VecDeque;
use std::io;

use xlio_verbs::mlx5::Layout;
use xlio_verbs::raw::{SendLimits, SendQueue};
use xlio_verbs::{CompletionChannel, ProtectionDomain, Result};

use super::completions::{Completions, Fault, SENT};
use super::descriptor::{
    self, BLOCK, Head, MAX_BYTES, MIN_HEADER, SHORT_BYTES, SHORT_INLINE, SIGNAL, UNIT, Work, Writer,
};
use super::form::Form;
use super::keys::Keys;
use super::{Mlx5Options, barrier};
use crate::{Pool, Span};

const BLOCKS: u32 = 4096;
pub const MAX_SPANS: usize = 16;
/// Ethernet with a tag, IPv6, and TCP with all its options.
pub const MAX_HEADER: usize = 128;
const MAX_INLINE: usize = 884;
/// No more pointers than this fit the largest queue.
const HELD: usize = 2 * BLOCKS as usize * BLOCK / UNIT;

/// Why a frame was not posted.
pub enum Refusal {
    Full,
    /// A span's block is free.
    Stale,
    Registration(io::Error),
}

/// A descriptor that asked for a completion, which also ends all before it.
struct Mark {
    start: u16,
    end: usize,
    frames: u32,
    held: usize,
}

pub struct Sender {
    layout: Layout,
    /// Bytes of descriptors written, announced, and completed.
    written: usize,
    announced: usize,
    completed: usize,
    /// A short descriptor that starts before this neither wraps nor overruns.
    clear: usize,
    /// Until then, the next one is `written` bytes after this address.
    origin: *mut u8,
    /// Where the newest descriptor starts.
    last: usize,
    /// Frames until one must ask for a completion.
    countdown: u32,
    batch: u32,
    queue_number: u64,
    pub max_inline: usize,
    /// Which of the two registers is next.
    twin: usize,
    /// The pool's blocks that descriptors point to: a ring, with how many entries were ever added,
    /// covered by a mark, and released.
    blocks: Box<[u32; HELD]>,
    held: usize,
    marked: usize,
    released: usize,
    marks: VecDeque<Mark>,
    /// Someone waits for a completion: the queue was full, or has the caller's own bytes.
    pub awaited: bool,
    /// Frames that were posted before the newest mark, and those that a restart lost.
    counted: u64,
    pub lost: u64,
    /// A descriptor that runs off the queue's end is put together here.
    scratch: Box<[u8; MAX_BYTES]>,
    kbps: u32,
    queue: SendQueue,
    pub completions: Completions,
}

// SAFETY: the pointers lead into the queue that it keeps, and are written only through `&mut`.
unsafe impl Send for Sender {}
// SAFETY: as above.
unsafe impl Sync for Sender {}

impl Sender {
    pub fn new(
        domain: &ProtectionDomain,
        port: u8,
        channel: &CompletionChannel,
        options: &Mlx5Options,
    ) -> Result<Self> {
        let max_inline = options.max_inline.min(MAX_INLINE);
        let mut limits = SendLimits::default();
        // The library sizes the queue for this many of the largest descriptors, in a power of two.
        (limits.requests, limits.segments) = (BLOCKS / 8, MAX_SPANS as u32 + 1);
        limits.inline = max_inline as u32;
        limits.tso_header = if domain.device().attributes().max_tso > 0 {
            MAX_HEADER as u16
        } else {
            0
        };
        // After an error every descriptor completes, and large inline sizes double the queue.
        let completions = Completions::new(domain.device(), 2 * BLOCKS, channel)?;
        let queue = SendQueue::new(domain, port, &completions.queue, limits)?;
        let layout = Layout::of_send_queue(&queue)?;
        let batch = options.completion_batch.clamp(1, 64);
        Ok(Self {
            layout,
            written: 0,
            announced: 0,
            completed: 0,
            last: 0,
            countdown: batch,
            batch,
            queue_number: descriptor::queue(layout.number),
            max_inline,
            twin: 0,
            blocks: Box::new([0; _]),
            held: 0,
            released: 0,
            clear: 0,
            origin: layout.entries,
            marked: 0,
            marks: VecDeque::with_capacity(layout.count as usize),
            awaited: false,
            counted: 0,
            lost: 0,
            scratch: Box::new([0; _]),
            kbps: 0,
            queue,
            completions,
        })
    }

    /// Whether the library made the format that this file writes.
    pub fn is_plain(&self) -> bool {
        let blocks = self.layout.count;
        // One batch of the largest descriptors must not fill it, or no completion would free it.
        let fits = blocks.is_power_of_two() && (BLOCKS / 2..=2 * BLOCKS).contains(&blocks);
        fits && self.layout.stride as usize == BLOCK && self.completions.is_plain()
    }

    /// Frames posted so far.
    pub fn frames(&self) -> u64 {
        self.counted + u64::from(self.batch - self.countdown)
    }

    /// The queue's size in bytes.
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.layout.count as usize * BLOCK
    }

    #[inline(always)]
    fn block(&self, written: usize) -> *mut u8 {
        self.layout
            .entries
            .wrapping_add(written & (self.capacity() - 1))
    }

    /// Has `write` fill in a descriptor of at most `size` bytes and say how large it became.
    #[inline(always)]
    fn post(
        &mut self,
        size: usize,
        work: Work,
        write: impl FnOnce(&mut Self, Writer) -> std::result::Result<usize, Refusal>,
    ) -> std::result::Result<(), Refusal> {
        debug_assert!(size < MAX_BYTES);
        let (capacity, start) = (self.capacity(), self.written);
        let footprint = descriptor::footprint(size);
        if start - self.completed + footprint > capacity {
            return Err(Refusal::Full);
        }
        let wraps = (start & (capacity - 1)) + footprint > capacity;
        let memory = if wraps {
            self.exchange(size, false)
        } else {
            self.block(start)
        };
        // SAFETY: `size` bytes of blocks that the adapter is done with, or of the scratch space.
        let writer = unsafe { Writer::new(memory) };
        let size = write(self, writer)?;
        writer.control(start, self.queue_number, (size / UNIT) as u64);
        writer.work(work);
        if wraps {
            self.exchange(size, true);
        }
        self.advance(start, descriptor::footprint(size));
        let lap = self.written & !(capacity - 1);
        self.origin = self.layout.entries.wrapping_sub(lap);
        self.clear = lap.min(self.completed) + capacity - SHORT_BYTES + 1;
        Ok(())
    }

    #[inline(always)]
    fn advance(&mut self, start: usize, footprint: usize) {
        (self.last, self.written) = (start, start + footprint);
        self.countdown -= 1;
        if self.countdown == 0 {
            self.ring();
        }
    }

    /// # Safety
    /// The span was just located.
    #[inline(always)]
    unsafe fn hold(&mut self, span: Span, pool: &mut Pool) {
        // SAFETY: passed on to the caller.
        self.blocks[self.held % HELD] = unsafe { pool.pin(span) };
        self.held += 1;
    }

    fn let_go(&self, entries: std::ops::Range<usize>, pool: &mut Pool) {
        entries.for_each(|entry| pool.unpin(self.blocks[entry % HELD]));
    }

    /// Where the next descriptor starts, if a short one fits there.
    #[inline(always)]
    fn short(&self) -> Option<(usize, Writer)> {
        let start = self.written;
        // SAFETY: `clear` vouches for `SHORT_BYTES`, which both callers keep to.
        let writer = || unsafe { Writer::new(self.origin.wrapping_add(start)) };
        (start < self.clear).then(|| (start, writer()))
    }

    /// Posts one packet as [`Self::point`] would, if that is easy.
    #[inline(always)]
    pub fn point_short(
        &mut self,
        head: Head<'_>,
        span: Span,
        form: &Form,
        pool: &mut Pool,
        keys: &Keys,
    ) -> Option<()> {
        let (start, writer) = self.short()?;
        // First, to free their registers. A refusal then leaves only a free block written.
        writer.control(start, self.queue_number, form.units);
        writer.head(form.ethernet, head);
        let place = pool.locate(span)?;
        let key = *keys.regions.get(usize::from(place.region))?;
        // SAFETY: it was located.
        unsafe { self.hold(span, pool) };
        writer.pointer(form.pointer_at, place.address, span.len(), key);
        self.advance(start, form.footprint);
        Some(())
    }

    /// Posts one packet as [`Self::copy`] would, if that is easy.
    #[inline(always)]
    pub fn copy_short(&mut self, head: Head<'_>, payload: &[u8], form: &Form) -> Option<()> {
        let len = head.len() + payload.len();
        let (start, writer) = self.short().filter(|_| len <= SHORT_INLINE)?;
        let size = descriptor::inline_size(len);
        writer.control(start, self.queue_number, (size / UNIT) as u64);
        writer.inline_short(form.ethernet, head, payload);
        self.advance(start, descriptor::footprint(size));
        Some(())
    }

    /// Copies the next blocks to the scratch space, or `back`.
    #[cold]
    fn exchange(&mut self, size: usize, back: bool) -> *mut u8 {
        let scratch = self.scratch.as_mut_ptr();
        for index in 0..size.div_ceil(BLOCK).min(MAX_BYTES / BLOCK) {
            let pair = (
                self.block(self.written + index * BLOCK),
                scratch.wrapping_add(index * BLOCK),
            );
            let (from, to) = if back { (pair.1, pair.0) } else { pair };
            // SAFETY: a free block of the queue, and a block of the scratch space.
            unsafe { to.copy_from_nonoverlapping(from, BLOCK) };
        }
        scratch
    }

    /// Posts a frame by copying it. `len` is its length: above [`MIN_HEADER`], up to `max_inline`.
    #[inline(always)]
    pub fn copy(
        &mut self,
        (header, rest): (&[u8; MIN_HEADER], &[u8]),
        payload: &[Span],
        len: usize,
        work: Work,
        pool: &Pool,
    ) -> std::result::Result<(), Refusal> {
        let size = descriptor::inline_size(len);
        self.post(size, work, |_, writer| {
            let mut at = writer.inline(header, rest, len);
            for &span in payload {
                let bytes = pool.bytes(span);
                if bytes.len() != span.len() {
                    return Err(Refusal::Stale);
                }
                at = writer.more(at, bytes);
            }
            Ok(size)
        })
    }

    /// Posts [`MIN_HEADER`] to [`MAX_HEADER`] bytes, and pointers to at most `MAX_SPANS + 1` spans.
    #[inline(always)]
    pub fn point(
        &mut self,
        header: &[u8],
        payload: &[Span],
        work: Work,
        pool: &mut Pool,
        keys: &mut Keys,
    ) -> std::result::Result<(), Refusal> {
        let first = descriptor::after(header.len());
        self.post(first + payload.len() * UNIT, work, |sender, writer| {
            let (mut at, spans) = (first, payload.iter().filter(|span| !span.is_empty()));
            for &span in spans.clone() {
                let place = pool.locate(span).ok_or(Refusal::Stale)?;
                let key = match keys.regions.get(usize::from(place.region)) {
                    Some(&key) => key,
                    None if pool.foreign_key(span).is_some() => {
                        sender.awaited = true;
                        keys.borrowed(place.key)
                    }
                    None => keys
                        .of_new_region(place.region, pool)
                        .map_err(|error| match error.kind() {
                            io::ErrorKind::WouldBlock => Refusal::Full,
                            _ => Refusal::Registration(error),
                        })?,
                };
                writer.pointer(at, place.address, span.len(), key);
                at += UNIT;
            }
            // SAFETY: each was located.
            spans.for_each(|&span| unsafe { sender.hold(span, pool) });
            writer.header(header);
            Ok(at)
        })
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if self.written != self.announced {
            self.ring();
        }
    }

    /// Announces the new descriptors, of which there is one at least.
    #[inline(never)]
    fn ring(&mut self) {
        let last = self.block(self.last);
        // Nothing else would free what is held, if no more is sent.
        if self.countdown == 0 || self.held != self.marked {
            let frames = self.batch - self.countdown;
            // SAFETY: there is room for a mark on each block, and this descriptor has none yet.
            unsafe { std::hint::assert_unchecked(self.marks.len() != self.marks.capacity()) };
            self.marks.push_back(Mark {
                start: (self.last / BLOCK) as u16,
                end: self.written,
                frames,
                held: self.held,
            });
            (self.countdown, self.marked) = (self.batch, self.held);
            self.counted += u64::from(frames);
            // SAFETY: the adapter does not know of this descriptor yet.
            unsafe { last.add(SIGNAL.0).write(SIGNAL.1) };
        }
        self.announced = self.written;
        barrier::to_device();
        // SAFETY: the record's second word and both registers are the queue's, and blocks are aligned.
        unsafe {
            self.layout
                .record
                .add(1)
                .write_volatile(u32::from((self.written / BLOCK) as u16).to_be());
            barrier::ring(
                self.layout.register.byte_add(self.twin),
                last.cast::<u64>().read(),
            );
        }
        self.twin ^= self.layout.twin;
    }

    /// Whether [`Self::reap`] has work.
    #[inline(always)]
    pub fn has_completed(&self) -> bool {
        self.written != self.completed && self.completions.cursor.peek().is_some()
    }

    /// Frees what the adapter has sent.
    pub fn reap(&mut self, pool: &mut Pool) -> std::result::Result<(), Fault> {
        while let Some(cqe) = self.completions.cursor.peek() {
            let expected = |mark: &mut Mark| cqe.is(SENT) && mark.start == cqe.counter();
            let mark = self
                .marks
                .pop_front_if(expected)
                .ok_or_else(|| cqe.fault())?;
            self.completions.cursor.advance();
            self.completed = mark.end;
            self.let_go(self.released..mark.held, pool);
            self.released = mark.held;
        }
        self.completions.release();
        self.awaited &= !self.marks.is_empty() || self.held != self.marked;
        Ok(())
    }

    pub fn pace(&mut self, kbps: u32) -> Result<()> {
        self.queue.pace(kbps).inspect(|()| self.kbps = kbps)
    }

    /// After [`Self::stop`].
    pub fn start(&mut self) -> Result<()> {
        self.queue.start()?;
        if self.kbps == 0 {
            Ok(())
        } else {
            self.pace(self.kbps)
        }
    }

    /// Gives up on what is posted. Only then may its memory be reused.
    pub fn stop(&mut self, pool: &mut Pool) -> Result<()> {
        let stopped = self.queue.reset();
        // If the adapter cannot even be reset, it is not reading either.
        self.completions.discard();
        self.let_go(self.released..self.held, pool);
        (self.held, self.marked, self.released) = (0, 0, 0);
        self.lost += self
            .marks
            .drain(..)
            .map(|mark| u64::from(mark.frames))
            .sum::<u64>();
        self.counted = self.frames();
        (self.written, self.announced, self.completed, self.clear) = (0, 0, 0, 0);
        (self.countdown, self.awaited) = (self.batch, false);
        stopped
    }
}
