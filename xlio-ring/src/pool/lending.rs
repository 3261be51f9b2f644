//! Blocks that a device fills and a ring lends out.

use std::sync::Arc;

use super::{Block, Buf, LENT, Mapping, NONE, OwnedPool, Pool, Region, Span};

impl OwnedPool {
    /// A pool whose first blocks are the first `count` chunks of `region`, all with the ring.
    pub(crate) fn with_chunks(
        limit: usize,
        region: Arc<Mapping>,
        size: usize,
        count: usize,
    ) -> Self {
        let mut pool = Self::new(limit);
        pool.blocks
            .extend((0..count.min(region.len() / size)).map(|index| Block {
                start: region.start().wrapping_add(index * size),
                size: size as u32,
                references: 0,
                filled: 0,
                next_free: NONE,
                slab: NONE,
                region: 0,
                class: LENT as u8,
                recent: false,
            }));
        pool.regions.push(Region::Mapped(region));
        pool
    }
}

impl Pool {
    /// Whether `bytes` more may be held.
    pub(crate) fn has_room(&self, bytes: usize) -> bool {
        self.in_use + bytes <= self.limit
    }

    /// A handle to `len` bytes at `offset` of a chunk.
    ///
    /// # Safety
    /// The device must leave the chunk alone until [`Self::reclaim`] returns it.
    pub(crate) unsafe fn lend(&mut self, chunk: usize, offset: usize, len: usize) -> Option<Buf> {
        let block = self.blocks.get_mut(chunk)?;
        let end = offset + len;
        if usize::from(block.class) != LENT || block.references > 0 || end > block.size as usize {
            return None;
        }
        (block.references, block.filled) = (1, end as u32);
        self.in_use += block.size as usize;
        Some(Buf(Span {
            block: chunk as u32,
            start: offset as u32,
            end: end as u32,
        }))
    }

    /// A lent chunk whose last reference was released.
    #[inline]
    pub(crate) fn reclaim(&mut self) -> Option<usize> {
        let chunk = self.free[LENT] as usize;
        self.free[LENT] = self.blocks.get(chunk)?.next_free;
        Some(chunk)
    }
}
