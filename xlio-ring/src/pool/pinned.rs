//! What a device that reads and writes the pool's memory by address needs from it.

use std::sync::Arc;

use super::{Block, Buf, FOREIGN, LENT, Mapping, NONE, OwnedPool, Pool, Region, Span};

/// Where bytes are, for a WQE's data segment.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub address: *const u8,
    /// Their region, or `u16::MAX` for borrowed bytes.
    pub region: u16,
    /// The key of borrowed bytes.
    pub key: u32,
}

impl OwnedPool {
    /// A pool whose pages are never replaced. Its first region is `receiving`, the ring's to lend.
    pub(crate) fn pinned(limit: usize, receiving: Arc<Mapping>) -> Self {
        let mut pool = Self::new(limit);
        pool.regions.push(Region::Mapped(receiving));
        pool.pinned = true;
        pool
    }
}

impl Pool {
    /// Empties a handle of [`Self::alloc`] to be written again, unless its block has other holders.
    pub(crate) fn clear_if_sole(&mut self, buf: &mut Buf) -> bool {
        let block = self.blocks.get_mut(buf.0.block as usize);
        let block = block.filter(|block| block.references == 1);
        block
            .map(|block| (block.filled, buf.0.end) = (0, 0))
            .is_some()
    }

    /// Where bytes are. `None` unless they are held, and there are some.
    #[inline(always)]
    pub(crate) fn locate(&self, span: Span) -> Option<Place> {
        let block = self.blocks.get(span.block as usize)?;
        // A free block has no filled bytes.
        (span.end <= block.filled && span.start != span.end).then_some(Place {
            address: block.start.wrapping_add(span.start as usize),
            region: block.region,
            key: block.slab,
        })
    }

    /// As [`Self::bytes`], but `None` unless they are held, and the pool's own.
    #[inline(always)]
    pub(crate) fn own_bytes(&self, span: Span) -> Option<&[u8]> {
        let block = self.blocks.get(span.block as usize)?;
        // SAFETY: as there, and no block starts at null.
        (span.end <= block.filled && usize::from(block.class) != FOREIGN).then(|| unsafe {
            std::hint::assert_unchecked(!block.start.is_null());
            std::slice::from_raw_parts(block.start.add(span.start as usize), span.len())
        })
    }

    /// Takes a reference for a device, and gives what [`Self::unpin`] needs.
    ///
    /// # Safety
    /// The span was just [located](Self::locate).
    #[inline(always)]
    pub(crate) unsafe fn pin(&mut self, span: Span) -> u32 {
        // SAFETY: so its block exists.
        let block = unsafe { self.blocks.get_unchecked_mut(span.block as usize) };
        block.references = block.references.wrapping_add(1);
        span.block
    }

    #[inline(always)]
    pub(crate) fn unpin(&mut self, block: u32) {
        self.release(Buf(Span {
            block,
            start: 0,
            end: 0,
        }));
    }

    /// For a burst of loans of up to `bytes` in all.
    #[inline(always)]
    pub(crate) fn relender(&mut self, bytes: usize) -> Option<Relender<'_>> {
        (self.in_use + bytes <= self.limit).then(|| Relender {
            next: self.free[LENT] as usize,
            blocks: self.blocks.as_mut_ptr(),
            pool: self,
        })
    }

    /// A handle to `len` received bytes that take up `size`. [`Self::take_back`] later gives `owner`.
    ///
    /// # Safety
    /// They lie in the first region, and the device leaves them alone until then.
    #[inline(always)]
    pub(crate) unsafe fn lend_bytes(
        &mut self,
        start: *mut u8,
        len: u32,
        size: u32,
        owner: u32,
    ) -> Option<Buf> {
        let in_use = self.in_use + size as usize;
        if in_use > self.limit {
            return None;
        }
        let mut block = self.free[FOREIGN];
        if block == NONE {
            block = self.new_entry()?;
        }
        // SAFETY: a free list has only blocks that exist.
        let state = unsafe { self.blocks.get_unchecked_mut(block as usize) };
        self.free[FOREIGN] = state.next_free;
        // All of it counts as filled, so that nothing is appended.
        (state.start, state.size, state.references, state.filled) = (start, size, 1, size);
        (state.slab, state.region, state.class, state.recent) = (owner, 0, LENT as u8, false);
        self.in_use = in_use;
        Some(Buf(Span {
            block,
            start: 0,
            end: len,
        }))
    }

    #[cold]
    fn new_entry(&mut self) -> Option<u32> {
        let block = u32::try_from(self.blocks.len())
            .ok()
            .filter(|&block| block != NONE)?;
        self.blocks.try_reserve(1).ok()?;
        self.blocks.push(Block {
            start: std::ptr::dangling_mut(),
            size: 0,
            references: 0,
            filled: 0,
            next_free: NONE,
            slab: NONE,
            region: 0,
            class: LENT as u8,
            recent: false,
        });
        Some(block)
    }

    /// The owner of a loan whose last reference was released.
    #[inline]
    pub(crate) fn take_back(&mut self) -> Option<u32> {
        let index = self.free[LENT];
        let block = self.blocks.get_mut(index as usize)?;
        self.free[LENT] = std::mem::replace(&mut block.next_free, self.free[FOREIGN]);
        self.free[FOREIGN] = index;
        Some(block.slab)
    }
}

/// Takes loans back and makes new ones with their entries, in one step.
pub(crate) struct Relender<'a> {
    pool: &'a mut Pool,
    blocks: *mut Block,
    next: usize,
}

impl Relender<'_> {
    /// The owner that [`Pool::take_back`] would give. The next loan has the same, unless it is changed.
    #[inline(always)]
    pub fn returned(&mut self) -> Option<&mut u32> {
        // SAFETY: a free list has only blocks that exist.
        (self.next != NONE as usize).then(|| unsafe { &mut (*self.blocks.add(self.next)).slab })
    }

    /// # Safety
    /// As for [`Pool::lend_bytes`], and a loan has been [returned](Self::returned).
    #[inline(always)]
    pub unsafe fn lend(&mut self, start: *mut u8, len: u32, size: u32) -> Buf {
        let block = self.next as u32;
        // SAFETY: passed on to the caller.
        let state = unsafe { &mut *self.blocks.add(self.next) };
        (state.start, state.size, state.references, state.filled) = (start, size, 1, size);
        self.next = state.next_free as usize;
        Buf(Span {
            block,
            start: 0,
            end: len,
        })
    }

    /// `bytes` is the sum of the new loans' sizes.
    #[inline(always)]
    pub fn finish(self, bytes: usize) {
        self.pool.free[LENT] = self.next as u32;
        self.pool.in_use += bytes;
    }
}
