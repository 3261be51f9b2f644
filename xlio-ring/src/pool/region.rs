//! Where a pool's memory comes from: the system, or a block that the caller supplies.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{Mapping, Pool, REGION};

/// The caller's memory, which any number of pools cut their regions from.
#[derive(Debug)]
pub struct Supply {
    start: NonNull<u8>,
    /// Offsets of the regions that no pool has.
    free: Mutex<Vec<usize>>,
}

// SAFETY: `new` makes the memory ours, and each region goes to one pool at a time.
unsafe impl Send for Supply {}
// SAFETY: as above.
unsafe impl Sync for Supply {}

impl Supply {
    /// Pools take this many bytes at a time.
    pub const UNIT: usize = REGION;

    /// Takes charge of `memory`.
    ///
    /// # Safety
    /// It is writable, outlives this value, and is not written by anything else meanwhile.
    pub unsafe fn new(memory: NonNull<[u8]>) -> Self {
        let offsets = (0..memory.len() / REGION).rev().map(|index| index * REGION);
        Self {
            start: memory.cast(),
            free: Mutex::new(offsets.collect()),
        }
    }

    fn free(&self) -> MutexGuard<'_, Vec<usize>> {
        self.free.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One [unit](Supply::UNIT) of a supply, which returns to it when this is dropped.
pub(super) struct Unit {
    supply: Arc<Supply>,
    offset: usize,
}

impl Drop for Unit {
    fn drop(&mut self) {
        self.supply.free().push(self.offset);
    }
}

#[derive(Clone)]
pub(super) enum Region {
    Mapped(Arc<Mapping>),
    Supplied(Arc<Unit>),
}

impl Region {
    pub(super) fn memory(&self) -> *mut [u8] {
        let (start, len) = match self {
            Self::Mapped(mapping) => (mapping.start(), mapping.len()),
            Self::Supplied(unit) => (unit.supply.start.as_ptr().wrapping_add(unit.offset), REGION),
        };
        std::ptr::slice_from_raw_parts_mut(start, len)
    }
}

/// Keeps a pool's memory mapped after the pool is gone.
pub struct PoolMemory {
    _regions: Vec<Region>,
}

impl Pool {
    /// From now on the pool grows into `supply` alone.
    pub fn set_supply(&mut self, supply: Arc<Supply>) {
        self.supply = Some(supply);
    }

    /// The memory that its blocks lie in, oldest first. A region lasts as long as the pool.
    pub fn regions(&self) -> impl ExactSizeIterator<Item = *mut [u8]> {
        self.regions.iter().map(Region::memory)
    }

    /// A hold on the memory that the pool has now. Bytes that are still held when the ring is dropped
    /// stay where they are, and unchanged, for as long as this lives.
    pub fn hold_memory(&self) -> PoolMemory {
        PoolMemory {
            _regions: self.regions.clone(),
        }
    }

    pub(super) fn new_region(&self) -> Option<Region> {
        let Some(supply) = &self.supply else {
            let map = if self.has_huge_pages {
                super::huge
            } else {
                super::anonymous
            };
            return Some(Region::Mapped(Arc::new(map(REGION).ok()?)));
        };
        let offset = supply.free().pop()?;
        // SAFETY: the region is writable and nobody else's. Blocks must be initialised.
        unsafe { supply.start.add(offset).write_bytes(0, REGION) };
        let supply = supply.clone();
        Some(Region::Supplied(Arc::new(Unit { supply, offset })))
    }
}
