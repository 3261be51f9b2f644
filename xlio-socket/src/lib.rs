//! Kernel sockets whose data moves to a user-space stack and back.
//!
//! A [`Runtime`] has an engine for each named interface. An [`Endpoint`] stands beside one kernel
//! socket, its *shadow*, and chooses the path that its data takes: the kernel at first, a
//! [`Socket`] on an engine once it has seen some use, and the kernel again whenever we cannot do
//! what the program asks. A [`Frontend`] presents all this to programs.
//!
//! [`ultra`] is the other way in: a zero-copy API whose sockets never touch the kernel.

mod admission;
mod burst;
mod call_stack;
mod datagram;
mod endpoint;
mod engine;
mod extensions;
mod frontend;
mod holders;
mod interface;
mod kernel;
mod local;
mod monitor;
mod network;
mod options;
mod reason;
mod runtime;
mod same_host;
mod sleepers;
mod socket;
mod stream;
mod thread;
pub mod ultra;
mod wait;
mod watch;
mod workers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use datagram::note_reported_error;
#[doc(hidden)]
pub use endpoint::{AtOnce, Blocking};
pub use endpoint::{Endpoint, KernelCall, Locked, Outcome};
pub use frontend::{EventLoop, Frontend, Role};
pub use options::{InterfaceName, Monitoring, Options, Report, WorkerPolicy};
pub use reason::Reason;
pub use runtime::{Fork, Runtime, Suspension};
pub use rustix::io::Errno;
pub use socket::{Incoming, Outgoing, Queue, Received, Socket, Stop};
pub use thread::{Caller, Thread};
pub use wait::{Wait, Woken, poll};
pub use watch::{Place, Watcher, Watchers};
use xlio_host::clock;
#[doc(hidden)]
pub use xlio_host::{PrivateFd, Shadow};
pub use xlio_host::{address, keeper, policy, seccomp};
pub use xlio_netstack::{Congestion, Readiness};
pub use xlio_ring::{Backend, Mlx5Options, Moderation, Strides, Timestamps, Transport};

/// Locks a mutex whose data stays valid at every step, so that poison means nothing.
#[doc(hidden)]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
