//! Blocks that stand for the caller's own memory, so that it is sent without a copy.

use std::ptr::NonNull;
use std::sync::Arc;

use super::{Block, Buf, FOREIGN, NONE, Pool, Span};

impl Pool {
    /// A handle to the caller's own bytes. They do not count against the limit.
    ///
    /// `key` is what [`Ring::register`](crate::Ring::register) gave for memory that holds them.
    ///
    /// # Safety
    /// The bytes stay valid and unchanged while any reference to them is held: release this one
    /// last, once [`Self::is_sole`] says so.
    #[inline]
    pub unsafe fn borrow(&mut self, bytes: NonNull<[u8]>, key: u32) -> Option<Buf> {
        let len = u32::try_from(bytes.len()).ok()?;
        let state = Block {
            start: bytes.as_ptr().cast(),
            size: 0,
            references: 1,
            filled: len,
            next_free: NONE,
            slab: key,
            region: u16::MAX,
            class: FOREIGN as u8,
            recent: false,
        };
        let mut block = self.free[FOREIGN];
        if let Some(free) = self.blocks.get_mut(block as usize) {
            self.free[FOREIGN] = std::mem::replace(free, state).next_free;
        } else {
            block = u32::try_from(self.blocks.len())
                .ok()
                .filter(|&n| n != NONE)?;
            self.blocks.try_reserve(1).ok()?;
            self.blocks.push(state);
        }
        Some(Buf(Span {
            block,
            start: 0,
            end: len,
        }))
    }

    /// The key of bytes that were [borrowed](Self::borrow), or `None` for the pool's own.
    #[inline]
    pub fn foreign_key(&self, span: Span) -> Option<u32> {
        let block = self.blocks.get(span.block as usize)?;
        (usize::from(block.class) == FOREIGN).then_some(block.slab)
    }

    /// Keeps `owner` alive for as long as the pool, so that its memory outlasts every loan of it.
    pub fn keep(&mut self, owner: Arc<dyn Send + Sync>) {
        self.owners.push(owner);
    }

    /// Whether this is the pool that [keeps](Self::keep) `owner`.
    ///
    /// [`Ring`](crate::Ring) is safe to implement, so a caller that lends through any ring must check
    /// that it is still shown the pool that it lent to.
    #[inline]
    pub fn keeps<T>(&self, owner: &Arc<T>) -> bool {
        (self.owners.iter()).any(|kept| std::ptr::addr_eq(Arc::as_ptr(kept), Arc::as_ptr(owner)))
    }

    /// Grows `buf` to the end of its block, and gives those bytes for another thread to write.
    ///
    /// # Safety
    /// Until the writing is done, `buf` stays held and nothing reads the bytes through the pool,
    /// which takes them for finished.
    ///
    /// ```compile_fail,E0133
    /// fn expose(pool: &mut xlio_ring::Pool, buf: &mut xlio_ring::Buf) {
    ///     pool.expose(buf);
    /// }
    /// ```
    pub unsafe fn expose(&mut self, buf: &mut Buf) -> NonNull<[u8]> {
        self.extend(buf, usize::MAX).into()
    }

    /// The most bytes that it lends.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Whether `buf` is the only reference to its block.
    #[inline]
    pub fn is_sole(&self, buf: &Buf) -> bool {
        (self.blocks.get(buf.0.block as usize)).is_none_or(|block| block.references <= 1)
    }
}
