//! The memory that the two ends of a link share: each way, a ring of descriptors, a ring of data
//! and a table of leases.
//!
//! The stream is cut into chunks. A short one lies in its descriptor, so a small message costs one
//! cache miss. A longer one is the next thing in the data ring. The peer can write all of this at
//! any time, so references are made only to atomic words, and bytes are copied through pointers.

use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::{io, ptr};

use xlio_shm::{Bytes, CacheAligned, Shareable, Shared, WakeFlag};

use crate::copy::copy_short;
use crate::span::{Span, SpanMut, total};
use crate::wire::{HEADER, HeaderWords};

const DESCRIPTORS: u32 = 256;
const INLINE: usize = 120;
const DATA: u32 = 256 << 10;
/// The reader copies one chunk out while the writer copies the next in.
const MAX_CHUNK: usize = 8192 + 64;
/// So much of a chunk is asked for at once. The processor notices longer runs itself.
const PREFETCHED: usize = 1024;
const CACHE_LINE: u32 = 64;
pub const LEASES: usize = 2048;
/// The ticket in lease 0, which covers the buffers of messages and ends with the link.
pub const WHOLE_LINK: u64 = u64::MAX;

#[repr(C, align(128))]
struct Descriptor {
    /// The chunk's number, counted from 1, above 32 bits of length.
    stamp: AtomicU64,
    inline: Bytes<INLINE>,
}

/// The words that one end writes.
#[repr(C)]
pub struct Control {
    /// Its process id, as it sees it.
    pub process: CacheAligned<AtomicU64>,
    /// Where it has mapped the segment.
    pub address: CacheAligned<AtomicU64>,
    /// How far it has read the other's rings, as a [`Position`].
    consumed: CacheAligned<AtomicU64>,
    wants_chunks: CacheAligned<WakeFlag>,
    wants_room: CacheAligned<WakeFlag>,
    /// Counts up as it begins and ends each copy to or from the other's memory.
    pub copying: CacheAligned<AtomicU64>,
    /// What the other may reach of its memory.
    pub leases: [AtomicU64; LEASES],
}

/// All that one end writes.
#[repr(C)]
pub struct Side {
    control: Control,
    descriptors: [Descriptor; DESCRIPTORS as usize],
    data: Bytes<{ DATA as usize }>,
}

// SAFETY: only atomics and `Bytes`.
unsafe impl Shareable for Side {}

/// The accepting end's side, then the connecting end's.
pub type Sides = Shared<[Side; 2]>;

/// A place in both rings. The counts wrap.
#[derive(Clone, Copy, Default)]
struct Position {
    chunks: u32,
    bytes: u32,
}

impl Position {
    /// Where a chunk of `len` bytes starts in the data ring, and the position after it. A chunk
    /// never wraps around.
    #[inline(always)]
    fn place(self, len: usize) -> (u32, Self) {
        let (mut start, mut size) = (self.bytes, 0);
        if len > INLINE {
            size = (len as u32).next_multiple_of(CACHE_LINE);
            if start % DATA + size > DATA {
                start = start.wrapping_add(DATA - start % DATA);
            }
        }
        let after = Self {
            chunks: self.chunks.wrapping_add(1),
            bytes: start.wrapping_add(size),
        };
        (start % DATA, after)
    }

    /// Whether no more than a `1 / parts` of either ring lies between `earlier` and this.
    #[inline(always)]
    fn is_within(self, earlier: Self, parts: u32) -> bool {
        self.chunks.wrapping_sub(earlier.chunks) <= DESCRIPTORS / parts
            && self.bytes.wrapping_sub(earlier.bytes) <= DATA / parts
    }

    fn pack(self) -> u64 {
        u64::from(self.chunks) << 32 | u64::from(self.bytes)
    }

    fn unpack(word: u64) -> Self {
        Self {
            chunks: (word >> 32) as u32,
            bytes: word as u32,
        }
    }
}

pub struct Segment {
    sides: Sides,
    is_active: bool,
    produced: Position,
    /// The peer's `consumed`, when we last looked.
    freed: Position,
    consumed: Position,
    /// Our `consumed`, when we last published it.
    published: Position,
    /// The length of the chunk that is being read, and how much of it has been.
    chunk_len: usize,
    offset: usize,
    /// The peer must be woken.
    pub must_wake: bool,
}

