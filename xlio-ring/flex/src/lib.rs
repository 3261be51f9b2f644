//! Many virtual queues over one small shared pool.
//!
#![doc = include_str!("../README.md")]

mod bus;
mod completion;
mod cuckoo;
mod descriptor;
mod hash;
mod model;
mod pipeline;
mod rate;
mod receive;
mod schedule;
mod transmit;

pub use bus::Bus;
pub use completion::Completion;
pub use hash::flow_hash;
pub use model::{Model, ModelError, Part, Throughput};
pub use pipeline::{Pipeline, Stage};
pub use receive::{Counters, Inlet};
pub use transmit::{PushError, Transmit};

/// The largest frame.
pub const MAX_FRAME: usize = 16_384;
