//! The memory that the two ends of a link share: a ring of cells and a table of leases each way.

use std::cell::UnsafeCell;
use std::io::{self, IoSlice};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use rustix::fs::SealFlags;

use super::protocol::{announce_sleep, publish};
use crate::memory::Mapping;
use crate::provider::{gather, total};
use crate::wire::HEADER;

const CELLS: u64 = 64;
/// With its stamp a cell is an odd number of cache lines, so that stamps use all cache sets.
const CELL_BYTES: usize = 8192 + FIRST_LINE;
const FIRST_LINE: usize = 56;
pub const LEASES: usize = 2048;

/// A word with its cache line, and the one that is prefetched with it, to itself.
#[repr(C, align(128))]
pub struct Line(pub AtomicU64);

/// The stamp shares a cache line with the first bytes, so a small message costs one miss.
#[repr(C, align(64))]
struct Cell {
    /// The cell's number, counted from 1, above 16 bits of length.
    stamp: AtomicU64,
    bytes: UnsafeCell<[u8; CELL_BYTES]>,
}

/// What one end writes.
#[repr(C)]
pub struct Side {
    /// Its process id, as it sees it.
    pub process: Line,
    /// How many of the other's cells it has emptied.
    consumed: Line,
    wants_cells: Line,
    wants_room: Line,
    /// Counts up as it begins and ends each copy to or from the other's memory.
    pub copying: Line,
    /// What the other may reach of its memory.
    pub leases: [AtomicU64; LEASES],
    cells: [Cell; CELLS as usize],
}

pub const SIZE: usize = 2 * size_of::<Side>();

pub struct Segment {
    mapping: Mapping,
    own: usize,
    produced: u64,
    /// The peer's `consumed`, when we last looked.
    freed: u64,
    consumed: u64,
    /// How much of the current cell has been read.
    offset: usize,
    /// The peer must be woken.
    pub must_ring: bool,
}

impl Segment {
    pub fn map(file: impl AsFd, is_dialler: bool) -> io::Result<Self> {
        if !rustix::fs::fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let mapping = Mapping::new(file, SIZE, true)?;
        Ok(Self {
            mapping,
            own: usize::from(is_dialler),
            produced: 0,
            freed: 0,
            consumed: 0,
            offset: 0,
            must_ring: false,
        })
    }

    fn side(&self, index: usize) -> &Side {
        // SAFETY: the mapping holds two sides, is aligned to a page and cannot shrink. Any bytes
        // are a valid side, and all of it is atomic or in cells.
        unsafe { &*self.mapping.start().cast::<Side>().add(index) }
    }

    pub fn ours(&self) -> &Side {
        self.side(self.own)
    }

    pub fn theirs(&self) -> &Side {
        self.side(1 - self.own)
    }

    fn has_room(&mut self) -> bool {
        if self.produced.wrapping_sub(self.freed) >= CELLS {
            self.freed = self.theirs().consumed.0.load(Acquire);
        }
        self.produced.wrapping_sub(self.freed) < CELLS
    }

    /// Fills one cell, if one is free, with as many bytes as `fill` says.
    #[inline]
    fn produce(&mut self, fill: impl FnOnce(&mut [u8; CELL_BYTES]) -> usize) -> Option<usize> {
        if !self.has_room() {
            return None;
        }
        let cell = &self.ours().cells[(self.produced % CELLS) as usize];
        // SAFETY: the peer has given the cell back. One that lies can only garble what it gets.
        let len = fill(unsafe { &mut *cell.bytes.get() });
        self.must_ring |= publish(
            &cell.stamp,
            (self.produced + 1) << 16 | len as u64,
            &self.theirs().wants_cells.0,
        );
        self.produced += 1;
        Some(len)
    }

    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let (mut sent, total) = (0, total(parts));
        while sent < total
            && let Some(len) = self.produce(|cell| gather(parts, sent, cell))
        {
            sent += len;
        }
        sent
    }

    #[inline]
    pub fn send_short(&mut self, header: &[u8; HEADER], body: &[u8]) -> bool {
        let len = HEADER + body.len();
        let fill = |cell: &mut [u8; CELL_BYTES]| {
            cell[HEADER..len].copy_from_slice(body);
            cell[..HEADER].copy_from_slice(header);
            len
        };
        len <= CELL_BYTES && self.produce(fill).is_some()
    }

    /// What is unread of the next cell, if the peer has filled it. `None` if its stamp is absurd.
    #[inline]
    pub fn unread(&self) -> Option<&[u8]> {
        let cell = &self.theirs().cells[(self.consumed % CELLS) as usize];
        // A message's second line then comes together with its first.
        prefetch(cell.bytes.get().cast::<u8>().wrapping_add(FIRST_LINE));
        let stamp = cell.stamp.load(Acquire);
        if stamp & !0xffff != (self.consumed + 1) << 16 {
            return Some(&[]);
        }
        // SAFETY: the peer has given the cell up. Its bytes are only ever copied before use.
        let bytes = unsafe { &*cell.bytes.get() };
        bytes
            .get(self.offset..stamp as u16 as usize)
            .filter(|unread| !unread.is_empty())
    }

    #[inline]
    pub fn skip(&mut self, len: usize) {
        self.offset += len;
        if self.offset
            >= self.theirs().cells[(self.consumed % CELLS) as usize]
                .stamp
                .load(Acquire) as u16 as usize
        {
            self.offset = 0;
            self.consumed += 1;
            // Giving cells back in batches keeps the fence off most messages.
            if self.consumed.is_multiple_of(8) {
                self.must_ring |= publish(
                    &self.ours().consumed.0,
                    self.consumed,
                    &self.theirs().wants_room.0,
                );
            }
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
            into[filled..filled + len].copy_from_slice(&unread[..len]);
            self.skip(len);
            filled += len;
        }
        Ok(filled)
    }

    /// Asks to be woken. False if there is work already.
    pub fn arm(&mut self, sending: bool) -> bool {
        announce_sleep(&self.ours().wants_cells.0);
        if sending {
            announce_sleep(&self.ours().wants_room.0);
        }
        self.unread().is_some_and(<[u8]>::is_empty) && !(sending && self.has_room())
    }
}

#[inline]
fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}
