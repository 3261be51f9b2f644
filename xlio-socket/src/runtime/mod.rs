//! One process's engines, and what they share.

mod fork;
mod housekeeper;
mod housekeeping;
mod process;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use rustix::thread::CapabilitySet;
use xlio_host::keeper::Launch;
use xlio_host::repair::Limits;
use xlio_host::{Agent, Reservations};
use xlio_netstack::Instant;

pub use fork::Fork;
use housekeeper::Housekeeper;
pub use process::Suspension;

use crate::interface::Interface;
use crate::monitor::Monitor;
use crate::network::Network;
use crate::same_host::SameHost;
use crate::workers::Workers;
use crate::{Caller, Endpoint, Frontend, Options, Reason, clock, lock};

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// An endpoint for housekeeping to look at, and why to hand it back if it must.
type Job = (Arc<Endpoint>, Option<Reason>);

/// A process's engines. It opens nothing and starts no thread until a socket is adopted.
///
/// Locks nest in this order: endpoint, network, engine or hub, agent, and then any one of the rest.
pub struct Runtime {
    pub(crate) options: Options,
    pub(crate) frontend: &'static dyn Frontend,
    /// One for each name, and that again for each further worker.
    pub(crate) interfaces: Vec<Interface>,
    pub(crate) workers: Workers,
    pub(crate) same_host: SameHost,
    pub(crate) network: Mutex<Option<Network>>,
    pub(crate) agent: Mutex<Agent>,
    pub(crate) monitor: Monitor,
    housekeeper: Housekeeper,
    jobs: Mutex<Vec<Job>>,
    /// While this is not zero, nothing is adopted.
    suspensions: AtomicU32,
    limits: Mutex<Option<Limits>>,
    keeper_tried: AtomicBool,
    introduced: AtomicBool,
    warned_of_capabilities: AtomicBool,
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Runtime")
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}

impl Runtime {
    /// The process's runtime. Only the first call's arguments count.
    pub fn install(options: Options, frontend: &'static dyn Frontend) -> &'static Self {
        RUNTIME.get_or_init(|| {
            Reservations::observe(|fd, private| {
                RUNTIME
                    .get()
                    .into_iter()
                    .for_each(|runtime| runtime.frontend.reserve(fd, private))
            });
            let workers = if options.interfaces.is_empty() {
                0
            } else {
                options.workers
            };
            let names = (0..workers.max(1)).flat_map(|worker| {
                let worker = Some(worker).filter(|_| workers > 0);
                options
                    .interfaces
                    .iter()
                    .map(move |name| (name.clone(), worker))
            });
            Self {
                interfaces: (names.enumerate())
                    .map(|(number, (name, worker))| Interface::new(name, number, worker))
                    .collect(),
                workers: Workers::new(workers),
                options,
                frontend,
                same_host: SameHost::default(),
                network: Mutex::default(),
                agent: Mutex::default(),
                monitor: Monitor::default(),
                housekeeper: Housekeeper::default(),
                jobs: Mutex::default(),
                suspensions: AtomicU32::new(0),
                limits: Mutex::default(),
                keeper_tried: AtomicBool::new(false),
                introduced: AtomicBool::new(false),
                warned_of_capabilities: AtomicBool::new(false),
            }
        })
    }

    /// Its settings.
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// Polls each engine that no other thread is driving.
    pub fn drive(&self, _caller: &Caller) {
        self.drive_at(clock::now());
    }

    #[inline]
    pub(crate) fn drive_at(&self, now: Instant) {
        self.same_host.drive();
        for mut engine in self.unattended().iter().filter_map(Interface::try_engine) {
            engine.poll(now);
        }
    }

    /// The interfaces that the program's own threads drive.
    #[inline]
    pub(crate) fn unattended(&self) -> &[Interface] {
        if self.workers.all.is_empty() {
            &self.interfaces
        } else {
            &[]
        }
    }

    /// Every endpoint that is outside the kernel, those that are closing too.
    pub(crate) fn adopted(&self) -> Vec<Arc<Endpoint>> {
        [self.on_engines(), self.same_host.owners()].concat()
    }

    fn on_engines(&self) -> Vec<Arc<Endpoint>> {
        self.interfaces.iter().flat_map(Interface::owners).collect()
    }

    pub(crate) fn attend_to(&self, endpoint: Arc<Endpoint>, hand_back: Option<Reason>) {
        lock(&self.jobs).push((endpoint, hand_back));
        self.kick();
    }

    /// The longest queues that could be handed back.
    pub(crate) fn limits(&self) -> Limits {
        *lock(&self.limits).get_or_insert_with(Limits::probe)
    }

    /// Naming the loopback interface asks for its traffic to go through the stack instead.
    pub(crate) fn shares_memory(&self) -> bool {
        self.options.local
            && self
                .interfaces
                .iter()
                .all(|interface| interface.name.name != "lo")
    }

    pub(crate) fn is_suspended(&self) -> bool {
        self.suspensions.load(Ordering::SeqCst) != 0
    }

    /// At the first socket: says what stands in the way, since a short program never gets further.
    pub(crate) fn introduce(&self) {
        if self.interfaces.is_empty()
            || self.introduced.load(Ordering::Relaxed)
            || self.introduced.swap(true, Ordering::Relaxed)
        {
            return;
        }
        // A server may not be allowed to make the file once it has dropped its privileges.
        self.capture();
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
        let held = held_capabilities();
        let missing = match (
            held.contains(CapabilitySet::NET_RAW),
            held.contains(CapabilitySet::NET_ADMIN),
        ) {
            (false, false) => "CAP_NET_RAW and CAP_NET_ADMIN",
            (false, true) => "CAP_NET_RAW",
            (true, false) => "CAP_NET_ADMIN",
            (true, true) => return Ok(()),
        };
        if lock(&self.agent).has_keeper() {
            return Ok(());
        }
        if !self.warned_of_capabilities.swap(true, Ordering::Relaxed) {
            tracing::warn!(
                "the process lacks {missing}, so its traffic stays on the kernel; run it as root, or grant \
                 CAP_NET_RAW and CAP_NET_ADMIN (and CAP_BPF for xdp) as ambient capabilities"
            );
        }
        Err(Reason::new(format!("the process lacks {missing}"), true))
    }

    /// Starts the keeper once, while the process still has something to give it.
    pub(crate) fn start_keeper(&self) {
        if self.interfaces.is_empty()
            || self.keeper_tried.load(Ordering::Relaxed)
            || !Agent::is_privileged()
            || !Launch::is_harmless()
            || self.keeper_tried.swap(true, Ordering::Relaxed)
        {
            return;
        }
        if let Some(Err(error)) = self
            .frontend
            .keeper()
            .map(|launch| lock(&self.agent).start_keeper(&launch))
        {
            tracing::warn!(
                "cannot start the keeper: {error}; queued data is lost if this process is killed. XLIO_KEEPER=0 silences this"
            );
        }
    }
}

pub(crate) fn held_capabilities() -> CapabilitySet {
    rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective)
}
