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

    pub fn send(&mut self, parts: &[IoSlice<'_>]) -> usize {
        let (mut sent, total) = (0, total(parts));
        while sent < total && self.has_room() {
            let cell = &self.ours().cells[(self.produced % CELLS) as usize];
            // SAFETY: the peer has given the cell back. One that lies can only garble what it gets.
            let (first, rest) = unsafe { &mut *cell.bytes.get() }.split_at_mut(FIRST_LINE);
            // The peer spins on the first line, so that is written last and all at once.
            let len = gather(parts, sent + FIRST_LINE, rest) + gather(parts, sent, first);
            self.must_ring |= publish(
                &cell.stamp,
                (self.produced + 1) << 16 | len as u64,
                &self.theirs().wants_cells.0,
            );
            self.produced += 1;
            sent += len;
        }
        sent
    }

    /// The next cell and its length, if the peer has filled it.
    fn next(&self) -> Option<(&Cell, usize)> {
        let cell = &self.theirs().cells[(self.consumed % CELLS) as usize];
        let stamp = cell.stamp.load(Acquire);
        (stamp & !0xffff == (self.consumed + 1) << 16).then_some((cell, stamp as u16 as usize))
    }

    pub fn receive(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let mut filled = 0;
        while filled < into.len()
            && let Some((cell, len)) = self.next()
        {
            if len > CELL_BYTES || len <= self.offset {
                return Err(io::ErrorKind::InvalidData.into());
            }
            if self.offset == 0 && len > FIRST_LINE {
                prefetch(cell.bytes.get().cast::<u8>().wrapping_add(FIRST_LINE));
            }
            let taken = (len - self.offset).min(into.len() - filled);
            // SAFETY: both ranges were checked just above, and the bytes are only copied.
            unsafe {
                cell.bytes
                    .get()
                    .cast::<u8>()
                    .add(self.offset)
                    .copy_to_nonoverlapping(into[filled..].as_mut_ptr(), taken)
            };
            filled += taken;
            self.offset += taken;
            if self.offset == len {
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
        Ok(filled)
    }

    /// Asks to be woken. False if there is work already.
    pub fn arm(&mut self, sending: bool) -> bool {
        announce_sleep(&self.ours().wants_cells.0);
        if sending {
            announce_sleep(&self.ours().wants_room.0);
        }
        self.next().is_none() && !(sending && self.has_room())
    }
}

/// Starts to fetch a message's second line while its header is looked at.
fn prefetch(_line: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch has no effect that a program can see.
    unsafe {
        std::arch::x86_64::_mm_prefetch(_line.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
}
