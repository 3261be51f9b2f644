//! A send queue (SQ).
//!
//! Posting writes a WQE. A flush updates the doorbell record and rings the doorbell, once for all new
//! WQEs. Only the last WQE of a flush or a batch is signaled, and its CQE completes those before it
//! too. Until then the SQ holds a reference to each pool block that their data segments point to.

use std::collections::VecDeque;
use std::io;

use xlio_verbs::mlx5::{Adapter, Layout};
use xlio_verbs::raw::{SendLimits, SendQueue};
use xlio_verbs::{CompletionChannel, Result};

use super::cq::{Cq, CqeError, SENT};
use super::keys::Keys;
use super::template::WqeTemplate;
use super::wqe::{
    self, CQ_UPDATE, DS, EthOffloads, FAST_BYTES, FAST_INLINE, FM_CE_SE, Head, MAX_BYTES,
    MIN_HEADER, WQEBB, WqeWriter,
};
use super::{Mlx5Options, barrier};
use crate::{Pool, Span};

const SQ_WQEBBS: u32 = 4096;
pub const MAX_SPANS: usize = 16;
/// Ethernet with a tag, IPv6, and TCP with all its options.
pub const MAX_HEADER: usize = 128;
const MAX_INLINE: usize = 884;
/// No more data segments than this fit the largest queue.
const HELD: usize = 2 * SQ_WQEBBS as usize * WQEBB / DS;

/// Why a frame was not posted.
pub enum PostError {
    Full,
    /// A span's block is free.
    Stale,
    Registration(io::Error),
}

/// A WQE that asked for a CQE, and what that CQE completes.
struct SignaledWqe {
    /// Its `wqe_index`.
    start: u16,
    /// The SQ's `written` and `held` after it, and the frames since the signaled WQE before it.
    end: usize,
    held: usize,
    frames: u32,
}

pub struct Sq {
    layout: Layout,
    /// Bytes of WQEs ever written, covered by a doorbell, and completed.
    written: usize,
    rung: usize,
    completed: usize,
    /// While `written` is below this, a fast-path WQE neither wraps round the SQ nor overruns it.
    fast_limit: usize,
    /// Until then, the next one is `written` bytes after this address.
    origin: *mut u8,
    /// Where the newest WQE starts.
    last: usize,
    /// Frames until one must be signaled.
    countdown: u32,
    batch: u32,
    queue_number: u64,
    pub max_inline: usize,
    /// The offset of the BlueFlame register's half that the next doorbell uses.
    blueflame_offset: usize,
    /// The pool's blocks that WQEs point to: a ring, with how many entries were ever added,
    /// covered by a signaled WQE, and released.
    blocks: Box<[u32; HELD]>,
    held: usize,
    held_by_signaled: usize,
    released: usize,
    signaled: VecDeque<SignaledWqe>,
    /// The caller waits for a CQE: the queue was full, or has the caller's own bytes.
    pub awaited: bool,
    /// Frames that were posted before the newest signaled WQE, and those that a restart lost.
    counted: u64,
    pub lost: u64,
    /// A WQE that runs off the queue's end is put together here.
    scratch: Box<[u8; MAX_BYTES]>,
    kbps: u32,
    queue: SendQueue,
    pub cq: Cq,
}

// SAFETY: the pointers lead into the queue that it keeps, and are written only through `&mut`.
unsafe impl Send for Sq {}
// SAFETY: as above.
unsafe impl Sync for Sq {}

