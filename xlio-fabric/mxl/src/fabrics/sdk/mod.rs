//! The MXL SDK's protocol, over the system's libfabric.
//!
//! It has no messages. The initiator writes into the regions that the target info names, and the
//! last write of a batch carries 32 bits of immediate data. For a grain those are its slot and the
//! slice that the batch ends before, and the target finds the index in the header that was written
//! with the first batch. For samples they are the number of a bounce entry.

mod endpoint;
mod fabric;
mod link;
mod listener;

pub use endpoint::Sleep;
pub use fabric::{describe, provider};
pub use link::{Link, Source, SourceGrains};
pub use listener::Listener;

fn grain_data(slot: u64, end_slice: u16) -> u32 {
    u32::from(end_slice) << 16 | slot as u32
}

fn slot_and_end_slice(data: u32) -> (usize, u16) {
    (data as u16 as usize, (data >> 16) as u16)
}
