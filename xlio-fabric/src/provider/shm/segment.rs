//! The memory that the two ends of a link share: each way, a ring of descriptors, a ring of data
//! and a table of leases.
//!
//! The stream is cut into chunks. A short one lies in its descriptor, so a small message costs one
//! cache miss. A longer one is the next thing in the data ring. The peer can write all of this at
//! any time, so references are made only to atomic words, and bytes are copied through pointers.

use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use rustix::fs::SealFlags;

use super::protocol::{announce_sleep, publish};
use crate::copy::copy_short;
use crate::memory::Mapping;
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

/// A word with its cache line, and the one that is prefetched with it, to itself.
#[repr(C, align(128))]
pub struct Line(pub AtomicU64);

#[repr(C, align(128))]
struct Descriptor {
    /// The chunk's number, counted from 1, above 32 bits of length.
    stamp: AtomicU64,
    inline: [u8; INLINE],
}

/// The words that one end writes.
#[repr(C)]
pub struct Control {
    /// Its process id, as it sees it.
    pub process: Line,
    /// Where it has mapped the segment.
    pub address: Line,
    /// How far it has read the other's rings, as a [`Position`].
    consumed: Line,
    wants_chunks: Line,
    wants_room: Line,
    /// Counts up as it begins and ends each copy to or from the other's memory.
    pub copying: Line,
    /// What the other may reach of its memory.
    pub leases: [AtomicU64; LEASES],
}

/// All that one end writes.
#[repr(C)]
struct Side {
    control: Control,
    descriptors: [Descriptor; DESCRIPTORS as usize],
    data: [u8; DATA as usize],
}

pub const SIZE: usize = 2 * size_of::<Side>();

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
    mapping: Mapping,
    own: usize,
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
    pub fn map(file: impl AsFd, is_active: bool) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self {
            mapping: Mapping::new(file, SIZE, true)?,
            own: usize::from(is_active),
            produced: Position::default(),
            freed: Position::default(),
            consumed: Position::default(),
            published: Position::default(),
            chunk_len: 0,
            offset: 0,
            must_wake: false,
        })
    }

    pub fn address(&self) -> u64 {
        self.mapping.start().addr() as u64
    }

    /// The mapping holds two sides, is aligned to a page and cannot shrink.
    #[inline(always)]
    fn side(&self, index: usize) -> *mut Side {
        self.mapping.start().cast::<Side>().wrapping_add(index)
    }

    #[inline(always)]
    pub fn ours(&self) -> &Control {
        // SAFETY: it is inside the mapping, and all of it is atomic.
        unsafe { &(*self.side(self.own)).control }
    }

    #[inline(always)]
    pub fn theirs(&self) -> &Control {
        // SAFETY: as above.
        unsafe { &(*self.side(1 - self.own)).control }
    }

    /// The stamp and the inline bytes of the chunk at `position`.
    #[inline(always)]
    fn descriptor(&self, side: usize, position: Position) -> (&AtomicU64, *mut u8) {
        // SAFETY: it is inside the mapping, and only the atomic word is borrowed.
        unsafe {
            let descriptor =
                &raw mut (*self.side(side)).descriptors[(position.chunks % DESCRIPTORS) as usize];
            (&(*descriptor).stamp, (&raw mut (*descriptor).inline).cast())
        }
    }

    /// The room for the chunk at `position`, which has at most [`MAX_CHUNK`] bytes.
    #[inline(always)]
    fn chunk(&self, side: usize, position: Position, len: usize) -> *mut u8 {
        match len {
            0..=INLINE => self.descriptor(side, position).1,
            // SAFETY: `place` gives an offset inside the ring.
            _ => unsafe { &raw mut (*self.side(side)).data[position.place(len).0 as usize] },
        }
    }

    #[inline(always)]
    fn has_room(&mut self, len: usize) -> bool {
        let (_, after) = self.produced.place(len);
        after.is_within(self.freed, 1) || {
            self.freed = Position::unpack(self.theirs().consumed.0.load(Acquire));
            after.is_within(self.freed, 1)
        }
    }

    /// Has `fill` write a chunk of `len` bytes, if there is room for it.
    #[inline(always)]
    fn produce(&mut self, len: usize, fill: impl FnOnce(*mut u8)) -> bool {
        if len > MAX_CHUNK || !self.has_room(len) {
            return false;
        }
        fill(self.chunk(self.own, self.produced, len));
        let (_, after) = self.produced.place(len);
        self.must_wake |= publish(
            self.descriptor(self.own, self.produced).0,
            u64::from(after.chunks) << 32 | len as u64,
            &self.theirs().wants_chunks.0,
        );
        self.produced = after;
        true
    }

    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let total: usize = parts.iter().map(|part| part.len()).sum();
        let (mut sent, mut index, mut offset) = (0, 0, 0);
        while sent < total {
            let len = (total - sent).min(MAX_CHUNK);
            let fill = |chunk: *mut u8| {
                let mut filled = 0;
                while filled < len {
                    let rest = &parts[index][offset..];
                    let count = rest.len().min(len - filled);
                    // SAFETY: the chunk has `len` bytes. A peer that has not really given them
                    // back can only garble what it gets.
                    unsafe { ptr::copy_nonoverlapping(rest.as_ptr(), chunk.add(filled), count) };
                    filled += count;
                    (index, offset) = match count == rest.len() {
                        true => (index + 1, 0),
                        false => (index, offset + count),
                    };
                }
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
                    .write(ptr::read_volatile(word));
            }
        })
    }

    /// What is unread of the next chunk, if the peer has written it. `None` if its stamp is absurd.
    #[inline(always)]
    pub fn unread(&mut self) -> Option<*const [u8]> {
        let side = 1 - self.own;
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
                &self.ours().consumed.0,
                self.consumed.pack(),
                &self.theirs().wants_room.0,
            );
        }
    }

    pub fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < into.len() {
            let unread = self.unread().ok_or(io::ErrorKind::InvalidData)?;
            let len = unread.len().min(into.len() - filled);
            if len == 0 {
                break;
            }
            // SAFETY: both have at least `len` bytes.
            unsafe { ptr::copy_nonoverlapping(unread.cast(), into[filled..].as_mut_ptr(), len) };
            self.consume(len);
            filled += len;
        }
        Ok(filled)
    }

    /// Asks to be woken. False if there is work already.
    pub fn arm(&mut self, sending: bool) -> bool {
        announce_sleep(&self.ours().wants_chunks.0);
        if sending {
            announce_sleep(&self.ours().wants_room.0);
        }
        self.unread().is_some_and(|unread| unread.is_empty())
            && !(sending && self.has_room(MAX_CHUNK))
    }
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
    let file = crate::memory::sealed_file(SIZE)?;
    let (mut writer, mut reader) = (Segment::map(&file, true)?, Segment::map(&file, false)?);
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
    reader
        .ours()
        .consumed
        .0
        .store(start.pack(), std::sync::atomic::Ordering::Release);
    let mut random = fastrand::Rng::with_seed(1);
    let (mut stream, mut copy) = (vec![0; 8 << 20], vec![0; 8 << 20]);
    random.fill(&mut stream);
    let (mut sent, mut received) = (0, 0);
    while received < stream.len() {
        let mut end = |from: usize| {
            let most = 1 << random.u32(1..17);
            (from + random.usize(..most)).min(stream.len())
        };
        let middle = end(sent);
        let parts = [&stream[sent..middle], &[], &stream[middle..end(middle)]];
        sent += writer.send(&parts.map(IoSlice::new));
        received += reader.receive(&mut copy[received..end(received)])?;
    }
    assert!(stream == copy);
    Ok(())
}
