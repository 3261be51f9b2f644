//! A runtime's settings.

use std::path::PathBuf;
use std::time::Duration;

use xlio_engine::InterfaceName;
use xlio_host::keeper::Launch;
use xlio_host::seccomp;
use xlio_netstack::Congestion;
use xlio_ring::Mlx5Options;
use xlio_stats::Obstacle;

use crate::thread::MAX_ENGINES;

/// Which worker gets a new connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WorkerPolicy {
    /// Each in turn.
    #[default]
    RoundRobin,
    /// The one with the fewest sockets.
    LeastLoaded,
}

/// A [`Runtime`](crate::Runtime)'s settings.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// No other interface is ever touched. [`InterfaceName::with_adapters`] adds NVIDIA's.
    pub interfaces: Vec<InterfaceName>,
    /// How to start the keeper, if there is to be one.
    pub keeper: Option<Launch>,
    /// Whether connections within this host move to shared memory.
    pub local: bool,
    /// Where to look for `xlio daemon`.
    pub daemon_directory: Option<PathBuf>,
    /// Whether a socket is accelerated when the frontend has no rule for it.
    pub accelerate: bool,
    /// Data calls on a socket before it leaves the kernel.
    pub adopt_after: u32,
    /// Sockets leave it even where the kernel is faster, and a call waits for a ring to open.
    /// An `adopt_after` of 0 implies this.
    pub always_adopt: bool,
    /// Most packet memory for one engine.
    pub memory_limit: usize,
    /// Each ring's [receive buffers](xlio_ring::RingOptions::rx_buffers).
    pub rx_buffers: u32,
    /// Whether packet memory is in [huge pages](xlio_ring::RingOptions::huge_pages).
    pub huge_pages: bool,
    /// Most frames that one poll takes.
    pub poll_batch: usize,
    /// A TCP read polls the ring even if it has data already.
    pub polls_before_read: bool,
    /// The settings of `mlx5` rings.
    pub mlx5: Mlx5Options,
    /// A ceiling on every path's MTU.
    pub mtu: Option<u32>,
    /// A ceiling on TCP's segment size.
    pub mss: Option<u16>,
    /// A ceiling on the packets that a ring is given to cut into segments. 0 turns that off.
    pub max_tso: usize,
    /// New UDP sockets hear the multicast that this host sends through them.
    pub multicast_loop: bool,
    /// A spinning wait yields the processor once in this many polls; 0 for never.
    pub yield_interval: u32,
    /// A connection's send buffer, unless the program sets `SO_SNDBUF`.
    pub send_buffer: u32,
    /// The least receive buffer of a UDP socket.
    pub min_datagram_buffer: u32,
    /// New TCP sockets start with `TCP_NODELAY`.
    pub nodelay: bool,
    /// On an engine, Nagle's algorithm applies to shorter segments even with `TCP_NODELAY`.
    pub nodelay_threshold: u32,
    /// Acknowledgments are never delayed.
    pub quickack: bool,
    /// A flood of small writes is gathered into large frames.
    pub autocork: bool,
    /// Closing an accelerated connection resets it.
    pub abort_on_close: bool,
    /// Congestion control, unless the program sets `TCP_CONGESTION`.
    pub congestion: Congestion,
    /// How long a blocked send or receive spins before it sleeps.
    pub blocking_spin: Duration,
    /// The same for a wait on many descriptors.
    pub multiplex_spin: Duration,
    /// How often that spin spends a system call on the kernel's descriptors.
    pub multiplex_kernel_interval: Duration,
    /// How long such a wait may leave them out, once they have long been idle.
    pub multiplex_kernel_pause: Duration,
    /// A busy UDP socket looks at the kernel's queue once in this many datagrams; 0 for only when idle.
    pub kernel_poll_ratio: u32,
    /// How soon housekeeping takes over a ring that the program has stopped polling.
    pub drain_interval: Duration,
    /// How often next hops are confirmed.
    pub neighbour_interval: Duration,
    /// The processors that housekeeping may run on, or none to leave it unpinned.
    pub housekeeping_cpus: Vec<usize>,
    /// The most engines that busy threads get on one interface, up to 48. 0 allows one for each processor
    /// that the runtime's maker may use.
    pub max_engines: usize,
    /// Calls in a row from one thread before a connection may follow it to its engine. `None` never moves one.
    pub migration_calls: Option<u32>,
    /// Threads that drive the engines. With none, the program's own calls do.
    pub workers: usize,
    /// Which of them gets a new connection.
    pub worker_policy: WorkerPolicy,
    /// Workers are pinned to one of these each, in turn. None leaves them unpinned.
    pub worker_cpus: Vec<usize>,
    /// Statistics and capture.
    pub monitoring: Monitoring,
}

