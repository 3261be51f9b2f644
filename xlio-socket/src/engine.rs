//! A ring, its stack and the sockets on them.

use std::sync::Arc;

use rustix::thread::CapabilitySet;
use slab::Slab;
use xlio_host::{Agent, Link, Reservations, Shadow};
use xlio_netstack::{Instant, NetStack, Readiness, Stack, StackOptions};
use xlio_ring::{AnyRing, Backend, Flow, Ring, SteeringUpdates, Transport};

use crate::monitor::Tap;
use crate::sleepers::Sleepers;
use crate::workers::{Dispatcher, Worker};
use crate::{Endpoint, Reason, Runtime, clock, lock};

pub(crate) type EngineStack = NetStack<Tap>;

/// The stack of every engine and every poll group. `runtime` has the user's settings for rings.
pub(crate) fn new_stack(ring: AnyRing, runtime: Option<&'static Runtime>) -> EngineStack {
    let mut secret = [0; 16];
    let _ = rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty());
    NetStack::new(
        Tap::new(ring, runtime),
        StackOptions::new(secret),
        clock::now(),
    )
}

pub(crate) struct Engine {
    runtime: &'static Runtime,
    pub(crate) stack: EngineStack,
    pub(crate) link: Link,
    /// The keeper knows the ring by this number, and steers for it.
    pub(crate) delegated: Option<u32>,
    /// Present if a worker drives it.
    pub(crate) dispatcher: Option<Box<Dispatcher>>,
    /// Indexed by the stack's tokens.
    pub(crate) owners: Slab<Arc<Endpoint>>,
    /// Whether the program has polled since housekeeping last looked.
    pub(crate) driven: bool,
    /// Present while housekeeping comes often, to send what calls have left: whether there is any.
    pub(crate) unflushed: Option<bool>,
    /// When housekeeping or its worker will next look by itself.
    pub(crate) next_visit: Instant,
    pub(crate) sleepers: Sleepers,
    /// A peer has acknowledged data that went through the ring.
    pub(crate) acknowledged: bool,
    awaits_proof: bool,
    /// Why it takes no more sockets and gives back those that it has.
    pub(crate) retiring: Option<Reason>,
}

impl Engine {
    pub(crate) fn new(
        runtime: &'static Runtime,
        ring: AnyRing,
        link: Link,
        delegated: Option<u32>,
        worker: Option<&'static Worker>,
    ) -> Self {
        ring.descriptors()
            .into_iter()
            .for_each(|fd| Reservations::report(fd, true));
        Self {
            runtime,
            stack: new_stack(ring, Some(runtime)),
            dispatcher: worker.map(|worker| Box::new(Dispatcher::new(worker))),
            link,
            delegated,
            owners: Slab::new(),
            driven: true,
            unflushed: None,
            next_visit: Instant::default(),
            sleepers: Sleepers::default(),
            acknowledged: false,
            awaits_proof: false,
            retiring: None,
        }
    }

    /// Receives, runs timers and sends, on the program's behalf.
    #[inline]
    pub(crate) fn poll(&mut self, now: Instant) -> usize {
        self.driven = true;
        let frames = self.stack.poll(now);
        self.settle();
        frames
    }

    /// Runs a batch of its proxies' jobs.
    pub(crate) fn run_jobs(&mut self) {
        self.work_off(false);
    }

    /// Runs all of them.
    pub(crate) fn catch_up(&mut self) {
        self.work_off(true);
    }

    fn work_off(&mut self, all: bool) {
        let now = clock::now();
        if let Some(dispatcher) = &mut self.dispatcher
            && dispatcher.run(&mut self.stack, now, all)
        {
            dispatcher.worker.wake();
        }
        self.flush(now);
    }

    /// Ends a socket call whose frames can wait for the next call, or else for housekeeping.
    #[inline]
    pub(crate) fn flush_soon(&mut self) {
        if self.unflushed.replace(true).is_none() {
            self.runtime.kick();
        }
    }

