#![doc = include_str!("../README.md")]

pub mod cm;
mod completion;
mod device;
mod error;
pub mod fork;
mod handle;
mod memory;
pub mod mlx5;
pub mod raw;
mod reliable;
mod stand_in;
mod sys;
pub mod topology;
pub mod uverbs;

pub use completion::{Completion, CompletionChannel, CompletionQueue, Status};
pub use device::{Attributes, Device, Port};
pub use error::{Error, Result};
pub use memory::{Access, MemoryRegion, ProtectionDomain, Segment};
pub use reliable::{Address, Limits, Operation, QueuePair, Remote, SendRequest};
pub use stand_in::stand_in_domain;
