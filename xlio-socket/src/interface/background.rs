//! Opening a ring while the program goes on, which takes Linux some tens of milliseconds.
//!
//! A thread of the process opens it, or the keeper if the process has given up its privileges.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use xlio_host::sync::lock;
use xlio_host::{Host, Link, Reservations, clock};
use xlio_netstack::Instant;
use xlio_ring::{AnyRing, Backend, RingOptions, XdpMode};

use super::Interface;
use super::opener::{Opener, OpeningJob, Outcome};
use crate::Reason;

/// How long a ring is kept without a socket.
const IDLE: Duration = Duration::from_secs(5);
/// The same in generic mode, where Linux copies each of the host's large frames for the program.
const GENERIC_XDP_IDLE: Duration = Duration::from_secs(1);

/// How often [`IDLE`] doubles for rings that no socket comes for. One that makes few calls is slow to
/// come back, and would otherwise have rings opened and closed for ever.
const MAX_DOUBLINGS: u32 = 4;

/// A ring that is on its way.
pub(super) struct Opening {
    by: By,
    index: u32,
    since: Instant,
    /// Whether closing it may detach an XDP program from the driver.
    may_reset_link: bool,
}

enum By {
    Thread(Opener),
    Keeper(Box<RingOptions>),
    /// Neither could, so it is left to the next call that [needs it](Interface::open).
    Caller,
}

impl Opening {
    /// In a new process.
    pub(super) fn disown(self) {
        if let By::Thread(opener) = self.by {
            opener.disown();
        }
    }
}

impl Interface {
    /// Refuses while a thread or the keeper is opening its ring.
    pub(crate) fn check_opening(&self) -> Result<(), Reason> {
        match self.is_opening.load(Relaxed) {
            true => Err(Reason::RingOpening),
            false => Ok(()),
        }
    }

    /// Refuses while its last ring is closing, which holds the engine's lock for some tens of milliseconds.
    pub(crate) fn check_closing(&self) -> Result<(), Reason> {
        match self.is_closing.load(Relaxed) {
            true => Err(Reason::RingClosing),
            false => Ok(()),
        }
    }

    /// Begins to open a ring, and refuses until [that is over](Self::continue_opening). Where it cannot,
    /// it leaves the work to [`open`](Self::open).
    pub(crate) fn open_in_background(&self, link: &Link) -> Result<(), Reason> {
        self.check_opening()?;
        self.check_closing()?;
        let mut slot = self.lock();
        if let Some(engine) = &mut *slot {
            // If it closed now, the caller would have to open the next.
            engine.last_used = clock::now();
            return Ok(());
        }
        let is_due = link.running
            && lock(&self.opening).is_none()
            && lock(&self.backoff).check(clock::now()).is_ok();
        if is_due && let Some(by) = self.begin_opening(link.index) {
            let (index, since) = (link.index, clock::now());
            let may_reset_link = self.sibling_backend().or(self.name.backend) == Some(Backend::Xdp)
                && !AnyRing::has_only_generic_xdp(index);
            *lock(&self.opening) = Some(Opening {
                by,
                index,
                since,
                may_reset_link,
            });
            self.unused_rings.fetch_add(1, Relaxed);
            self.is_opening.store(true, Relaxed);
            self.siblings.rings.fetch_add(1, Relaxed);
            self.context.housekeeper.wake();
        }
        self.check_opening()
    }

    fn begin_opening(&self, index: u32) -> Option<By> {
        if !self.needs_keeper() {
            let socket = self.context.take_announced_socket();
            let opener = Opener::new(self.own_options(index), socket.as_deref());
            return opener.ok().map(By::Thread);
        }
        if self.has_spare_ring() {
            return None;
        }
        let options = self.begin_with_keeper(self.ring_options(index)).ok()?;
        Some(By::Keeper(Box::new(options)))
    }

    /// What a new thread is to do for it, if anything.
    pub(crate) fn opening_job(&self) -> Option<Arc<OpeningJob>> {
        self.check_opening().err()?;
        match &mut lock(&self.opening).as_mut()?.by {
            By::Thread(opener) => opener.start(),
            _ => None,
        }
    }

