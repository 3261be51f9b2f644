//! Memory mappings, and what two processes of one host need to share one.
//!
//! [`Mapping`] owns a range of addresses. [`Shared`] views a file that cannot shrink as a structure
//! of atomics, [`unix`] carries that file to the peer, and a [`WakeFlag`] in it tells a writer when
//! the reader sleeps.
//!
//! Another process may change shared bytes at any moment, so they are never lent as a slice. They
//! are atomics, or are copied in and out. [`access`] tests a program's own buffer before such a copy.
//!
//! ```
//! use xlio_shm::{Mapping, Protection, sealed_file};
//!
//! let file = sealed_file(c"example", 4096)?;
//! let ours = Mapping::file(&file, 4096, Protection::ReadWrite)?;
//! let theirs = Mapping::file(&file, 4096, Protection::Read)?;
//! ours.write(8, b"hello");
//! let mut copy = [0; 5];
//! theirs.read(8, &mut copy);
//! assert_eq!(&copy, b"hello");
//! # std::io::Result::Ok(())
//! ```

pub mod access;
mod child;
mod foreign;
pub mod in_transit;
mod inspector;
mod mapping;
mod shareable;
mod shared;
pub mod unix;
mod wake;

pub use foreign::{Foreign, PeerSocket};
pub use inspector::Inspector;
pub use mapping::{Mapping, Protection};
pub use shareable::{Bytes, CacheAligned, Shareable, copy};
pub use shared::{Shared, cannot_shrink, sealed_file};
pub use wake::WakeFlag;

// The test with loom puts its own atomics here.
use std::sync::atomic;
