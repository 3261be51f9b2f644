//! The Ultra API: TCP that lends buffers instead of copying, with no other thread.
//!
//! `xlio_socket::ultra` is this crate. A [`Group`] owns an engine for each interface, and its sockets.
//! The caller [polls](Group::poll) it and takes its
//! [events](Group::next_event); nothing happens in between, timers included.
//!
//! ```no_run
//! use xlio_ultra::{EventKind, Group, GroupOptions};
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
mod home;
mod kernel;
mod listen;
mod memory;
mod moves;
mod options;
mod outbox;
mod poll;
mod port;
mod process;
mod records;
mod release;
mod send;
mod settings;
mod sleep;
mod timers;
mod unused_ring;

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;

use slab::Slab;
use xlio_host::{LinuxHost, clock};
use xlio_netstack::{Congestion, Instant};
use xlio_ring::{AnyRing, Mlx5Options};

pub use rustix::io::Errno;
pub use xlio_engine::{InterfaceName, Reason};
pub use xlio_ring::Supply;

pub use buffers::{RecvBuf, SendBuf};
use entry::Entry;
pub use error::{Error, Refused};
pub use events::{Event, EventKind};
use home::Home;
pub use moves::Detached;
use port::Port;
pub use process::Process;
pub use release::Released;

type Engine = xlio_engine::Engine<AnyRing, LinuxHost>;
type Admitted = xlio_engine::Admitted<LinuxHost>;

/// A [`Group`]'s settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GroupOptions {
    /// No other interface is ever touched.
    pub interfaces: Vec<InterfaceName>,
    /// Most packet memory for each interface. One socket's held buffers may take a quarter of
    /// it and the whole group's a half; beyond that data waits, and the peer's window closes.
    pub memory_limit: usize,
    /// Each ring's [receive buffers](xlio_ring::RingOptions::rx_buffers).
    pub rx_buffers: u32,
    /// Whether packet memory is in [huge pages](xlio_ring::RingOptions::huge_pages).
    pub huge_pages: bool,
    /// Where packet memory comes from, instead of the system.
    pub supply: Option<Arc<Supply>>,
    /// The settings of `mlx5` rings.
    pub mlx5: Mlx5Options,
    /// A ceiling on every path's MTU.
    pub mtu: Option<u32>,
    /// Congestion control, unless `TCP_CONGESTION` is set.
    pub congestion: Congestion,
    /// The caller may [release](Group::release) connections that it has accepted on a ring that
    /// [copies](Group::ring_copies). The kernel then makes their handshakes, which takes longer.
    pub releases_connections: bool,
    /// Lends it a keeper and a thread for steering rules, and publishes its counters.
    pub process: Option<&'static dyn Process>,
}

impl GroupOptions {
    /// The defaults for these interfaces.
    pub fn new(interfaces: impl IntoIterator<Item = InterfaceName>) -> Self {
        Self {
            interfaces: interfaces.into_iter().collect(),
            memory_limit: 256 << 20,
            rx_buffers: 0,
            huge_pages: false,
            supply: None,
            mlx5: Mlx5Options::default(),
            mtu: None,
            congestion: Congestion::Cubic,
            releases_connections: false,
            process: None,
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
    host: LinuxHost,
    /// Declared before the sockets, so that a device is done with their buffers first.
    ports: Vec<Port>,
    closed_ring: Option<unused_ring::ClosedRing>,
    /// Until then no ring is closed for being unused.
    keeps_ring_until: Instant,
    /// Each [`Released`] has a reference to it.
    released: Arc<()>,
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
    kernel: kernel::KernelSockets,
    /// Bytes in all sockets' backlogs.
    backlog: usize,
    home: Arc<Home>,
    /// Scratch for what came home.
    notes: Vec<home::Note>,
    /// Bytes of packet memory that the caller holds.
    held: usize,
    /// The time of the last poll or flush.
    now: Instant,
    timers: timers::Timers,
    alarm: sleep::Alarm,
    /// Its place among the process's statistics.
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
            page: options.process.map(records::Page::new),
            host: (options
                .process
                .map_or_else(LinuxHost::default, |process| process.host().clone()))
            .in_this_namespace()?,
            blocked: Vec::new(),
            kernel,
            options,
            timers: timers::Timers::new()?,
            ports: Vec::new(),
            closed_ring: None,
            keeps_ring_until: Instant::default(),
            released: Arc::default(),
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
