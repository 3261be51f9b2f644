//! How a pool takes memory from the system and gives it back.

use std::ops::Range;

use super::{Block, CLASSES, NONE, Pool, Region, SLAB};

struct Slab {
    region: usize,
    offset: usize,
    blocks: Range<u32>,
    /// Scratch for `trim`.
    idle: usize,
}

#[derive(Default)]
pub(super) struct Slabs {
    all: Vec<Slab>,
    /// Slabs of each class whose memory was given back. Their blocks are on no free list.
    cold: [Vec<u32>; CLASSES.len()],
}

impl Pool {
    /// Puts one slab's blocks on the empty free list of `class`.
    #[cold]
    pub(super) fn grow(&mut self, class: usize) -> Option<()> {
        let slab = self.slabs.cold[class].pop().or_else(|| self.carve(class))?;
        for block in self.slabs.all[slab as usize].blocks.clone().rev() {
            self.blocks[block as usize].next_free = self.free[class];
            self.free[class] = block;
        }
        Some(())
    }

    fn carve(&mut self, class: usize) -> Option<u32> {
        let size = CLASSES[class];
        let first = u32::try_from(self.blocks.len()).ok()?;
        let blocks = first..first.checked_add((SLAB / size) as u32)?;
        self.blocks.try_reserve(blocks.len()).ok()?;
        self.slabs.all.try_reserve(1).ok()?;

        let slab = self.slabs.all.len();
        let (region, offset) = match self.slabs.all.last() {
            Some(last) if last.offset + 2 * SLAB <= self.regions[last.region].memory().len() => {
                (last.region, last.offset + SLAB)
            }
            Some(last) if last.region + 1 < self.regions.len() => (last.region + 1, 0),
            _ => {
                self.regions.push(self.new_region()?);
                (self.regions.len() - 1, 0)
            }
        };
        let start = self.regions[region].memory().cast::<u8>();
        self.blocks.extend((0..blocks.len()).map(|index| Block {
            start: start.wrapping_add(offset + index * size),
            size: size as u32,
            references: 0,
            filled: 0,
            next_free: NONE,
            slab: slab as u32,
            region: region.min(u16::MAX.into()) as u16,
            class: class as u8,
            recent: false,
        }));
        self.slabs.all.push(Slab {
            region,
            offset,
            blocks,
            idle: 0,
        });
        Some(slab as u32)
    }

    /// Gives the system the memory that was not used since the last call, and says how much that was.
    ///
    /// Call it about once a second. Without the `packet` feature, the memory is only set aside.
    /// An `mlx5` ring's pool is pinned, and gives nothing back. Nor does one in huge pages.
    pub fn trim(&mut self) -> usize {
        if self.pinned || self.has_huge_pages {
            return 0;
        }
        self.slabs.all.iter_mut().for_each(|slab| slab.idle = 0);
        let trimmed = (0..CLASSES.len()).map(|class| self.trim_class(class)).sum();
        if trimmed > 0 {
            self.forget_cold_slabs();
        }
        trimmed
    }

    /// Frees the records of the cold slabs at the end, whose place any class may then have. The first
    /// slab stays, to mark where the pool's own regions begin.
    fn forget_cold_slabs(&mut self) {
        let Slabs { all, cold } = &mut self.slabs;
        cold.iter_mut().for_each(|slabs| slabs.sort_unstable());
        while let [_, .., last] = &all[..]
            && last.blocks.end as usize == self.blocks.len()
            && let class = usize::from(self.blocks[last.blocks.start as usize].class)
            && (cold[class].pop_if(|slab| *slab as usize == all.len() - 1)).is_some()
        {
            self.blocks.truncate(last.blocks.start as usize);
            all.pop();
        }
        // The lowest are used first, so that the end can become cold.
        cold.iter_mut().for_each(|slabs| slabs.reverse());
        if self.blocks.len() < self.blocks.capacity() / 4 {
            self.blocks.shrink_to_fit();
            all.shrink_to_fit();
        }
    }

    fn trim_class(&mut self, class: usize) -> usize {
        let mut trimmed = 0;
        let mut next = self.free[class];
        while let Some(block) = self.blocks.get_mut(next as usize) {
            let slab = &mut self.slabs.all[block.slab as usize];
            slab.idle += usize::from(!block.recent);
            (next, block.recent) = (block.next_free, false);
            if slab.idle == slab.blocks.len() {
                if let Region::Mapped(mapping) = &self.regions[slab.region] {
                    // SAFETY: every block of the slab is free, so nothing reads it.
                    unsafe { mapping.discard(slab.offset, SLAB) };
                }
                self.slabs.cold[class].push(block.slab);
                trimmed += SLAB;
            }
        }

        let (mut kept, mut next) = (NONE, self.free[class]);
        while let Some(block) = self.blocks.get(next as usize).filter(|_| trimmed > 0) {
            let slab = &self.slabs.all[block.slab as usize];
            let after = block.next_free;
            if slab.idle < slab.blocks.len() {
                kept = next;
            } else if let Some(before) = self.blocks.get_mut(kept as usize) {
                before.next_free = after;
            } else {
                self.free[class] = after;
            }
            next = after;
        }
        trimmed
    }
}