    /// Takes a ring that has opened meanwhile. It refuses then too, since that call has done its share.
    pub(crate) fn continue_opening(&self) -> Result<(), Reason> {
        if self.check_opening().is_ok() {
            return Ok(());
        }
        let mut slot = self.lock();
        let mut opening = lock(&self.opening);
        let Some(Opening { by, index, .. }) = &mut *opening else {
            return Ok(());
        };
        let (index, is_from_keeper) = (*index, matches!(by, By::Keeper(_)));
        let outcome = match by {
            By::Thread(opener) => opener.take(),
            By::Keeper(options) => match self.take_from_keeper(options, false) {
                Ok(ring) => ring.map(|ring| Outcome::Opened(Box::new(ring))),
                Err(_) => Some(Outcome::Unavailable),
            },
            By::Caller => return Ok(()),
        };
        // That leaves less for the call that adopts.
        let _ = self.context.host.agent().open_checkpoints();
        let Some(outcome) = outcome else {
            return Err(Reason::RingOpening);
        };
        *by = By::Caller;
        drop(opening);
        self.note_end_of_opening();
        match outcome {
            Outcome::Unavailable => return Ok(()),
            // The process has given up its privileges meanwhile, so the next try asks the keeper.
            Outcome::Failed(_) if self.needs_keeper() => {}
            Outcome::Failed(error) => _ = self.note_failure(error.into()),
            Outcome::Opened(ring) => {
                if !is_from_keeper {
                    self.note_own_ring(&ring);
                }
                match self.context.host.link(&self.name.name) {
                    Ok(link) if link.index == index => {
                        self.install(&mut slot, self.make_engine(*ring, link, is_from_keeper))
                    }
                    _ => {
                        self.context.host.agent().close_ring(self.number);
                        (ring.descriptors().into_iter())
                            .for_each(|fd| Reservations::report(fd, false));
                    }
                }
            }
        }
        *lock(&self.opening) = None;
        Err(Reason::RingOpening)
    }

    /// Closes a ring that has long had no socket, or that none has come for. Its programs run on each of
    /// the host's frames, and it takes a place that another process may want. An XDP program that may
    /// be in the driver stays, since detaching it may reset the link.
    pub(crate) fn close_if_idle(&self, now: Instant) {
        if !self.context.options.prefers_faster_path() || self.worker.is_some() {
            return;
        }
        let mut slot = self.lock();
        let doublings = self.unused_rings.load(Relaxed).checked_sub(1);
        let has_passed = |since, idle| {
            let limit = doublings.map_or(idle, |it| IDLE * (1 << it.min(MAX_DOUBLINGS)));
            clock::between(since, now) >= limit
        };
        let is_idle = match &mut *slot {
            Some(engine) if !engine.owners.is_empty() => {
                engine.last_used = now;
                false
            }
            Some(engine) => match (engine.ring().backend(), engine.ring().xdp_mode()) {
                (Backend::Packet, _) => has_passed(engine.last_used, IDLE),
                (_, Some(XdpMode::Generic)) => has_passed(engine.last_used, GENERIC_XDP_IDLE),
                _ => false,
            },
            None => (lock(&self.opening).as_ref())
                .is_some_and(|it| !it.may_reset_link && has_passed(it.since, IDLE)),
        };
        if is_idle {
            self.close_unused(&mut slot);
        }
    }

    /// Gives up a ring that is on its way.
    pub(crate) fn abandon_opening(&self) {
        let _slot = self.lock();
        self.cancel_opening();
    }

    /// The same, with the engine's lock held.
    pub(super) fn cancel_opening(&self) {
        self.note_end_of_opening();
        let opening = lock(&self.opening).take();
        if opening.is_some_and(|it| matches!(it.by, By::Keeper(_))) {
            self.context.host.agent().close_ring(self.number);
        }
    }

    fn note_end_of_opening(&self) {
        let was_opening = self.is_opening.swap(false, Relaxed);
        self.siblings.rings.fetch_sub(was_opening.into(), Relaxed);
    }
}
