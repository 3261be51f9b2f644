//! Packet memory: counted blocks in a few sizes, reached through move-only handles.
//!
//! Memory comes in regions that never move, so that a device can register each once. The pool cuts
//! its own regions into slabs, and each slab into blocks of one size. A ring may add a region of its
//! own, whose blocks go back to the ring when they are released: `lending` does that for `xdp`, and
//! `pinned` for `mlx5`. `foreign` has blocks that stand for the caller's memory.

mod foreign;
mod handle;
#[cfg(not(feature = "packet"))]
mod heap;
#[cfg(feature = "xdp")]
mod lending;
#[cfg(feature = "packet")]
pub(crate) mod mapping;
#[cfg(feature = "mlx5")]
mod pinned;
mod region;
mod slabs;

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{ptr, slice};

pub use handle::{Buf, Span};
#[cfg(not(feature = "packet"))]
use heap::{Mapping, anonymous, anonymous as huge};
#[cfg(feature = "packet")]
use mapping::{Mapping, anonymous, huge};
#[cfg(feature = "mlx5")]
pub(crate) use pinned::Relender;
use region::Region;
pub use region::{PoolMemory, Supply};
use slabs::Slabs;

/// Block sizes. The largest holds a 64 kB frame with its link header.
const CLASSES: [usize; 4] = [256, 2048, 16 << 10, 68 << 10];
const SLAB: usize = Pool::MAX_BLOCK;
/// Below the size of a huge page, so that the first touch costs one small page.
const REGION: usize = 16 * SLAB;
/// The class of blocks that belong to the ring.
const LENT: usize = CLASSES.len();
/// The class of blocks that stand for the caller's memory. Their size is 0, and `slab` is their key.
const FOREIGN: usize = LENT + 1;
/// Free lists. A power of two spares a bounds check.
const LISTS: usize = (FOREIGN + 1).next_power_of_two();
/// Ends a free list, and is the block of a handle that holds nothing.
const NONE: u32 = u32::MAX;

struct Block {
    /// `size` initialised bytes of a region that lives as long as the pool.
    start: *mut u8,
    size: u32,
    references: u32,
    /// Bytes before this offset are written, and never change while the block is held. 0 when free.
    filled: u32,
    next_free: u32,
    slab: u32,
    /// Its place in [`Pool::regions`].
    #[cfg_attr(not(feature = "mlx5"), expect(dead_code))]
    region: u16,
    class: u8,
    /// Allocated since the last trim.
    recent: bool,
}

/// Packet memory that grows on demand up to a limit. An [`OwnedPool`] holds one.
///
/// Nothing here panics: a [`Span`] whose block is free reads as empty.
///
/// A device goes on reading and writing the pool that its ring was opened with. So a pool is
/// unsized, like `str`, which keeps a caller with `&mut Pool` from moving or replacing it. That is
/// the only purpose of the type parameter.
///
/// ```compile_fail,E0277
/// fn exchange(a: &mut impl xlio_ring::Ring, b: &mut impl xlio_ring::Ring) {
///     std::mem::swap(a.pool_mut(), b.pool_mut());
/// }
/// ```
pub struct Pool<Tail: ?Sized = [()]> {
    blocks: Vec<Block>,
    /// Last in, first out, so that the warmest block is used next.
    free: [u32; LISTS],
    limit: usize,
    /// With more bytes than this in use, the pool [is low](Pool::is_low).
    plenty: usize,
    in_use: usize,
    slabs: Slabs,
    regions: Vec<Region>,
    supply: Option<Arc<Supply>>,
    /// A device has the regions' pages, and would not notice that they were replaced.
    pinned: bool,
    /// Its own regions are huge pages, which giving a slab back would split.
    has_huge_pages: bool,
    /// What [`Pool::keep`] was given.
    owners: Vec<Arc<dyn Send + Sync>>,
    _tail: Tail,
}

// SAFETY: the pointers lead into regions that the pool keeps, and are written only through `&mut`.
unsafe impl<Tail: ?Sized + Send> Send for Pool<Tail> {}
// SAFETY: as above.
unsafe impl<Tail: ?Sized + Sync> Sync for Pool<Tail> {}

/// A [`Pool`] as its ring stores it.
pub struct OwnedPool(Pool<[(); 0]>);

impl OwnedPool {
    /// An empty pool that lends at most `limit` bytes.
    pub fn new(limit: usize) -> Self {
        Self(Pool {
            blocks: Vec::new(),
            free: [NONE; _],
            limit,
            plenty: limit - limit / 4,
            in_use: 0,
            slabs: Slabs::default(),
            regions: Vec::new(),
            supply: None,
            pinned: false,
            has_huge_pages: false,
            owners: Vec::new(),
            _tail: [],
        })
    }

    /// Says whether it is to grow in transparent huge pages.
    #[cfg(feature = "packet")]
    pub(crate) fn with_huge_pages(mut self, has_huge_pages: bool) -> Self {
        self.has_huge_pages = has_huge_pages;
        self
    }
}

impl Deref for OwnedPool {
    type Target = Pool;

    #[inline(always)]
    fn deref(&self) -> &Pool {
        &self.0
    }
}

impl DerefMut for OwnedPool {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Pool {
        &mut self.0
    }
}

impl Pool {
    /// The most bytes that one block holds.
    pub const MAX_BLOCK: usize = CLASSES[CLASSES.len() - 1];

