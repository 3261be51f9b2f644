//! Kernel sockets whose data moves to a user-space stack or to shared memory, and back.
//!
//! Programs use [`net`], or `tokio` with the feature of that name. The rest is for writing a frontend.
//!
//! An [`Endpoint`] stands beside one kernel socket, its *shadow*. It is a state machine over three
//! data paths: the kernel at first, an engine or shared memory once it has seen some use, and the
//! kernel again whenever we cannot do what the program asks. The [`Runtime`] has the process's engines
//! and its housekeeping thread. A [`Frontend`], such as `libxlio.so`, presents all this to programs.
//!
//! Each module uses only those before it in this list:
//! - `thread`, `watch`, `owner`: who calls in, who waits, and how the layers below reach an endpoint;
//! - `first_adoption`, `grace_period`, `context`, `workers`, `interface`, `same_host`, `runtime`: the engines, and who drives them;
//! - `data_path`: the trait that `kernel`, `stream`, `datagram` and `local` implement;
//! - `endpoint`: the state machine, and blocking calls;
//! - `net`, `tokio`: the Rust frontend.
//!
//! [`ultra`] is the other way in: a zero-copy API on engines of its own.

mod call_stack;
mod capture;
mod config;
mod context;
mod data_path;
mod datagram;
mod endpoint;
mod files;
mod first_adoption;
mod frontend;
mod grace_period;
mod interface;
mod kernel;
mod local;
#[cfg(feature = "net")]
pub mod net;
mod options;
mod owner;
mod runtime;
mod same_host;
#[cfg(feature = "config")]
mod settings;
mod stream;
mod thread;
#[cfg(feature = "tokio")]
pub mod tokio;
mod watch;
mod workers;

pub use data_path::{Incoming, Outgoing, Queue, Received};
pub use datagram::note_reported_error;
pub use endpoint::{Blocking, Endpoint, KernelCall, Locked, Outcome, call_directly};
pub use frontend::{Frontend, Holders, Role};
pub use options::{Monitoring, Options, Report, WorkerPolicy};
pub use runtime::{Runtime, Suspension, Wait, Woken};
pub use rustix::io::Errno;
pub use thread::{Caller, Stopped, Thread, WatchedEngines};
pub use watch::{Place, Watcher, Watchers};
pub use xlio_engine::{InterfaceName, Reason};
pub use xlio_netstack::{Congestion, Readiness};
pub use xlio_ring::{Backend, Mlx5Options, Moderation, Strides, Timestamps, Transport};
pub use xlio_ultra as ultra;

#[cfg(all(doctest, feature = "net"))]
#[doc = include_str!("../README.md")]
struct Readme;
