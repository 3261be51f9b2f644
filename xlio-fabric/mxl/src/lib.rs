//! MXL (Media eXchange Layer) flows, in files that upstream's SDK reads and writes, and their
//! transport between hosts.
//!
//! A [`Domain`] is a directory of flows. A [`Writer`] fills a flow and a [`Reader`] follows it.
//! In [`fabrics`], an initiator copies a flow to targets on other hosts.

mod definition;
mod directory;
mod domain;
mod error;
pub mod fabrics;
mod flow;
mod layout;
mod mapped;
mod reader;
mod text;
pub mod time;
mod writer;

pub use definition::{Definition, Format, Interlace, WriterOptions};
pub use domain::Domain;
pub use error::{Error, Result};
pub use flow::Flow;
pub use layout::{Layout, Ring};
pub use reader::{Grain, Reader};
pub use uuid::Uuid;
pub use writer::{OpenGrain, Writer};

fn random() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(std::process::id())
}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