impl Segment {
    pub fn new(sides: Sides, is_active: bool) -> Self {
        Self {
            sides,
            is_active,
            produced: Position::default(),
            freed: Position::default(),
            consumed: Position::default(),
            published: Position::default(),
            chunk_len: 0,
            offset: 0,
            must_wake: false,
        }
    }

    pub fn address(&self) -> u64 {
        self.sides.as_ptr().addr() as u64
    }

    #[inline(always)]
    fn side(&self, is_active: bool) -> &Side {
        &self.sides[usize::from(is_active)]
    }

    #[inline(always)]
    pub fn ours(&self) -> &Control {
        &self.side(self.is_active).control
    }

    #[inline(always)]
    pub fn theirs(&self) -> &Control {
        &self.side(!self.is_active).control
    }

    /// The stamp and the inline bytes of the chunk at `position`.
    #[inline(always)]
    fn descriptor(&self, side: bool, position: Position) -> (&AtomicU64, *mut u8) {
        let descriptor = &self.side(side).descriptors[(position.chunks % DESCRIPTORS) as usize];
        (&descriptor.stamp, descriptor.inline.start())
    }

    /// The room for the chunk at `position`, which has at most [`MAX_CHUNK`] bytes.
    #[inline(always)]
    fn chunk(&self, side: bool, position: Position, len: usize) -> *mut u8 {
        match len {
            0..=INLINE => self.descriptor(side, position).1,
            _ => (self.side(side).data.start()).wrapping_add(position.place(len).0 as usize),
        }
    }

    #[inline(always)]
    fn has_room(&mut self, len: usize) -> bool {
        let (_, after) = self.produced.place(len);
        after.is_within(self.freed, 1) || {
            self.freed = Position::unpack(self.theirs().consumed.load(Acquire));
            after.is_within(self.freed, 1)
        }
    }

    /// Has `fill` write a chunk of `len` bytes, if there is room for it.
    #[inline(always)]
    fn produce(&mut self, len: usize, fill: impl FnOnce(*mut u8)) -> bool {
        if len > MAX_CHUNK || !self.has_room(len) {
            return false;
        }
        fill(self.chunk(self.is_active, self.produced, len));
        let (_, after) = self.produced.place(len);
        self.must_wake |= publish(
            self.descriptor(self.is_active, self.produced).0,
            u64::from(after.chunks) << 32 | len as u64,
            &self.theirs().wants_chunks,
        );
        self.produced = after;
        true
    }

