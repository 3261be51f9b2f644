//! A named interface, and its engine while it has one.

mod backoff;
mod opening;

use std::ops::{Deref, DerefMut};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use xlio_host::{Link, Routes};
use xlio_netstack::{Instant, Stack};
use xlio_ring::{Ring, SteeringUpdates};
use xlio_stats::Record;

use crate::clock::{self, NEVER};
use crate::engine::Engine;
use crate::wait::BLIND_SLEEP;
use crate::{Endpoint, InterfaceName, Reason, Runtime, Thread, lock};
use backoff::Backoff;
pub(crate) use opening::open_ring;
use opening::{OpenFailure, Spare};

/// Sleeping threads that a frame wakes.
const WATCHERS: usize = 2;
/// How often a worker yields to those who wait for its engine, before it joins them.
const TURNS: u32 = 64;

pub(crate) struct Interface {
    pub(crate) name: InterfaceName,
    /// Its place among the runtime's interfaces.
    number: u32,
    /// The worker that drives it, if there are any.
    pub(crate) worker: Option<usize>,
    /// Other threads that wait for a worker to let go of the engine.
    wanted: AtomicU32,
    /// The engine's interface index, or 0 without an engine.
    index: AtomicU32,
    engine: Mutex<Option<Engine>>,
    backoff: Mutex<Backoff>,
    spare: Mutex<Option<Spare>>,
    warned: AtomicBool,
}

/// An engine, locked.
pub(crate) struct Driving<'a>(MutexGuard<'a, Option<Engine>>);

impl<'a> Driving<'a> {
    #[inline]
    fn new(guard: MutexGuard<'a, Option<Engine>>) -> Option<Self> {
        guard.is_some().then_some(Self(guard))
    }
}

impl Deref for Driving<'_> {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        self.0.as_ref().expect("checked when locked")
    }
}

impl DerefMut for Driving<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        self.0.as_mut().expect("checked when locked")
    }
}

impl Interface {
    pub(crate) fn new(name: InterfaceName, number: usize, worker: Option<usize>) -> Self {
        Self {
            name,
            number: number as u32,
            worker,
            wanted: AtomicU32::new(0),
            index: AtomicU32::new(0),
            engine: Mutex::new(None),
            backoff: Mutex::default(),
            spare: Mutex::new(None),
            warned: AtomicBool::new(false),
        }
    }

    pub(crate) fn index(&self) -> u32 {
        self.index.load(Relaxed)
    }

