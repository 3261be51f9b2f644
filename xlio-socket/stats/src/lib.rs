//! How a process on XLIO publishes its sockets and counters, and how to read them.
//!
//! The process writes a [`Board`], and a [`Reader`] in another process opens it through `/proc`.
//! The board is a memory file that nobody maps or locks, so a reader cannot stall the process.
//! What it holds are [`Record`]s, one line of text each.
#![forbid(unsafe_code)]

mod board;
mod layout;
mod obstacle;
mod reader;
mod record;

pub use board::{Board, Request};
pub use layout::may_grow_to;
pub use obstacle::Obstacle;
pub use reader::Reader;
pub use record::{Record, Value};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
