//! Ethernet to TCP and UDP, with no system calls, clock or `unsafe`.

#![forbid(unsafe_code)]

mod api;
mod time;

pub use api::*;
pub use time::Instant;
