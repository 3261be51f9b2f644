//! Messages and remote memory access (RMA) in libfabric's style, over shared memory, TCP, verbs
//! or the system's libfabric.
//!
//! Pick an [`Interface`], open its [`Fabric`] and a [`Domain`]. The domain makes [`Region`]s of
//! memory, [`AddressVector`]s, [`CompletionQueue`]s and reliable connectionless [`Endpoint`]s.
//! Nothing moves unless a thread reads or waits on one of the domain's queues or [`Counter`]s, or
//! the domain has a [progress thread](Options::progress_thread).
//!
//! ```
//! use std::time::Duration;
//! use xlio_fabric::{Access, Fabric, Options, Provider, Query, Receive, Transmit, interfaces};
//!
//! let interface = interfaces(&Query::new().provider(Provider::Shm))?.remove(0);
//! let domain = Fabric::open(&interface).domain(Options::default())?;
//! let (peers, queue) = (domain.address_vector()?, domain.completion_queue(64)?);
//! let endpoint = domain.endpoint(None, &peers, &queue, &queue)?;
//! let myself = peers.insert(endpoint.address())?;
//!
//! let inbox = domain.allocate(4096, Access::empty())?;
//! endpoint.receive(inbox.slice(..)?, Receive::new(1).tag(7, 0))?;
//! endpoint.inject(myself, b"hello", Transmit::silent().tag(7))?;
//! let done = queue.wait(Some(Duration::from_secs(10)))?.expect("a completion");
//! assert_eq!(inbox.to_vec(..done.len)?, b"hello");
//! # Ok::<(), xlio_fabric::Error>(())
//! ```

mod address;
mod atomic;
mod buffer;
mod completion;
mod copy;
mod counter;
mod discovery;
mod domain;
mod endpoint;
mod engine;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod interface;
mod memory;
mod operation;
mod options;
mod progress;
mod provider;
mod queue;
mod region;
mod span;
mod state;
mod statistics;
mod vector;
mod wire;

pub use address::{Address, Peer, Provider};
pub use atomic::{Atomic, Datatype, MAX_ATOMIC, Operator};
pub use buffer::Buffer;
pub use completion::{Claim, Completion, Envelope, Kind};
pub use counter::Counter;
pub use discovery::{Query, interfaces};
pub use domain::{Domain, Fabric};
pub use endpoint::{Endpoint, EndpointOptions};
pub use engine::accounts::Counted;
pub use engine::queue::Count;
pub use error::{Error, Fault, Result};
pub use interface::{Feature, Interface};
pub use memory::Access;
pub use operation::{Level, MAX_INJECT, MAX_TRANSFER, Receive, Remote, Transmit};
pub use options::{MAX_COMPLETIONS, Options, QUEUE_DEPTH};
pub use queue::CompletionQueue;
pub use region::Region;
pub use statistics::Counters;
pub use vector::AddressVector;