impl Sq {
    pub fn new(
        adapter: &impl Adapter,
        port: u8,
        channel: &CompletionChannel,
        options: &Mlx5Options,
    ) -> Result<Self> {
        let max_inline = options.max_inline.min(MAX_INLINE);
        let mut limits = SendLimits::default();
        // The library sizes the queue for this many of the largest WQEs, in a power of two.
        (limits.requests, limits.segments) = (SQ_WQEBBS / 8, MAX_SPANS as u32 + 1);
        limits.inline = max_inline as u32;
        limits.tso_header = if adapter.attributes().max_tso > 0 {
            MAX_HEADER as u16
        } else {
            0
        };
        // After an error every WQE completes, and large inline sizes double the queue.
        let cq = Cq::new(adapter, 2 * SQ_WQEBBS, channel)?;
        let (queue, layout) = adapter.send_queue(port, &cq.queue, limits)?;
        let batch = options.completion_batch.clamp(1, 64);
        Ok(Self {
            layout,
            written: 0,
            rung: 0,
            completed: 0,
            last: 0,
            countdown: batch,
            batch,
            queue_number: wqe::queue(layout.number),
            max_inline,
            blueflame_offset: 0,
            blocks: Box::new([0; _]),
            held: 0,
            released: 0,
            fast_limit: 0,
            origin: layout.entries,
            held_by_signaled: 0,
            signaled: VecDeque::with_capacity(layout.count as usize),
            awaited: false,
            counted: 0,
            lost: 0,
            scratch: Box::new([0; _]),
            kbps: 0,
            queue,
            cq,
        })
    }

    /// Whether libmlx5 made the format that this file writes.
    pub fn has_expected_format(&self) -> bool {
        let wqebbs = self.layout.count;
        // One batch of the largest WQEs must not fill it, or no CQE would free it.
        let fits = wqebbs.is_power_of_two() && (SQ_WQEBBS / 2..=2 * SQ_WQEBBS).contains(&wqebbs);
        fits && self.layout.stride as usize == WQEBB && self.cq.has_expected_format()
    }

    /// Frames posted so far.
    pub fn frames(&self) -> u64 {
        self.counted + u64::from(self.batch - self.countdown)
    }