    /// Whether a small write's frame may wait for those of the thread's other events.
    #[inline]
    pub(crate) fn joins_burst(&mut self, now: Instant) -> bool {
        let ring = self.stack.ring_mut();
        // A doorbell costs too little to be worth any delay.
        ring.backend() != Backend::Mlx5 && ring.burst.admit(now)
    }

    /// Runs `task`, which with `corked` leaves its frames in the ring.
    #[inline(always)]
    pub(crate) fn gathering<T>(&mut self, corked: bool, task: impl FnOnce(&mut Self) -> T) -> T {
        self.stack.ring_mut().burst.corked = corked;
        let result = task(self);
        self.stack.ring_mut().burst.corked = false;
        if corked {
            self.flush_soon();
        }
        result
    }

    /// Ends a socket call.
    #[inline]
    pub(crate) fn flush(&mut self, now: Instant) {
        self.stack.flush(now);
        self.settle();
    }

    /// Passes on the stack's events, and makes sure that someone will run its next timer.
    #[inline]
    pub(crate) fn settle(&mut self) {
        while let Some(event) = self.stack.next_event() {
            let Some(owner) = self.owners.get(event.token as usize) else {
                continue;
            };
            if let Some(dispatcher) = &mut self.dispatcher {
                dispatcher.publish(&mut self.stack, event.token as usize);
                if event.what == Readiness::ACKNOWLEDGED {
                    continue;
                }
            }
            owner.watchers.notify(event.what);
            if event.what.contains(Readiness::URGENT)
                || (event.what.contains(Readiness::FINISHED) && owner.is_closed())
            {
                self.runtime.attend_to(owner.clone(), None);
            }
        }
        if let Some(due) = self
            .stack
            .next_deadline()
            .filter(|&due| due < self.next_visit)
        {
            self.call_for(due);
        }
    }

    #[cold]
    fn call_for(&mut self, due: Instant) {
        match &self.dispatcher {
            Some(dispatcher) => dispatcher.worker.wake(),
            None if clock::after(due, self.runtime.options.drain_interval) < self.next_visit => {
                self.runtime.kick()
            }
            None => return,
        }
        self.next_visit = Instant::default();
    }

    /// Refuses until steering `flow` no longer means waiting for an adapter's firmware.
    pub(crate) fn prepare(&mut self, flow: &Flow) -> Result<(), Reason> {
        let ring = self.stack.ring_mut();
        if ring.prepare(flow) {
            return Ok(());
        }
        // The user has asked for it to move before the program sees it.
        if self.runtime.options.adopt_after == 0 {
            ring.chores().into_iter().for_each(SteeringUpdates::run);
            return Ok(());
        }
        self.runtime.kick();
        Err(Reason::passing("its steering rule is being made"))
    }

    /// After a connection has had no answer. Says whether an adapter may be why: it may lose what
    /// it sends or receives, and nothing sent through it has ever been acknowledged.
    pub(crate) fn retire_if_unproven(&mut self) -> bool {
        let ring = self.stack.ring();
        let is_suspect = ring.backend() == Backend::Mlx5 && !self.acknowledged;
        if is_suspect {
            self.retire(Reason::lasting(match ring.stats().rx_frames {
                0 => "its ring has never received anything",
                _ => "nothing that its ring sent has been acknowledged",
            }));
        }
        is_suspect
    }

    /// Whether to try again with UDP flows that were refused for want of a rule or a received frame.
    pub(crate) fn takes_proof(&mut self) -> bool {
        let is_proven = self.awaits_proof && self.stack.ring().stats().rx_frames > 0;
        self.awaits_proof &= !is_proven;
        is_proven
    }

    /// Keeps the UDP flows that can be steered now. Housekeeping comes back for the rest.
    pub(crate) fn prepare_datagrams(&mut self, flows: &mut Vec<Flow>) {
        let wanted = flows.len();
        flows.retain(|flow| self.stack.ring_mut().prepare(flow));
        if flows.len() < wanted {
            self.awaits_proof = true;
            self.runtime.kick();
        }
        if !flows.is_empty() {
            // What the ring has of them so far, the kernel has too.
            self.drain(clock::now());
        }
    }

