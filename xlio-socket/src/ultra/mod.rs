//! The Ultra API: TCP that lends buffers instead of copying, with no other thread.
//!
//! A [`Group`] owns its rings and sockets. The caller [polls](Group::poll) it and takes its
//! [events](Group::next_event); nothing happens in between, timers included.
//!
//! ```no_run
//! use xlio_socket::ultra::{EventKind, Group, GroupOptions};
//!
//! let mut group = Group::new(GroupOptions::new(["eth0".parse()?]))?;
//! group.listen_on("0.0.0.0:7".parse()?)?;
//! loop {
//!     group.wait(None)?;
//!     while let Some(event) = group.next_event() {
//!         match event.kind {
//!             EventKind::Received(data) => drop(group.forward(event.socket, data)),
//!             EventKind::Closed | EventKind::Failed(_) => group.close(event.socket)?,
//!             _ => {}
//!         }
//!     }
//!     group.flush_all();
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod admission;
mod buffers;
mod close;
mod connect;
mod entry;
mod error;
mod events;
mod kernel;
mod listen;
mod moves;
mod options;
mod port;
mod records;
mod send;
mod sleep;
mod upkeep;

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;

use slab::Slab;
use xlio_host::Routes;
use xlio_netstack::{Congestion, Instant};
pub use xlio_ring::Supply;

use buffers::Home;
pub use buffers::{RecvBuf, SendBuf};
use entry::Entry;
pub use error::{Error, Refused};
pub use events::{Event, EventKind};
pub use moves::Detached;
use port::Port;

use crate::{Errno, InterfaceName, Mlx5Options, Options, Runtime, clock};

/// A [`Group`]'s settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupOptions {
    /// No other interface is ever touched.
    pub interfaces: Vec<InterfaceName>,
    /// Most packet memory for each interface. One socket's held buffers may take a quarter of
    /// it and the whole group's a half; beyond that data waits, and the peer's window closes.
    pub memory_limit: usize,
    /// Where packet memory comes from, instead of the system.
    pub supply: Option<Arc<Supply>>,
    /// The settings of `mlx5` rings.
    pub mlx5: Mlx5Options,
    /// A ceiling on every path's MTU.
    pub mtu: Option<u32>,
    /// Congestion control, unless `TCP_CONGESTION` is set.
    pub congestion: Congestion,
    /// Captures the frames and publishes the counters.
    runtime: Option<&'static Runtime>,
}

impl GroupOptions {
    /// The defaults for these interfaces.
    pub fn new(interfaces: impl IntoIterator<Item = InterfaceName>) -> Self {
        Self {
            interfaces: interfaces.into_iter().collect(),
            ..Self::like(&Options::default())
        }
    }

    fn like(options: &Options) -> Self {
        Self {
            interfaces: options.interfaces.clone(),
            memory_limit: options.memory_limit,
            supply: None,
            mlx5: options.mlx5.clone(),
            mtu: options.mtu,
            congestion: options.congestion,
            runtime: None,
        }
    }
}

/// A runtime's settings, for a group that shows up in its captures and statistics.
impl From<&'static Runtime> for GroupOptions {
    fn from(runtime: &'static Runtime) -> Self {
        Self {
            runtime: Some(runtime),
            ..Self::like(&runtime.options)
        }
    }
}

/// Names a socket of one group. A stale or foreign id gives `EBADF`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SocketId {
    index: u32,
    serial: u32,
}

/// Sockets that are polled together, on rings of their own.
///
/// It belongs to the network namespace that it was made in, and must not be used after `fork` in
/// the child. Dropping it resets its connections.
pub struct Group {
    options: GroupOptions,
    routes: Routes,
    /// Declared before the sockets, so that a device is done with their buffers first.
    ports: Vec<Port>,
    sockets: Slab<Entry>,
    /// Sockets that may have an event.
    ready: VecDeque<SocketId>,
    /// Sockets that wait for something of which the stack raises no event.
    waiting: Vec<SocketId>,
    /// Sockets with data that may wait for a flush.
    dirty: Vec<SocketId>,
    /// Sockets whose data waits until the caller gives buffers back.
    throttled: Vec<SocketId>,
    /// Connections that the policy refuses and that the kernel cannot take back for want of a route.
    blocked: Vec<SocketId>,
    host: admission::Host,
    kernel: kernel::KernelSockets,
    /// Bytes in all sockets' backlogs.
    backlog: usize,
    home: Arc<Home>,
    /// Scratch for what came home.
    notes: Vec<buffers::Note>,
    /// Bytes of packet memory that the caller holds.
    held: usize,
    /// The time of the last poll or flush.
    now: Instant,
    upkeep: upkeep::Upkeep,
    alarm: sleep::Alarm,
    /// Its place among the runtime's statistics.
    page: Option<records::Page>,
}

impl Group {
    /// An empty group. A ring is opened when the first socket needs it.
    pub fn new(options: GroupOptions) -> Result<Self, Error> {
        if options.interfaces.is_empty() {
            return Err(Error::because(
                Errno::NODEV,
                "no interface is accelerated: name one, as with XLIO_INTERFACES",
            ));
        }
        let (alarm, kernel) = (sleep::Alarm::new()?, kernel::KernelSockets::new()?);
        alarm.watch(kernel.as_fd())?;
        Ok(Self {
            page: options.runtime.map(records::Page::new),
            host: admission::Host::new(options.runtime),
            blocked: Vec::new(),
            kernel,
            options,
            upkeep: upkeep::Upkeep::new()?,
            routes: Routes::open()?,
            ports: Vec::new(),
            sockets: Slab::new(),
            ready: VecDeque::new(),
            waiting: Vec::new(),
            dirty: Vec::new(),
            throttled: Vec::new(),
            backlog: 0,
            home: Arc::default(),
            notes: Vec::new(),
            held: 0,
            now: clock::now(),
            alarm,
        })
    }

    /// Sets the value that a socket's events carry. It starts as 0.
    pub fn set_token(&mut self, socket: SocketId, token: u64) -> Result<(), Error> {
        entry::find(&mut self.sockets, socket)?.token = token;
        Ok(())
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Group")
            .field("sockets", &self.sockets.len())
            .finish_non_exhaustive()
    }
}
