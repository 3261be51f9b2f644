//! What all of a process's engines and sockets share.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use xlio_engine::EngineOptions;
use xlio_host::keeper::Launch;
use xlio_host::sync::lock;
use xlio_host::{Agent, Link, LinuxHost, PrivateFd, Shadow, clock};
use xlio_netstack::Instant;
use xlio_ring::AnyRing;

use crate::capture::PcapFile;
use crate::first_adoption::FirstAdoption;
use crate::grace_period::GracePeriods;
use crate::owner::{Notice, Owner};
use crate::thread::Service;
use crate::{Frontend, Options, Reason};

/// A notice that housekeeping is to deliver.
pub(crate) type Deferred = (Arc<dyn Owner>, Notice<'static>);

/// How far housekeeping has come with getting the keeper ready for this process.
const KEEPER_UNWANTED: u8 = 0;
const KEEPER_WANTED: u8 = 1;
const KEEPER_SETTLED: u8 = 2;

/// How long a process that has yet to begin its first ring counts as having one.
const ANNOUNCED_FOR: Duration = Duration::from_secs(2);

pub(crate) struct Context {
    pub(crate) options: Options,
    pub(crate) frontend: &'static dyn Frontend,
    pub(crate) host: LinuxHost,
    pub(crate) housekeeper: Arc<Service>,
    pub(crate) deferred: Mutex<Vec<Deferred>>,
    pub(crate) grace_periods: GracePeriods,
    pub(crate) keeper_tried: AtomicBool,
    keeper_stage: AtomicU8,
    pub(crate) first_adoption: FirstAdoption,
    /// Counts as our ring while the keeper starts, and until when. Otherwise a server's processes that
    /// get busy together would each start one, though few can have a ring.
    announcement: Mutex<Option<(Arc<PrivateFd>, Instant)>>,
    /// A bit for the number of each engine that has ever been opened, unless there are workers.
    pub(crate) opened_engines: AtomicU64,
    capture: OnceLock<Option<Arc<PcapFile>>>,
}

impl Context {
    pub(crate) fn new(options: Options, frontend: &'static dyn Frontend) -> Self {
        Self {
            first_adoption: FirstAdoption::new(&options),
            options,
            frontend,
            host: LinuxHost::default(),
            housekeeper: Arc::default(),
            deferred: Mutex::default(),
            grace_periods: GracePeriods::default(),
            keeper_tried: AtomicBool::new(false),
            keeper_stage: AtomicU8::new(KEEPER_UNWANTED),
            opened_engines: AtomicU64::new(0),
            announcement: Mutex::default(),
            capture: OnceLock::new(),
        }
    }

    /// Has housekeeping deliver a notice, for a caller that holds locks or is a `vfork` child.
    pub(crate) fn defer(&self, owner: Arc<dyn Owner>, notice: Notice<'static>) {
        lock(&self.deferred).push((owner, notice));
        self.housekeeper.wake();
    }

    /// The capture file, opened at first use.
    pub(crate) fn capture(&self) -> Option<Arc<PcapFile>> {
        let open = || PcapFile::open(self.options.monitoring.capture.as_ref()?).map(Arc::new);
        self.capture.get_or_init(open).clone()
    }

    pub(crate) fn engine_options(&self) -> EngineOptions {
        let mut options = EngineOptions::default();
        options.max_tso = self.options.max_tso;
        options.poll_batch = self.options.poll_batch;
        options.capture = self.capture().map(|file| file as _);
        options
    }

    /// Starts the keeper ahead of a ring's first flow. As a namespace's init the program would have it
    /// for a child, and its death ends both.
    pub(crate) fn start_keeper_for_rings(&self) {
        if !rustix::process::getpid().is_init() {
            self.start_keeper();
        }
    }

    /// Whether housekeeping has yet to get the keeper ready.
    pub(crate) fn is_keeper_wanted(&self) -> bool {
        self.keeper_stage.load(Relaxed) == KEEPER_WANTED
    }

    /// Refuses an adoption until then.
    pub(crate) fn check_keeper(&self) -> Result<(), Reason> {
        match self.is_keeper_wanted() {
            true => Err(Reason::RingOpening),
            false => Ok(()),
        }
    }

    /// Has housekeeping get the keeper ready, and refuses an adoption until it has.
    pub(crate) fn want_keeper(&self) -> Result<(), Reason> {
        if self.keeper_stage.load(Relaxed) == KEEPER_UNWANTED && self.options.keeper.is_some() {
            let mut agent = self.host.agent();
            if self.keeper_stage.load(Relaxed) == KEEPER_UNWANTED {
                if Agent::is_privileged() {
                    let until = clock::after(clock::now(), ANNOUNCED_FOR);
                    let socket = Link::announce_ring().ok().map(Arc::new);
                    *lock(&self.announcement) = socket.zip(Some(until));
                }
                agent.open_keeper_descriptors()?;
                self.keeper_stage.store(KEEPER_WANTED, Relaxed);
                self.housekeeper.wake();
            }
        }
        self.check_keeper()
    }

    /// Housekeeping's part in that, once the keeper [is wanted](Self::is_keeper_wanted).
    pub(crate) fn settle_keeper(&self) {
        self.start_keeper_for_rings();
        self.host.agent().prepare_keeper();
        self.keeper_stage.store(KEEPER_SETTLED, Relaxed);
    }

    /// Gives the announcing socket its memory, which takes Linux longer than all else before a first
    /// adoption. It runs on a thread of its own, beside the keeper's start and the rest of the opening.
    pub(crate) fn prepare_announced_socket(&self) {
        let socket = lock(&self.announcement).as_ref().map(|it| it.0.clone());
        if let Some(socket) = socket {
            AnyRing::prepare_receive_socket(socket.as_fd(), self.options.rx_buffers);
        }
    }

    /// The announcing socket, for the first ring to receive on.
    pub(crate) fn take_announced_socket(&self) -> Option<Arc<PrivateFd>> {
        // The thread that made it may have been in another network namespace.
        let ours = self
            .host
            .with_routes(|routes| Ok(routes.namespace()))
            .ok()?;
        let taken = lock(&self.announcement).take_if(|it| Shadow(it.0.as_fd()).namespace() == ours);
        Some(taken?.0)
    }

    /// Whether other processes have left room for our first ring.
    pub(crate) fn has_announced_ring(&self) -> bool {
        lock(&self.announcement).is_some()
    }

    /// For housekeeping, once there is a ring or the time is up.
    pub(crate) fn end_announcement(&self, has_ring: bool, now: Instant) {
        let ended = lock(&self.announcement).take_if(|(_, until)| has_ring || now >= *until);
        drop(ended);
    }

    /// Housekeeping has ended, or is the parent's.
    pub(crate) fn forget_keeper_stage(&self) {
        self.keeper_stage.store(KEEPER_UNWANTED, Relaxed);
        *lock(&self.announcement) = None;
        self.first_adoption.start_again();
    }

    /// Starts the keeper once, while the process still has something to give it.
    pub(crate) fn start_keeper(&self) {
        // Held throughout, so that nobody goes on while another thread is starting it.
        let mut agent = self.host.agent();
        if let Some(launch) = &self.options.keeper
            && !self.options.interfaces.is_empty()
            && !self.keeper_tried.load(Relaxed)
            && Agent::is_privileged()
            && Launch::is_harmless()
            && !self.keeper_tried.swap(true, Relaxed)
            && let Err(error) = agent.start_keeper(launch)
        {
            tracing::warn!(
                "cannot start the keeper: {error}; queued data is lost if this process is killed. XLIO_KEEPER=0 silences this"
            );
        }
    }
}