    pub(crate) fn steer(&mut self, shadow: Shadow<'_>, flow: Flow) -> Result<(), Reason> {
        if let Some(ring) = self.delegated {
            lock(&self.runtime.agent).steer(shadow, ring, flow)?;
            if self.stack.ring().backend() != Backend::Mlx5 {
                return Ok(());
            }
        }
        let ring = self.stack.ring_mut();
        // Only the caller can be told that it has lost the right to make rules.
        let steered = match flow.transport {
            Transport::Udp
                if self.delegated.is_none()
                    && crate::runtime::held_capabilities().contains(CapabilitySet::NET_RAW) =>
            {
                ring.steer_soon(&flow)
            }
            _ => ring.steer(&flow),
        };
        if ring.is_pending(&flow) {
            self.runtime.kick();
        }
        steered.map_err(|error| {
            self.delegated
                .inspect(|&ring| lock(&self.runtime.agent).unsteer(ring, flow));
            // Each rule on an adapter needs CAP_NET_RAW. The keeper opens the next ring.
            if error.kind() == std::io::ErrorKind::PermissionDenied
                && self.stack.ring().backend() == Backend::Mlx5
                && !Agent::is_privileged()
            {
                self.retire(Reason::passing("the process has dropped its privileges"));
            }
            Reason::new(format!("steering: {error}"), false)
        })
    }

    pub(crate) fn unsteer(&mut self, flow: Flow) {
        let keeps_rules = self.delegated.is_none() || self.stack.ring().backend() == Backend::Mlx5;
        if keeps_rules && let Err(error) = self.stack.ring_mut().unsteer(&flow) {
            // The kernel would never hear this flow again.
            self.retire(Reason::new(format!("its ring failed: {error}"), true));
        }
        self.delegated
            .inspect(|&ring| lock(&self.runtime.agent).unsteer(ring, flow));
    }

    /// Whether the kernel sees nothing of a steered flow.
    pub(crate) fn diverts(&mut self, flow: &Flow) -> bool {
        self.stack.ring_mut().takes(flow) && self.retiring.is_none()
    }

    /// Takes in what the ring has now, within a bound.
    pub(crate) fn drain(&mut self, now: Instant) {
        for _ in 0..64 {
            if self.stack.poll(now) == 0 {
                break;
            }
        }
        self.settle();
    }

    /// Whether it stays open while its link is down. Reopening `xdp` could reset the link again, and
    /// a process that has dropped its privileges cannot reopen `mlx5`.
    pub(crate) fn outlasts_link_down(&self) -> bool {
        self.stack.ring().backend() != Backend::Packet
    }

    pub(crate) fn check_ring(&mut self) {
        if let Some(error) = self.stack.ring_mut().failure() {
            if error.raw_os_error() == Some(libc::ENETDOWN) && self.outlasts_link_down() {
                return;
            }
            // An error without a number says that the interface has changed, which a new ring mends.
            let link_gone = matches!(
                error.raw_os_error(),
                None | Some(libc::ENETDOWN | libc::ENODEV | libc::ENXIO)
            );
            self.retire(Reason::new(format!("its ring failed: {error}"), !link_gone));
        }
    }

    pub(crate) fn retire(&mut self, reason: Reason) {
        if self.retiring.is_none() {
            self.retiring = Some(reason);
            self.runtime.kick();
        }
    }

    /// In a new process, where the ring's memory is not even mapped.
    pub(crate) fn disown(self) {
        for fd in self.stack.ring().descriptors() {
            // SAFETY: the ring owns it, and is never used or dropped.
            unsafe { Reservations::close(fd) };
        }
        std::mem::forget(self);
    }

    pub(crate) fn close(self) {
        self.sleepers.wake_all();
        self.delegated
            .inspect(|&ring| lock(&self.runtime.agent).close_ring(ring));
        self.stack
            .ring()
            .descriptors()
            .into_iter()
            .for_each(|fd| Reservations::report(fd, false));
    }
}