    #[inline]
    pub(crate) fn engine(&self) -> Option<Driving<'_>> {
        Driving::new(self.lock())
    }

    #[inline]
    fn lock(&self) -> MutexGuard<'_, Option<Engine>> {
        self.engine
            .try_lock()
            .unwrap_or_else(|_| self.queue_for_lock())
    }

    #[cold]
    fn queue_for_lock(&self) -> MutexGuard<'_, Option<Engine>> {
        self.wanted.fetch_add(1, Relaxed);
        let guard = lock(&self.engine);
        self.wanted.fetch_sub(1, Relaxed);
        guard
    }

    /// The engine, for a thread that comes back for it so often that others would never get it.
    pub(crate) fn engine_in_turn(&self) -> Option<Driving<'_>> {
        for _ in (0..TURNS).take_while(|_| self.wanted.load(Relaxed) != 0) {
            rustix::thread::sched_yield();
        }
        (self.index() != 0).then(|| self.engine())?
    }

    /// The engine, unless another thread is driving it or waits to.
    #[inline]
    pub(crate) fn try_engine(&self) -> Option<Driving<'_>> {
        (self.index() != 0 && self.wanted.load(Relaxed) == 0)
            .then(|| self.engine.try_lock().ok().and_then(Driving::new))?
    }

    /// The back end and the name, for the log.
    pub(crate) fn describe(&self) -> String {
        self.engine().map_or_else(String::new, |engine| {
            let worker = self
                .worker
                .map_or_else(String::new, |worker| format!(" worker={worker}"));
            format!(
                "{} interface={}{worker}",
                engine.stack.ring().backend(),
                self.name.name
            )
        })
    }

    /// Adds the back end and the name to a socket's record.
    pub(crate) fn label(&self, record: Record) -> Record {
        match self.engine() {
            Some(engine) => self.label_worker(
                record
                    .text("path", engine.stack.ring().backend())
                    .text("interface", &self.name.name),
            ),
            None => record,
        }
    }

    pub(crate) fn label_worker(&self, record: Record) -> Record {
        (self.worker.iter()).fold(record, |record, &worker| {
            record.number("worker", worker as u64)
        })
    }

    /// Says why the interface is not used. Only the first complaint is heard.
    pub(crate) fn warn(&self, cause: impl std::fmt::Display) {
        if !self.warned.swap(true, Relaxed) {
            tracing::warn!("{}: {cause}", self.name.name);
        }
    }

    /// The engine for a new socket, opened if need be.
    pub(crate) fn open(
        &self,
        runtime: &'static Runtime,
        link: &Link,
    ) -> Result<Driving<'_>, Reason> {
        let mut slot = self.lock();
        if !link.running {
            return Err(Reason::LINK_DOWN);
        }
        if slot.is_none() {
            lock(&self.backoff).check(clock::now())?;
            let mut engine = self.start(runtime, link).map_err(|failure| match failure {
                OpenFailure::Momentary(reason) => reason,
                OpenFailure::Retry(reason) => self.back_off(reason),
                OpenFailure::Permanent(reason) => {
                    self.warn(format_args!("{reason}; its traffic stays on the kernel"));
                    lock(&self.backoff).give_up(reason.clone());
                    reason
                }
            })?;
            // Attaching an XDP program may have reset the link. Housekeeping hears when it is back.
            if engine.stack.ring().xdp_attachment().is_some() || engine.delegated.is_some() {
                let now = Routes::open().and_then(|routes| routes.link(&self.name.name));
                engine.link.running = now.is_ok_and(|now| now.running);
            }
            *slot = Some(engine);
            self.index.store(link.index, Relaxed);
            self.worker
                .inspect(|&worker| runtime.workers.all[worker].wake());
            runtime.kick();
        }
        let engine = Driving(slot);
        match &engine.retiring {
            Some(reason) => Err(reason.clone().for_now()),
            None if !engine.link.running => Err(Reason::LINK_DOWN),
            None if engine.link.index != link.index => {
                Err(Reason::passing("its interface has been replaced"))
            }
            None => Ok(engine),
        }
    }

    /// Notes that a ring failed or did not open, and gives the reason that sockets get meanwhile.
    fn back_off(&self, reason: Reason) -> Reason {
        self.warn(format_args!(
            "{reason}; its traffic stays on the kernel until a later try succeeds"
        ));
        let delay = lock(&self.backoff).fail(reason.clone(), clock::now());
        tracing::debug!("{}: {reason}; the next try is in {delay:?}", self.name.name);
        reason.for_now()
    }

    /// Makes the steering rules that are due, without holding the engine. Says whether any were.
    pub(crate) fn do_chores(&self) -> bool {
        let engine = (self.index() != 0).then(|| self.engine()).flatten();
        let chores = engine.and_then(|mut engine| engine.stack.ring_mut().chores());
        chores.map(SteeringUpdates::run).is_some()
    }

    pub(crate) fn owners(&self) -> Vec<Arc<Endpoint>> {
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
        let mut slot = self.lock();
        if let Some(engine) = slot.take_if(|engine| engine.owners.is_empty()) {
            self.index.store(0, Relaxed);
            if let Some(reason) = engine.retiring.clone().filter(Reason::is_lasting) {
                self.back_off(reason);
            }
            let attachment = engine.stack.ring().xdp_attachment();
            engine.close();
            attachment
                .into_iter()
                .for_each(|it| self.keep_spare(Spare::Xdp(it)));
        }
    }

    /// In a new process.
    pub(crate) fn disown(&self) {
        self.index.store(0, Relaxed);
        if let Some(engine) = lock(&self.engine).take() {
            engine.disown();
        }
        lock(&self.spare).take().into_iter().for_each(Spare::disown);
    }

    /// In a new network namespace.
    pub(crate) fn forgive(&self) {
        *lock(&self.backoff) = Backoff::default();
        self.close_spare();
    }

    /// What a thread that is about to sleep must watch, and when it must wake.
    pub(crate) fn begin_sleep(
        &self,
        thread: &'static Thread,
        now: Instant,
    ) -> (Option<RawFd>, Instant) {
        let Some(mut engine) = (self.index() != 0).then(|| self.engine()).flatten() else {
            return (None, NEVER);
        };
        let watchers = if engine.retiring.is_none() {
            WATCHERS
        } else {
            0
        };
        if !engine.sleepers.join(thread, watchers) {
            return (None, NEVER);
        }
        let due = engine.stack.next_deadline().unwrap_or(NEVER);
        if self.worker.is_some() {
            engine.next_visit = due;
        }
        match engine.stack.ring_mut().arm() {
            Some(fd) => (Some(fd), due),
            None if engine.poll(now) > 0 => (None, now),
            None => (None, due.min(clock::after(now, BLIND_SLEEP))),
        }
    }

    pub(crate) fn end_sleep(&self, thread: &'static Thread, revents: i16) {
        let Some(mut engine) = (self.index() != 0).then(|| self.engine()).flatten() else {
            return;
        };

        if revents & !libc::POLLIN != 0 {
            engine.check_ring();
        }
        if self.worker.is_some() {
            engine.next_visit = Instant::default();
        }
        let relieve = engine.retiring.is_none();
        engine.sleepers.leave(thread, relieve);
    }
}
