//! One process's engines, and the threads that look after them.
//!
//! The program's own threads drive the engines from inside their calls, and [`wait`] on them. The
//! [`housekeeping`] thread does what is left over, and tells endpoints of changes through their
//! [`Owner`] side. With [`workers`], threads of ours drive the engines instead.

mod adoption_rate;
mod groups;
mod housekeeping;
pub(crate) mod lifetimes;
mod openers;
mod placement;
mod process;
mod records;
mod report;
mod routes;
mod statistics;
mod threads;
mod wait;
mod workers;

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use rustix::thread::CapabilitySet;
use xlio_engine::Placement;
use xlio_host::repair::Limits;
use xlio_host::sync::lock;
use xlio_host::{LinuxHost, clock};
use xlio_netstack::Instant;

use adoption_rate::AdoptionRate;
use lifetimes::Lifetimes;
pub use process::Suspension;
use statistics::Statistics;
use threads::Threads;
#[cfg(feature = "tokio")]
pub(crate) use wait::{Armed, YIELDS};
pub use wait::{Wait, Woken};

use crate::context::Context;
use crate::interface::Interface;
use crate::owner::{Notice, Owner};
use crate::same_host::SameHost;
use crate::workers::Worker;
use crate::{Caller, Frontend, Options, Reason};

/// A set of engines. It opens nothing and starts no thread until a socket is adopted.
///
/// Locks nest in this order: the delivery of same-host events, endpoint, engine or same-host streams, a
/// poll set, the host's, and then any one of the rest.
pub struct Runtime {
    pub(crate) context: &'static Context,
    /// One for each name, and that again for each further worker or busy thread.
    pub(crate) interfaces: Vec<Interface>,
    /// One for each name, unless there are workers or only one engine is allowed.
    placements: Vec<Mutex<Placement>>,
    workers: &'static [Worker],
    /// Which worker is next in turn for a connection.
    next_worker: AtomicUsize,
    pub(crate) same_host: SameHost,
    pub(crate) adoptions: AdoptionRate,
    pub(crate) lifetimes: Lifetimes,
    statistics: Statistics,
    threads: Threads,
    /// While this is not zero, nothing is adopted.
    suspensions: AtomicU32,
    limits: Mutex<Option<Limits>>,
    has_warned: AtomicBool,
    warned_of_capabilities: AtomicBool,
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runtime")
            .field("options", self.options())
            .finish_non_exhaustive()
    }
}