    /// An empty handle with room for `capacity` bytes, or for [`Self::MAX_BLOCK`] if that is less.
    #[inline]
    pub fn alloc(&mut self, capacity: usize) -> Option<Buf> {
        let (block, _) = self.take(capacity, self.limit)?;
        Some(Buf(Span {
            block,
            start: 0,
            end: 0,
        }))
    }

    /// A handle to a copy of `data`, unless that is more than one block or would leave the pool [low](Self::is_low).
    #[inline(always)]
    pub fn store_if_plenty(&mut self, data: &[u8]) -> Option<Buf> {
        self.store(data, self.plenty)
    }

    /// The same, up to the limit.
    #[inline(always)]
    pub(crate) fn store_if_room(&mut self, data: &[u8]) -> Option<Buf> {
        self.store(data, self.limit)
    }

    #[inline(always)]
    fn store(&mut self, data: &[u8], limit: usize) -> Option<Buf> {
        // Apart, so that the smallest class is a constant.
        let (block, state) = match data.len() {
            len if len <= CLASSES[0] => self.take(CLASSES[0], limit),
            len if len <= Self::MAX_BLOCK => self.take(len, limit),
            _ => None,
        }?;
        let end = data.len() as u32;
        state.filled = end;
        // SAFETY: the block was free, so nothing borrows it, and its class holds that many bytes.
        unsafe { ptr::copy_nonoverlapping(data.as_ptr(), state.start, data.len()) };
        Some(Buf(Span {
            block,
            start: 0,
            end,
        }))
    }

    #[inline(always)]
    fn take(&mut self, capacity: usize, limit: usize) -> Option<(u32, &mut Block)> {
        let fits = CLASSES.iter().position(|&size| size >= capacity);
        let class = fits.unwrap_or(CLASSES.len() - 1);
        let in_use = self.in_use + CLASSES[class];
        if in_use > limit {
            return None;
        }
        if self.free[class] as usize >= self.blocks.len() {
            self.grow(class)?;
        }
        let block = self.free[class];
        let state = self.blocks.get_mut(block as usize)?;
        (self.free[class], self.in_use) = (state.next_free, in_use);
        (state.references, state.recent) = (1, true);
        Some((block, state))
    }

    /// How many bytes [`Self::append`] would take: none unless `buf` ends where its block is filled.
    #[inline]
    pub fn room(&self, buf: &Buf) -> usize {
        match self.blocks.get(buf.0.block as usize) {
            Some(block) if block.filled == buf.0.end && block.references > 0 => {
                block.size.saturating_sub(block.filled) as usize
            }
            _ => 0,
        }
    }

    /// Grows `buf` by up to `len` bytes, and returns them for the caller to write.
    #[inline]
    pub(crate) fn extend(&mut self, buf: &mut Buf, len: usize) -> &mut [u8] {
        let count = len.min(self.room(buf));
        let Some(block) = self.blocks.get_mut(buf.0.block as usize) else {
            return &mut [];
        };
        let offset = block.filled as usize;
        block.filled += count as u32;
        buf.0.end += count as u32;
        // SAFETY: `room` keeps the range inside the block, and the pool is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(block.start.add(offset), count) }
    }

    /// Adds as much of `data` as there is room for, and says how much that was.
    #[inline]
    pub fn append(&mut self, buf: &mut Buf, data: &[u8]) -> usize {
        let to = self.extend(buf, data.len());
        to.copy_from_slice(&data[..to.len()]);
        to.len()
    }

    /// Like [`Self::append`], from bytes of this pool.
    pub fn append_span(&mut self, buf: &mut Buf, from: Span) -> usize {
        let from = ptr::from_ref(self.bytes(from));
        let to = self.extend(buf, from.len());
        // SAFETY: the source was filled before and the target was not, so they do not overlap.
        unsafe { ptr::copy_nonoverlapping(from.cast(), to.as_mut_ptr(), to.len()) };
        to.len()
    }

    /// The bytes that `span` names.
    #[inline]
    pub fn bytes(&self, span: Span) -> &[u8] {
        match self.blocks.get(span.block as usize) {
            // SAFETY: filled bytes lie inside the block and do not change while the pool is borrowed.
            Some(block) if span.end <= block.filled => unsafe {
                slice::from_raw_parts(block.start.add(span.start as usize), span.len())
            },
            _ => &[],
        }
    }

    /// Another reference to bytes that are already held.
    #[inline]
    pub fn retain(&mut self, span: Span) -> Buf {
        match self.blocks.get_mut(span.block as usize) {
            Some(block) if (1..1 << 31).contains(&block.references) && span.end <= block.filled => {
                block.references += 1;
                Buf(span)
            }
            _ => Buf::default(),
        }
    }

    /// Gives a reference back. The last one frees the block.
    #[inline(always)]
    pub fn release(&mut self, buf: Buf) {
        let Some(block) = self.blocks.get_mut(buf.0.block as usize) else {
            return;
        };
        if block.references == 1 {
            let free = &mut self.free[usize::from(block.class) % LISTS];
            (block.references, block.filled, block.next_free) = (0, 0, *free);
            *free = buf.0.block;
            self.in_use -= block.size as usize;
        } else {
            block.references = block.references.saturating_sub(1);
        }
    }

    /// The size of the block that `buf` keeps from being reused.
    #[inline]
    pub fn footprint(&self, buf: &Buf) -> usize {
        (self.blocks.get(buf.0.block as usize)).map_or(0, |block| block.size as usize)
    }

    /// Bytes in blocks that are held.
    #[inline]
    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// Whether so little is left that holders should pack their bytes and take no more than they must.
    #[inline]
    pub fn is_low(&self) -> bool {
        self.in_use > self.plenty
    }
}
