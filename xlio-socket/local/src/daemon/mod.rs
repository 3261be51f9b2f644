//! Talking to `xlio daemon`, which matches two ends across network namespaces and NAT, and holds
//! connections against the parts of the host's policy that their processes may not read.
//!
//! The daemon never has a program's socket or its data. It gets a [handle](xlio_host::Shadow::handle),
//! and gives each end the memory and two Unix sockets to the other, on which they go on as in one namespace.

mod client;
mod messages;
mod session;

pub(crate) use client::{Daemon, DaemonsMemory, Introduction, Ticket, Verdict};
pub use messages::{
    Message, Reply, Request, SOCKET_NAME, challenge, is_collecting, is_flag_lowered, memory_files,
};
