//! Registered memory to send from, for a process that may not pin any more.
//!
//! Without CAP_IPC_LOCK, what is pinned counts against RLIMIT_MEMLOCK, whose usual 8 MiB a ring
//! exceeds from the start. Payloads in the regions that the pool gains later are copied through here.

use std::collections::VecDeque;

use crate::{Buf, Pool, Span};

/// The size and the number of the blocks for single packets, and for those that are segmented.
const SIZES: [(usize, usize); 2] = [(2048, 512), (Pool::MAX_BLOCK, 30)];

/// Blocks of each size, oldest use first, which is also the order in which sends complete.
pub struct BounceBuffers([VecDeque<Buf>; 2]);

impl BounceBuffers {
    /// Takes at most a quarter of the pool for each size. The caller then registers its regions.
    pub fn new(pool: &mut Pool) -> Option<Self> {
        let blocks = SIZES.map(|(size, count)| {
            let count = count.min(pool.limit() / 4 / size);
            (0..count)
                .map_while(|_| pool.alloc(size))
                .collect::<VecDeque<_>>()
        });
        blocks
            .iter()
            .all(|blocks| !blocks.is_empty())
            .then_some(Self(blocks))
    }

    /// A copy of `payload`, to be posted at once. `None` while the adapter still reads every block.
    pub fn copy(&mut self, payload: &[Span], pool: &mut Pool) -> Option<Span> {
        let len: usize = payload.iter().map(|span| span.len()).sum();
        let blocks = &mut self.0[usize::from(len > SIZES[0].0)];
        let buf = blocks.front_mut()?;
        pool.clear_if_sole(buf).then_some(())?;
        payload
            .iter()
            .for_each(|&span| _ = pool.append_span(buf, span));
        let span = buf.span();
        blocks.rotate_left(1);
        Some(span)
    }
}
