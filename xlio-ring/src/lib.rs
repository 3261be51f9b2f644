//! Batches of Ethernet frames in and out of a network interface.

pub mod checksum;
mod frame;
pub mod memory;
mod offload;
mod pool;
mod ring;
mod steering;

pub use frame::{Offload, RxPiece, Transport, TxFrame};
pub use pool::{Buf, Pool, Span};
pub use ring::{Capabilities, Ring, TxError};
pub use steering::Flow;