impl Runtime {
    /// The runtime that a whole process shares. Only the first call's arguments count.
    pub fn install(options: Options, frontend: &'static dyn Frontend) -> &'static Self {
        static INSTALLED: OnceLock<&Runtime> = OnceLock::new();
        INSTALLED.get_or_init(|| Self::new(options, frontend))
    }

    /// One more runtime, with engines and threads of its own. [`stand_down`](Self::stand_down) releases
    /// those, and the few kilobytes that are left live as long as the process.
    pub fn new(options: Options, frontend: &'static dyn Frontend) -> &'static Self {
        let count = if options.interfaces.is_empty() {
            0
        } else {
            options.workers
        };
        let workers = Vec::leak((0..count).map(Worker::new).collect());
        let engines = if count == 0 {
            options.engines_for_threads()
        } else {
            1
        };
        let placements = (options.interfaces.iter().filter(|_| engines > 1))
            .map(|_| Mutex::default())
            .collect();
        let context = Box::leak(Box::new(Context::new(options, frontend)));
        Box::leak(Box::new(Self {
            context,
            interfaces: Interface::all(context, workers, engines),
            placements,
            workers,
            next_worker: AtomicUsize::new(0),
            same_host: SameHost::default(),
            adoptions: AdoptionRate::default(),
            lifetimes: Lifetimes::default(),
            statistics: Statistics::default(),
            threads: Threads::default(),
            suspensions: AtomicU32::new(0),
            limits: Mutex::default(),
            has_warned: AtomicBool::new(false),
            warned_of_capabilities: AtomicBool::new(false),
        }))
    }

    /// Its settings.
    #[inline]
    pub fn options(&self) -> &Options {
        &self.context.options
    }

    pub(crate) fn host(&self) -> &LinuxHost {
        &self.context.host
    }

    /// Polls each engine that the calling thread uses, unless another thread is driving it.
    pub fn drive(&self, caller: &Caller) {
        let now = clock::now();
        self.drive_engines(self.engines_for(caller.thread(), now), now);
    }

    /// The same for every engine.
    #[cfg(feature = "tokio")]
    #[inline]
    pub(crate) fn drive_at(&self, now: Instant) {
        self.drive_engines(self.opened_engines(), now);
    }

    #[inline]
    fn drive_engines(&self, engines: u64, now: Instant) {
        self.same_host.drive(engines);
        (self
            .interfaces_in(engines)
            .filter_map(Interface::try_engine))
        .for_each(|mut engine| _ = engine.poll(now));
    }

    /// Whether any socket is outside the kernel, or has been lately.
    pub fn is_in_use(&self) -> bool {
        self.same_host.is_used() || self.interfaces.iter().any(|it| it.index() != 0)
    }

    /// Every endpoint that is outside the kernel, those that are closing too.
    fn adopted(&self) -> Vec<Arc<dyn Owner>> {
        [self.on_engines(), self.same_host.owners()].concat()
    }

    fn on_engines(&self) -> Vec<Arc<dyn Owner>> {
        self.interfaces.iter().flat_map(Interface::owners).collect()
    }

    /// The longest queues that could be handed back.
    pub(crate) fn limits(&self) -> Limits {
        *lock(&self.limits).get_or_insert_with(Limits::probe)
    }

    /// Naming the loopback interface asks for its traffic to go through the stack instead.
    pub(crate) fn shares_memory(&self) -> bool {
        self.options().local && self.interfaces.iter().all(|it| it.name.name != "lo")
    }

    pub(crate) fn is_suspended(&self) -> bool {
        self.suspensions.load(Ordering::SeqCst) != 0
    }

    /// At the first socket: says what stands in the way, since a short program never gets further.
    pub(crate) fn warn_at_first_socket(&self) {
        if self.interfaces.is_empty()
            || self.has_warned.load(Ordering::Relaxed)
            || self.has_warned.swap(true, Ordering::Relaxed)
        {
            return;
        }
        // A server may not be allowed to make the file once it has dropped its privileges.
        self.context.capture();
        self.open_board();
        let Ok(routes) = xlio_host::Routes::open() else {
            return;
        };
        let (known, unknown): (Vec<_>, Vec<_>) = self
            .interfaces_of(0)
            .iter()
            .partition(|interface| routes.link(&interface.name.name).is_ok());
        for interface in unknown {
            interface.warn("no such interface, so its traffic stays on the kernel; set XLIO_INTERFACES to a name that `ip link` shows");
        }
        if !known.is_empty() {
            let _ = self.check_capabilities();
        }
    }

    pub(crate) fn check_capabilities(&self) -> Result<(), Reason> {
        let held = rustix::thread::capabilities(None)
            .map_or(CapabilitySet::empty(), |sets| sets.effective);
        let missing = match (
            held.contains(CapabilitySet::NET_RAW),
            held.contains(CapabilitySet::NET_ADMIN),
        ) {
            (false, false) => "CAP_NET_RAW and CAP_NET_ADMIN",
            (false, true) => "CAP_NET_RAW",
            (true, false) => "CAP_NET_ADMIN",
            (true, true) => return Ok(()),
        };
        if self.host().agent().has_keeper() {
            return Ok(());
        }
        if !self.warned_of_capabilities.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "the process lacks {missing}, so its traffic stays on the kernel; run it as root, or grant \
                 CAP_NET_RAW and CAP_NET_ADMIN (and CAP_BPF for xdp) as ambient capabilities"
            );
        }
        Err(Reason::MissingCapabilities(missing))
    }
}

fn tell(owners: Vec<Arc<dyn Owner>>, notice: &Notice<'_>) {
    owners.into_iter().for_each(|owner| owner.handle(notice));
}
