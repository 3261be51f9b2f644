//! A named interface, and its engine while it has one.

mod background;
mod backoff;
mod crowding;
mod deferred_log;
mod opener;
mod opening;
mod siblings;
mod sockets;

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use xlio_engine::Sleep;
use xlio_host::sync::lock;
use xlio_host::{Link, clock};
use xlio_netstack::{Instant, Stack};
use xlio_ring::SteeringUpdates;
use xlio_stats::Record;

use crate::context::Context;
use crate::owner::Owner;
use crate::workers::Worker;
use crate::{InterfaceName, Reason, Thread};
use background::Opening;
use backoff::Backoff;
use crowding::TrafficShare;
use opening::{OpenFailure, Spare};
use siblings::Siblings;

pub(crate) use opener::OpeningJob;
pub(crate) use sockets::{FlushTimer, SocketEngine};

/// Sleeping threads that a frame wakes.
const WATCHERS: usize = 2;
/// How often a worker yields to those who wait for its engine, before it joins them.
const TURNS: u32 = 64;

// Two threads' engines share no cache line, nor a pair that is fetched together.
#[repr(align(128))]
pub(crate) struct Interface {
    context: &'static Context,
    pub(crate) name: InterfaceName,
    /// Its place among the runtime's interfaces.
    number: u32,
    /// Which of its name's engines it is, for the threads that drive them. With workers it is 0.
    pub(crate) engine_number: usize,
    /// The worker that drives it, if there are any.
    pub(crate) worker: Option<&'static Worker>,
    /// Other threads that wait for a worker to let go of the engine.
    wanted: AtomicU32,
    /// How often a thread has found the engine locked, and waited.
    pub(crate) lock_waits: AtomicU64,
    /// The engine's interface index, or 0 without an engine.
    index: AtomicU32,
    siblings: Arc<Siblings>,
    traffic_share: Mutex<TrafficShare>,
    engine: Mutex<Option<SocketEngine>>,
    /// These four change under the engine's lock.
    opening: Mutex<Option<Opening>>,
    is_opening: AtomicBool,
    is_closing: AtomicBool,
    /// The rings that have been begun since a socket last came for one.
    unused_rings: AtomicU32,
    backoff: Mutex<Backoff>,
    spare: Mutex<Option<Spare>>,
    warned: AtomicBool,
}

/// An engine, locked.
pub(crate) struct EngineGuard<'a>(MutexGuard<'a, Option<SocketEngine>>);

impl<'a> EngineGuard<'a> {
    #[inline]
    fn new(guard: MutexGuard<'a, Option<SocketEngine>>) -> Option<Self> {
        guard.is_some().then_some(Self(guard))
    }
}

impl Deref for EngineGuard<'_> {
    type Target = SocketEngine;

    #[inline]
    fn deref(&self) -> &SocketEngine {
        self.0.as_ref().expect("checked when locked")
    }
}

impl DerefMut for EngineGuard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut SocketEngine {
        self.0.as_mut().expect("checked when locked")
    }
}

impl Interface {
    /// One for each name, and that again for each further worker, or else for each of `engines`.
    pub(crate) fn all(
        context: &'static Context,
        workers: &'static [Worker],
        engines: usize,
    ) -> Vec<Self> {
        let count = workers.len().max(engines);
        let mut all: Vec<Self> = Vec::with_capacity(count * context.options.interfaces.len());
        for worker in (0..count).map(|index| workers.get(index)) {
            for name in &context.options.interfaces {
                let mut interface = Self::new(context, name.clone(), all.len(), worker);
                if let Some(sibling) = all.iter().find(|other| other.name.name == name.name) {
                    interface.siblings = sibling.siblings.clone();
                }
                all.push(interface);
            }
        }
        all
    }

    fn new(
        context: &'static Context,
        name: InterfaceName,
        number: usize,
        worker: Option<&'static Worker>,
    ) -> Self {
        Self {
            context,
            siblings: Arc::default(),
            traffic_share: Mutex::default(),
            name,
            number: number as u32,
            engine_number: worker.map_or(number / context.options.interfaces.len(), |_| 0),
            worker,
            wanted: AtomicU32::new(0),
            lock_waits: AtomicU64::new(0),
            index: AtomicU32::new(0),
            engine: Mutex::new(None),
            opening: Mutex::new(None),
            is_opening: AtomicBool::new(false),
            is_closing: AtomicBool::new(false),
            unused_rings: AtomicU32::new(0),
            backoff: Mutex::default(),
            spare: Mutex::new(None),
            warned: AtomicBool::new(false),
        }
    }

