//! Containers that allocate only when they reach a new high-water mark.

mod arena;
mod bytes;
mod fifo;
mod slab;
mod wheel;

pub(crate) use arena::{Arena, List, NIL};
pub(crate) use bytes::{ByteQueue, Chunks, Memory, Need, PACKED, scatter, slice_spans};
pub(crate) use fifo::Fifo;
pub(crate) use slab::{Key, Keyed, Slab};
pub(crate) use wheel::Wheel;

/// Grows by a sixty-fourth instead of doubling, so that few sockets' worth of memory lies unused.
fn reserve_one<T>(items: &mut Vec<T>) {
    if items.len() == items.capacity() {
        items.reserve_exact(items.len() / 64 + 1);
    }
}
