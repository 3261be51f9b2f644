//! An engine with the endpoints that are on it, and who is to drive it next.
//!
//! Any thread drives it from inside its own calls. Housekeeping, or its worker, runs the timers and
//! sends what is held back when the program is elsewhere.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use slab::Slab;
use xlio_host::{LinuxHost, Reservations, clock};
use xlio_netstack::{Instant, Readiness, Stack};
use xlio_ring::{AnyRing, Ring};

use crate::context::Context;
use crate::owner::{Notice, Owner};
use crate::thread::Sleepers;
use crate::workers::{Dispatcher, Limit, Worker};

pub(crate) type Engine = xlio_engine::Engine<AnyRing, LinuxHost>;

/// Housekeeping's short timer, which sends the frames that calls have held back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum FlushTimer {
    Off,
    Idle,
    Pending,
}

pub(crate) struct SocketEngine {
    context: &'static Context,
    pub(crate) engine: Engine,
    worker: Option<&'static Worker>,
    /// Present if a worker drives it.
    pub(crate) dispatcher: Option<Box<Dispatcher>>,
    /// Indexed by the stack's tokens.
    pub(crate) owners: Slab<Arc<dyn Owner>>,
    /// Whether the program has polled since housekeeping last looked.
    pub(crate) was_polled: bool,
    pub(crate) flush: FlushTimer,
    /// When housekeeping or its worker will next look by itself.
    pub(crate) next_visit: Instant,
    pub(crate) sleepers: Sleepers,
    /// When it was opened, or a socket last came for it or was found on it.
    pub(super) last_used: Instant,
}

impl Deref for SocketEngine {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for SocketEngine {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}

impl SocketEngine {
    pub(super) fn new(
        context: &'static Context,
        engine: Engine,
        worker: Option<&'static Worker>,
    ) -> Self {
        (engine.ring().descriptors().into_iter()).for_each(|fd| Reservations::report(fd, true));
        Self {
            context,
            engine,
            worker,
            dispatcher: worker.map(|worker| Box::new(Dispatcher::new(&worker.service))),
            owners: Slab::new(),
            was_polled: true,
            flush: FlushTimer::Off,
            next_visit: Instant::default(),
            last_used: clock::now(),
            sleepers: Sleepers::default(),
        }
    }

    /// Receives, runs timers and sends, on the program's behalf.
    #[inline]
    pub(crate) fn poll(&mut self, now: Instant) -> usize {
        self.was_polled = true;
        if self.engine.is_paused(now) {
            return 0;
        }
        let frames = self.engine.stack_mut().poll(now);
        self.dispatch_events();
        frames
    }

    /// Ends a socket call.
    #[inline]
    pub(crate) fn flush(&mut self, now: Instant) {
        if !self.engine.is_paused(now) {
            self.engine.stack_mut().flush(now);
        }
        self.dispatch_events();
    }

    /// Takes in what the ring has now, within a bound.
    pub(crate) fn drain(&mut self) {
        self.engine.drain();
        self.dispatch_events();
    }

    /// Runs the sends and reads that are queued for its worker.
    pub(crate) fn run_queued(&mut self, limit: Limit) {
        let now = clock::now();
        if let Some(dispatcher) = &mut self.dispatcher {
            dispatcher.run(self.engine.stack_mut(), now, limit);
        }
        self.flush(now);
    }

    /// Ends a socket call whose frames can wait for the next call, or else for housekeeping.
    #[inline]
    pub(crate) fn flush_soon(&mut self) {
        if std::mem::replace(&mut self.flush, FlushTimer::Pending) == FlushTimer::Off {
            self.context.housekeeper.wake();
        }
    }

    /// Whether a small write's frame may wait for those of the thread's other replies.
    #[inline]
    pub(crate) fn joins_batch(&mut self, now: Instant) -> bool {
        let port = self.engine.stack_mut().ring_mut();
        !port.capabilities().flushes_in_user_space && port.batch.add(now)
    }

    /// Runs `task`, which with `xmit_more` leaves its frames in the ring.
    #[inline(always)]
    pub(crate) fn with_xmit_more<T>(
        &mut self,
        xmit_more: bool,
        task: impl FnOnce(&mut Self) -> T,
    ) -> T {
        self.engine.stack_mut().ring_mut().batch.xmit_more = xmit_more;
        let result = task(self);
        self.engine.stack_mut().ring_mut().batch.xmit_more = false;
        if xmit_more {
            self.flush_soon();
        }
        result
    }

    /// Passes on the stack's events, and makes sure that someone will run its next timer.
    #[inline]
    pub(crate) fn dispatch_events(&mut self) {
        let stack = self.engine.stack_mut();
        while let Some(event) = stack.next_event() {
            let Some(owner) = self.owners.get(event.token as usize) else {
                continue;
            };
            if let Some(dispatcher) = &mut self.dispatcher {
                dispatcher.publish(stack, event.token as usize);
                if event.what == Readiness::ACKNOWLEDGED {
                    continue;
                }
            }
            if owner.notify(event.what) {
                self.context.defer(owner.clone(), Notice::Event);
            }
        }
        if let Some(due) = stack.next_deadline().filter(|&due| due < self.next_visit) {
            self.request_visit(due);
        }
    }

    #[cold]
    fn request_visit(&mut self, due: Instant) {
        match self.worker {
            Some(worker) => worker.service.wake(),
            None if clock::after(due, self.context.options.drain_interval) < self.next_visit => {
                self.context.housekeeper.wake()
            }
            None => return,
        }
        self.next_visit = Instant::default();
    }

    /// In a new process, where the ring's memory is not even mapped.
    pub(super) fn disown(self) {
        for fd in self.engine.ring().descriptors() {
            // SAFETY: the ring owns it, and is never used or dropped.
            unsafe { Reservations::close(fd) };
        }
        std::mem::forget(self);
    }

    /// `number` is the keeper's name for its ring.
    pub(super) fn close(self, number: u32) {
        self.sleepers.wake_all();
        self.context.host.agent().close_ring(number);
        (self.engine.ring().descriptors().into_iter())
            .for_each(|fd| Reservations::report(fd, false));
    }
}