    /// Its name's place among those of the options.
    pub(crate) fn name_index(&self) -> usize {
        self.number as usize % self.context.options.interfaces.len()
    }

    pub(crate) fn index(&self) -> u32 {
        self.index.load(Relaxed)
    }

    #[inline]
    pub(crate) fn engine(&self) -> Option<EngineGuard<'_>> {
        (self.index() != 0).then(|| EngineGuard::new(self.lock()))?
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, Option<SocketEngine>> {
        self.engine
            .try_lock()
            .unwrap_or_else(|_| self.queue_for_lock())
    }

    #[cold]
    fn queue_for_lock(&self) -> MutexGuard<'_, Option<SocketEngine>> {
        self.wanted.fetch_add(1, Relaxed);
        self.lock_waits.fetch_add(1, Relaxed);
        let guard = lock(&self.engine);
        self.wanted.fetch_sub(1, Relaxed);
        guard
    }

    /// The engine, for a thread that comes back for it so often that others would never get it.
    pub(crate) fn engine_in_turn(&self) -> Option<EngineGuard<'_>> {
        for _ in (0..TURNS).take_while(|_| self.wanted.load(Relaxed) != 0) {
            rustix::thread::sched_yield();
        }
        self.engine()
    }

    /// The engine, unless another thread is driving it or waits to.
    #[inline]
    pub(crate) fn try_engine(&self) -> Option<EngineGuard<'_>> {
        (self.index() != 0 && self.wanted.load(Relaxed) == 0)
            .then(|| self.engine.try_lock().ok().and_then(EngineGuard::new))?
    }

    /// The back end and the name, for the log.
    pub(crate) fn describe(&self) -> String {
        self.engine().map_or_else(String::new, |engine| {
            let which =
                (self.which()).map_or_else(String::new, |(key, number)| format!(" {key}={number}"));
            format!(
                "{} interface={}{which}",
                engine.ring().backend(),
                self.name.name
            )
        })
    }

    /// Adds the back end and the name to a socket's record.
    pub(crate) fn label(&self, record: Record) -> Record {
        match self.engine() {
            Some(engine) => self.label_engine(
                record
                    .text("path", engine.ring().backend())
                    .text("interface", &self.name.name),
            ),
            None => record,
        }
    }

    pub(crate) fn label_engine(&self, record: Record) -> Record {
        (self.which().into_iter()).fold(record, |record, (key, number)| {
            record.number(key, number as u64)
        })
    }

    /// What tells it from its name's other engines.
    fn which(&self) -> Option<(&'static str, usize)> {
        match self.worker {
            Some(worker) => Some(("worker", worker.index)),
            None => (self.engine_number > 0).then_some(("ring", self.engine_number)),
        }
    }

    /// Says why the interface is not used. Only the first complaint is heard.
    pub(crate) fn warn(&self, cause: impl std::fmt::Display) {
        // Where a thread's own ring fails, the interface's first takes its sockets.
        if self.engine_number == 0 && !self.warned.swap(true, Relaxed) {
            tracing::warn!("{}: {cause}", self.name.name);
        }
    }

    /// The engine for a new socket, opened if need be.
    pub(crate) fn open(&self, link: &Link) -> Result<EngineGuard<'_>, Reason> {
        let mut slot = self.lock();
        if !link.running {
            return Err(Reason::LinkDown);
        }
        if slot.is_none() {
            lock(&self.backoff).check(clock::now())?;
            self.check_opening()?;
            self.cancel_opening();
            let engine = (self.start(link)).map_err(|failure| self.note_failure(failure))?;
            self.install(&mut slot, engine);
        }
        self.unused_rings.store(0, Relaxed);
        let engine = EngineGuard(slot);
        match engine.retirement() {
            Some(reason) => Err(reason.clone().into_transient()),
            None if !engine.link().running => Err(Reason::LinkDown),
            None if engine.link().index != link.index => Err(Reason::LinkReplaced),
            None => Ok(engine),
        }
    }

    fn install(&self, slot: &mut Option<SocketEngine>, engine: SocketEngine) {
        self.siblings.rings.fetch_add(1, Relaxed);
        let opened = u64::from(self.worker.is_none()) << self.engine_number;
        self.context.opened_engines.fetch_or(opened, Relaxed);
        self.index.store(slot.insert(engine).link().index, Relaxed);
        self.worker.inspect(|worker| worker.service.wake());
        self.context.housekeeper.wake();
    }

    /// Whether a ring has ever failed here, or has not opened.
    pub(crate) fn has_failed(&self) -> bool {
        lock(&self.backoff).has_failed()
    }

    /// Gives the reason that sockets get until the next try.
    fn note_failure(&self, failure: OpenFailure) -> Reason {
        match failure {
            OpenFailure::Momentary(reason) => reason,
            OpenFailure::Retry(reason) => self.back_off(reason),
            OpenFailure::Permanent(reason) => {
                self.warn(format_args!("{reason}; its traffic stays on the kernel"));
                lock(&self.backoff).give_up(reason.clone());
                reason
            }
        }
    }

    /// Notes that a ring failed or did not open, and gives the reason that sockets get meanwhile.
    fn back_off(&self, reason: Reason) -> Reason {
        self.warn(format_args!(
            "{reason}; its traffic stays on the kernel until a later try succeeds"
        ));
        let delay = lock(&self.backoff).fail(reason.clone(), clock::now());
        tracing::debug!("{}: {reason}; the next try is in {delay:?}", self.name.name);
        reason.into_transient()
    }

    /// Makes the steering rules that are due, without holding the engine. Says whether any were.
    pub(crate) fn run_steering_updates(&self) -> bool {
        let updates = self
            .engine()
            .and_then(|mut engine| engine.steering_updates());
        updates.map(SteeringUpdates::run).is_some()
    }

    pub(crate) fn owners(&self) -> Vec<Arc<dyn Owner>> {
        self.engine().map_or_else(Vec::new, |engine| {
            engine
                .owners
                .iter()
                .map(|(_, owner)| owner.clone())
                .collect()
        })
    }

    /// Closes the engine if it has no sockets. After a failure, the next one has to wait.
    pub(crate) fn close_if_unused(&self) {
        self.close_unused(&mut self.lock());
    }

    fn close_unused(&self, slot: &mut Option<SocketEngine>) {
        self.cancel_opening();
        if let Some(engine) = slot.take_if(|engine| engine.owners.is_empty()) {
            self.is_closing.store(true, Relaxed);
            self.index.store(0, Relaxed);
            self.siblings.rings.fetch_sub(1, Relaxed);
            if let Some(reason) = engine.retirement().cloned().filter(Reason::is_permanent) {
                self.back_off(reason);
            }
            let attachment = engine.ring().xdp_attachment();
            engine.close(self.number);
            attachment
                .into_iter()
                .for_each(|it| self.keep_spare(Spare::Xdp(it)));
            self.is_closing.store(false, Relaxed);
        }
    }

    /// In a new process.
    pub(crate) fn disown(&self) {
        self.index.store(0, Relaxed);
        self.siblings.rings.store(0, Relaxed);
        self.is_opening.store(false, Relaxed);
        self.unused_rings.store(0, Relaxed);
        *lock(&self.traffic_share) = TrafficShare::default();
        (lock(&self.opening).take().into_iter()).for_each(Opening::disown);
        self.lock_waits.store(0, Relaxed);
        if let Some(engine) = lock(&self.engine).take() {
            engine.disown();
        }
        lock(&self.spare).take().into_iter().for_each(Spare::disown);
    }

    /// In a new network namespace.
    pub(crate) fn forget_failures(&self) {
        *lock(&self.backoff) = Backoff::default();
        self.close_spare();
    }

    /// What a thread that is about to sleep must watch, if anything.
    pub(crate) fn begin_sleep(&self, thread: &'static Thread, now: Instant) -> Option<Sleep> {
        let mut engine = self.engine()?;
        let watchers = if engine.retirement().is_none() {
            WATCHERS
        } else {
            0
        };
        if !engine.sleepers.join(thread, watchers) {
            return None;
        }
        if self.worker.is_some() {
            engine.next_visit = engine.stack().next_deadline().unwrap_or(clock::NEVER);
        }
        let sleep = engine.arm(now);
        if sleep.descriptor.is_none() {
            engine.was_polled = true;
            engine.dispatch_events();
        }
        Some(sleep)
    }

    pub(crate) fn end_sleep(&self, thread: &'static Thread, revents: i16) {
        let Some(mut engine) = self.engine() else {
            return;
        };
        if revents & !libc::POLLIN != 0 {
            engine.check_ring();
        }
        if self.worker.is_some() {
            engine.next_visit = Instant::default();
        }
        let relieve = engine.retirement().is_none();
        engine.sleepers.leave(thread, relieve);
    }
}