    pub fn send(&mut self, parts: &[Span<'_>]) -> usize {
        let (total, mut sent) = (total(parts), 0);
        while sent < total {
            let len = (total - sent).min(MAX_CHUNK);
            let fill = |chunk| {
                // SAFETY: the chunk has `len` bytes. A peer that has not really given them back can
                // only garble what it gets.
                unsafe { SpanMut::new(ptr::slice_from_raw_parts_mut(chunk, len)) }
                    .gather(parts, sent);
            };
            if !self.produce(len, fill) {
                break;
            }
            sent += len;
        }
        sent
    }

    /// # Safety
    /// `body` is readable.
    #[inline(always)]
    pub unsafe fn send_short(&mut self, header: &HeaderWords, body: *const [u8]) -> bool {
        // SAFETY: the chunk is aligned to 8 bytes and has room for both; the rest is the caller's promise.
        self.produce(HEADER + body.len(), |chunk| unsafe {
            copy_short(body.cast(), chunk.add(HEADER), body.len());
            // The words have just been stored, and a wider load would have to wait for that.
            for (index, word) in header.iter().enumerate() {
                chunk
                    .cast::<u64>()
                    .add(index)
                    .write_volatile(ptr::read_volatile(word));
            }
        })
    }

    /// What is unread of the next chunk, if the peer has written it. `None` if its stamp is absurd.
    #[inline(always)]
    pub fn unread(&mut self) -> Option<*const [u8]> {
        let side = !self.is_active;
        if self.offset == 0 {
            let (stamp, inline) = self.descriptor(side, self.consumed);
            // A message's second line then comes together with its first.
            prefetch(inline.wrapping_add(INLINE - 1));
            let stamp = stamp.load(Acquire);
            if (stamp >> 32) as u32 != self.consumed.chunks.wrapping_add(1) {
                return Some(ptr::slice_from_raw_parts(inline, 0));
            }
            self.chunk_len =
                Some(stamp as u32 as usize).filter(|len| (1..=MAX_CHUNK).contains(len))?;
            if self.chunk_len > INLINE {
                let chunk = self.chunk(side, self.consumed, self.chunk_len);
                for at in (0..self.chunk_len.min(PREFETCHED)).step_by(CACHE_LINE as usize) {
                    prefetch(chunk.wrapping_add(at));
                }
            }
        }
        let start = self
            .chunk(side, self.consumed, self.chunk_len)
            .wrapping_add(self.offset);
        Some(ptr::slice_from_raw_parts(
            start,
            self.chunk_len - self.offset,
        ))
    }

    /// Is done with `len` of the bytes that `unread` gave.
    #[inline(always)]
    pub fn consume(&mut self, len: usize) {
        self.offset += len;
        if self.offset < self.chunk_len {
            return;
        }
        (self.offset, self.consumed) = (0, self.consumed.place(self.chunk_len).1);
        // Giving room back in batches keeps the fence off most messages.
        if !self.consumed.is_within(self.published, 8) {
            self.published = self.consumed;
            self.must_wake |= publish(
                &self.ours().consumed,
                self.consumed.pack(),
                &self.theirs().wants_room,
            );
        }
    }

    pub fn receive(&mut self, mut into: SpanMut<'_>) -> io::Result<usize> {
        let mut filled = 0;
        while into.len() != 0 {
            let unread = self.unread().ok_or(io::ErrorKind::InvalidData)?;
            if unread.is_empty() {
                break;
            }
            // SAFETY: the bytes are inside the segment.
            let len = into.fill(unsafe { Span::new(unread, true) });
            self.consume(len);
            filled += len;
        }
        Ok(filled)
    }

    /// Asks to be woken. False if there is work already.
    pub fn arm(&mut self, sending: bool) -> bool {
        self.ours().wants_chunks.raise();
        if sending {
            self.ours().wants_room.raise();
        }
        self.unread().is_some_and(|unread| unread.is_empty())
            && !(sending && self.has_room(MAX_CHUNK))
    }
}

/// Stores `value`, and says whether the other end sleeps and must be woken.
#[inline(always)]
fn publish(word: &AtomicU64, value: u64, sleeper: &WakeFlag) -> bool {
    word.store(value, Release);
    fence(SeqCst);
    sleeper.take()
}

#[inline(always)]
fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}

#[test]
fn a_stream_crosses_the_rings_whole_where_their_counts_wrap() -> io::Result<()> {
    let (sides, file) = Sides::create(c"test")?;
    let (mut writer, mut reader) = (
        Segment::new(sides, true),
        Segment::new(Sides::open(file)?, false),
    );
    let start = Position {
        chunks: u32::MAX - 1000,
        bytes: u32::MAX - (3 * DATA - 1),
    };
    (
        writer.produced,
        writer.freed,
        reader.consumed,
        reader.published,
    ) = (start, start, start, start);
    reader.ours().consumed.store(start.pack(), Release);
    let mut random = fastrand::Rng::with_seed(1);
    let (mut stream, mut arrived) = (vec![0; 8 << 20], vec![0; 8 << 20]);
    random.fill(&mut stream);
    let (mut sent, mut received) = (0, 0);
    while received < stream.len() {
        let mut end = |from: usize| {
            let most = 1 << random.u32(1..17);
            (from + random.usize(..most)).min(stream.len())
        };
        let middle = end(sent);
        let parts = [&stream[sent..middle], &[], &stream[middle..end(middle)]];
        sent += writer.send(&parts.map(Span::from));
        received += reader.receive((&mut arrived[received..end(received)]).into())?;
    }
    assert!(stream == arrived);
    Ok(())
}