    /// The queue's size in bytes.
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.layout.count as usize * WQEBB
    }

    #[inline(always)]
    fn wqebb(&self, written: usize) -> *mut u8 {
        self.layout
            .entries
            .wrapping_add(written & (self.capacity() - 1))
    }

    /// Has `write` fill in a WQE of at most `size` bytes and say how large it became.
    #[inline(always)]
    fn post(
        &mut self,
        size: usize,
        offloads: EthOffloads,
        write: impl FnOnce(&mut Self, WqeWriter) -> std::result::Result<usize, PostError>,
    ) -> std::result::Result<(), PostError> {
        debug_assert!(size < MAX_BYTES);
        let (capacity, start) = (self.capacity(), self.written);
        let footprint = wqe::footprint(size);
        if start - self.completed + footprint > capacity {
            return Err(PostError::Full);
        }
        let wraps = (start & (capacity - 1)) + footprint > capacity;
        let memory = if wraps {
            self.copy_wrapped(size, false)
        } else {
            self.wqebb(start)
        };
        // SAFETY: `size` bytes of WQEBBs that the adapter is done with, or of the scratch space.
        let writer = unsafe { WqeWriter::new(memory) };
        let size = write(self, writer)?;
        writer.control(start, self.queue_number, (size / DS) as u64);
        writer.offloads(offloads);
        if wraps {
            self.copy_wrapped(size, true);
        }
        self.advance(start, wqe::footprint(size));
        let pass = self.written & !(capacity - 1);
        self.origin = self.layout.entries.wrapping_sub(pass);
        self.fast_limit = pass.min(self.completed) + capacity - FAST_BYTES + 1;
        Ok(())
    }

    #[inline(always)]
    fn advance(&mut self, start: usize, footprint: usize) {
        (self.last, self.written) = (start, start + footprint);
        self.countdown -= 1;
        if self.countdown == 0 {
            self.ring_doorbell();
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

    fn release_blocks(&self, entries: std::ops::Range<usize>, pool: &mut Pool) {
        entries.for_each(|entry| pool.unpin(self.blocks[entry % HELD]));
    }

    /// Where the next WQE starts, if one of the fast path fits there.
    #[inline(always)]
    fn fast_wqe(&self) -> Option<(usize, WqeWriter)> {
        let start = self.written;
        // SAFETY: `fast_limit` vouches for `FAST_BYTES`, which both callers keep to.
        let writer = || unsafe { WqeWriter::new(self.origin.wrapping_add(start)) };
        (start < self.fast_limit).then(|| (start, writer()))
    }

    /// Posts one packet as [`Self::post_gather`] would, unless the SQ wraps or the memory is not registered.
    #[inline(always)]
    pub fn post_gather_fast(
        &mut self,
        head: Head<'_>,
        span: Span,
        template: &WqeTemplate,
        pool: &mut Pool,
        keys: &Keys,
    ) -> Option<()> {
        let (start, writer) = self.fast_wqe()?;
        // First, to free their registers. Giving up later leaves only a free WQEBB written.
        writer.control(start, self.queue_number, template.ds_count);
        writer.head(template.ethernet, head);
        let place = pool.locate(span)?;
        let key = *keys.regions.get(usize::from(place.region))?;
        // SAFETY: it was located.
        unsafe { self.hold(span, pool) };
        writer.data_segment(template.data_segment_at, place.address, span.len(), key);
        self.advance(start, template.footprint);
        Some(())
    }

    /// Posts one packet as [`Self::post_inline`] would, unless the SQ wraps or the frame is long.
    #[inline(always)]
    pub fn post_inline_fast(
        &mut self,
        head: Head<'_>,
        payload: &[u8],
        template: &WqeTemplate,
    ) -> Option<()> {
        let len = head.len() + payload.len();
        let (start, writer) = self.fast_wqe().filter(|_| len <= FAST_INLINE)?;
        let size = wqe::inline_size(len);
        writer.control(start, self.queue_number, (size / DS) as u64);
        writer.inline_fast(template.ethernet, head, payload);
        self.advance(start, wqe::footprint(size));
        Some(())
    }

    /// For a WQE that wraps round the SQ: copies the next WQEBBs to the scratch space, or `back`.
    #[cold]
    fn copy_wrapped(&mut self, size: usize, back: bool) -> *mut u8 {
        let scratch = self.scratch.as_mut_ptr();
        for index in 0..size.div_ceil(WQEBB).min(MAX_BYTES / WQEBB) {
            let pair = (
                self.wqebb(self.written + index * WQEBB),
                scratch.wrapping_add(index * WQEBB),
            );
            let (from, to) = if back { (pair.1, pair.0) } else { pair };
            // SAFETY: a free WQEBB, and one of the scratch space.
            unsafe { to.copy_from_nonoverlapping(from, WQEBB) };
        }
        scratch
    }

    /// Posts a whole frame inline. `len` is its length: above [`MIN_HEADER`], up to `max_inline`.
    #[inline(always)]
    pub fn post_inline(
        &mut self,
        header: &[u8; MIN_HEADER],
        rest: &[u8],
        payload: &[Span],
        len: usize,
        offloads: EthOffloads,
        pool: &Pool,
    ) -> std::result::Result<(), PostError> {
        let size = wqe::inline_size(len);
        self.post(size, offloads, |_, writer| {
            let mut at = writer.inline(header, rest, len);
            for &span in payload {
                let bytes = pool.bytes(span);
                if bytes.len() != span.len() {
                    return Err(PostError::Stale);
                }
                at = writer.more(at, bytes);
            }
            Ok(size)
        })
    }

    /// Posts [`MIN_HEADER`] to [`MAX_HEADER`] bytes inline, and data segments for at most `MAX_SPANS + 1` spans.
    #[inline(always)]
    pub fn post_gather(
        &mut self,
        header: &[u8],
        payload: &[Span],
        offloads: EthOffloads,
        pool: &mut Pool,
        keys: &mut Keys,
    ) -> std::result::Result<(), PostError> {
        let first = wqe::after(header.len());
        self.post(first + payload.len() * DS, offloads, |sq, writer| {
            let (mut at, spans) = (first, payload.iter().filter(|span| !span.is_empty()));
            for &span in spans.clone() {
                let place = pool.locate(span).ok_or(PostError::Stale)?;
                let key = match keys.regions.get(usize::from(place.region)) {
                    Some(&key) => key,
                    None if pool.foreign_key(span).is_some() => {
                        sq.awaited = true;
                        keys.borrowed(place.key)
                    }
                    None => keys
                        .of_new_region(place.region, pool)
                        .map_err(|error| match error.kind() {
                            io::ErrorKind::WouldBlock => PostError::Full,
                            _ => PostError::Registration(error),
                        })?,
                };
                writer.data_segment(at, place.address, span.len(), key);
                at += DS;
            }
            // SAFETY: each was located.
            spans.for_each(|&span| unsafe { sq.hold(span, pool) });
            writer.header(header);
            Ok(at)
        })
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        if self.written != self.rung {
            self.ring_doorbell();
        }
    }

    /// Tells the adapter of the new WQEs, of which there is one at least.
    #[inline(never)]
    fn ring_doorbell(&mut self) {
        let last = self.wqebb(self.last);
        // Nothing else would free what is held, if no more is sent.
        if self.countdown == 0 || self.held != self.held_by_signaled {
            let frames = self.batch - self.countdown;
            // SAFETY: the list has room for a WQE in each WQEBB, and this one is not in it yet.
            unsafe { std::hint::assert_unchecked(self.signaled.len() != self.signaled.capacity()) };
            self.signaled.push_back(SignaledWqe {
                start: (self.last / WQEBB) as u16,
                end: self.written,
                frames,
                held: self.held,
            });
            (self.countdown, self.held_by_signaled) = (self.batch, self.held);
            self.counted += u64::from(frames);
            // SAFETY: the adapter does not know of this WQE yet.
            unsafe { last.add(FM_CE_SE).write(CQ_UPDATE) };
        }
        self.rung = self.written;
        barrier::to_device();
        // SAFETY: the doorbell record and both halves of the register are the SQ's, and WQEBBs are aligned.
        unsafe {
            self.layout
                .doorbell_record
                .add(1)
                .write_volatile(u32::from((self.written / WQEBB) as u16).to_be());
            barrier::ring_doorbell(
                self.layout.doorbell.byte_add(self.blueflame_offset),
                last.cast::<u64>().read(),
            );
        }
        self.blueflame_offset ^= self.layout.blueflame_size;
    }

    /// Whether [`Self::reap`] has work.
    #[inline(always)]
    pub fn has_completed(&self) -> bool {
        self.written != self.completed && self.cq.cursor.peek().is_some()
    }

    /// Frees what the adapter has sent.
    pub fn reap(&mut self, pool: &mut Pool) -> std::result::Result<(), CqeError> {
        while let Some(cqe) = self.cq.cursor.peek() {
            let expected =
                |signaled: &mut SignaledWqe| cqe.is(SENT) && signaled.start == cqe.counter();
            let signaled = self
                .signaled
                .pop_front_if(expected)
                .ok_or_else(|| cqe.error())?;
            self.cq.cursor.advance();
            self.completed = signaled.end;
            self.release_blocks(self.released..signaled.held, pool);
            self.released = signaled.held;
        }
        self.cq.release();
        self.awaited &= !self.signaled.is_empty() || self.held != self.held_by_signaled;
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
        self.cq.discard();
        self.release_blocks(self.released..self.held, pool);
        (self.held, self.held_by_signaled, self.released) = (0, 0, 0);
        self.lost += self
            .signaled
            .drain(..)
            .map(|signaled| u64::from(signaled.frames))
            .sum::<u64>();
        self.counted = self.frames();
        (self.written, self.rung, self.completed, self.fast_limit) = (0, 0, 0, 0);
        (self.countdown, self.awaited) = (self.batch, false);
        stopped
    }
}
