//! How a process on XLIO publishes its sockets and counters, and how to read them.
//!
//! The process writes a [`Board`], and a [`Reader`] in another process opens it through `/proc`.
//! Both speak in [`Record`]s.
#![forbid(unsafe_code)]

mod board;
mod layout;
mod reader;
mod record;

pub use board::{Board, Request, may_grow_to};
pub use reader::Reader;
pub use record::{Record, Value};