/// What a process tells of itself. In each path, the first `%d` becomes the process id.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Monitoring {
    /// A label by which readers can choose processes, or `None` to publish no statistics.
    pub group: Option<String>,
    /// Most sockets whose counters are published.
    pub max_sockets: usize,
    /// Whether to measure the time that waits spend spinning.
    pub count_spinning: bool,
    /// Gets each accelerated socket's counters when it is closed or handed back.
    pub socket_file: Option<PathBuf>,
    /// Gets the engines' frames, as pcapng.
    pub capture: Option<PathBuf>,
    /// The report at exit.
    pub report: Report,
}

impl Default for Monitoring {
    fn default() -> Self {
        Self {
            group: Some(String::new()),
            max_sockets: usize::MAX,
            count_spinning: false,
            socket_file: None,
            capture: None,
            report: Report::Never,
        }
    }
}

/// When and where to write counters and advice at exit.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Report {
    /// Not at all.
    Never,
    /// If frames were dropped for lack of room.
    OnShortage(PathBuf),
    /// In any case.
    Always(PathBuf),
}

impl Options {
    /// Whether a socket stays on the kernel where that is faster.
    pub(crate) fn prefers_faster_path(&self) -> bool {
        !self.always_adopt && self.adopt_after != 0
    }

    /// How many engines each interface may have, without workers.
    pub(crate) fn engines_for_threads(&self) -> usize {
        let engines = match self.max_engines {
            _ if self.interfaces.is_empty() => 1,
            0 => rustix::thread::sched_getaffinity(None).map_or(1, |set| set.count() as usize),
            limit => limit,
        };
        engines.clamp(1, MAX_ENGINES)
    }

    /// How many poll sets same-host streams may be spread over.
    pub(crate) fn poll_sets(&self) -> usize {
        match self.max_engines {
            0 => xlio_local::POLL_SETS,
            limit => limit.min(xlio_local::POLL_SETS),
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            interfaces: Vec::new(),
            keeper: None,
            local: true,
            daemon_directory: Some("/tmp/xlio".into()),
            accelerate: true,
            adopt_after: 32,
            always_adopt: false,
            memory_limit: 256 << 20,
            rx_buffers: 0,
            huge_pages: false,
            poll_batch: 64,
            polls_before_read: true,
            mlx5: Mlx5Options::default(),
            mtu: None,
            mss: None,
            max_tso: usize::MAX,
            multicast_loop: true,
            yield_interval: 0,
            send_buffer: 4 << 20,
            min_datagram_buffer: 64 << 10,
            nodelay: false,
            nodelay_threshold: 0,
            quickack: false,
            autocork: true,
            abort_on_close: false,
            congestion: Congestion::Cubic,
            blocking_spin: Duration::from_micros(200),
            multiplex_spin: Duration::from_micros(200),
            multiplex_kernel_interval: Duration::from_micros(4),
            multiplex_kernel_pause: Duration::from_micros(50),
            kernel_poll_ratio: 100,
            drain_interval: Duration::from_millis(10),
            neighbour_interval: Duration::from_secs(10),
            housekeeping_cpus: Vec::new(),
            max_engines: 0,
            migration_calls: Some(100),
            workers: 0,
            worker_policy: WorkerPolicy::default(),
            worker_cpus: Vec::new(),
            monitoring: Monitoring::default(),
        }
    }
}

impl Options {
    /// Turns off whatever the process's sandbox forbids, or would kill it for. Under a seccomp filter
    /// this forks, so call it while the process is small.
    pub fn obey_sandbox(&mut self) {
        self.obey_seccomp();
        if !self.interfaces.is_empty()
            && let Some(cause) = xlio_host::netlink_denial()
        {
            tracing::warn!("no interface is accelerated: {cause}");
            let _ = Obstacle::ForInterfaces.publish(cause);
            self.interfaces.clear();
        }
    }

    fn obey_seccomp(&mut self) {
        let pins = !(self.housekeeping_cpus.is_empty() && self.worker_cpus.is_empty());
        if pins && seccomp::is_pinning_fatal() {
            tracing::warn!(
                "no thread is pinned: a seccomp filter would kill the process for calling sched_setaffinity"
            );
            (self.housekeeping_cpus, self.worker_cpus) = Default::default();
        }
        let Some(call) = seccomp::fatal_call() else {
            return;
        };
        let name = call.name();
        let cause = format!("a seccomp filter would kill the process for calling {name}");
        if self.interfaces.is_empty() {
            tracing::info!("{cause}");
        } else {
            tracing::warn!("no interface is accelerated: {cause}");
        }
        self.local &= call.is_only_for_rings();
        let obstacle = if self.local {
            Obstacle::ForInterfaces
        } else {
            Obstacle::ForAll
        };
        let matters = !(self.local && self.interfaces.is_empty());
        if matters && !seccomp::is_memory_file_fatal() {
            let _ = obstacle.publish(&format!(
                "{cause}; allow that, as with SystemCallFilter={name}"
            ));
        }
        self.interfaces.clear();
    }
}
