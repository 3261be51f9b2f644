//! Messages and remote memory access (RMA) in libfabric's style, over shared memory, TCP, verbs
//! or the system's libfabric.
//!
//! Pick an [`Interface`], open its [`Fabric`] and a [`Domain`]. The domain makes [`Region`]s of
//! memory, [`AddressVector`]s, [`CompletionQueue`]s and reliable connectionless [`Endpoint`]s.
//! Nothing moves unless a thread reads or waits on one of the domain's queues.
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
mod copy;
mod domain;
mod endpoint;
mod engine;
mod error;
#[cfg(any(test, feature = "fuzz"))]
#[doc(hidden)]
pub mod fuzz;
mod interface;
mod memory;
mod operation;
mod options;
mod provider;
mod queue;
mod region;
mod vector;
mod wire;

pub use address::Address;
pub use domain::{Counters, Domain, Fabric};
pub use endpoint::{Claim, Endpoint, Envelope};
pub use error::{Error, Fault, Result};
pub use interface::{Feature, Interface, Provider, Query, interfaces};
pub use memory::Buffer;
pub use operation::{Level, Receive, Remote, Transmit};
pub use options::Options;
pub use queue::{Completion, CompletionQueue, Kind};
pub use region::{Access, Region};
pub use vector::{AddressVector, Peer};

/// The most bytes that can be injected.
pub const MAX_INJECT: usize = 4096;
/// The most bytes in one message, read or write.
pub const MAX_TRANSFER: usize = 1 << 30;
/// The most unfinished transmit operations of an endpoint, and the most posted receives.
pub const QUEUE_DEPTH: usize = 1024;
/// The largest size of a completion queue.
pub const MAX_COMPLETIONS: usize = 65536;
