//! Suspending acceleration for what the engines cannot follow: exit, exec, a new namespace.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use xlio_host::sync::lock;
use xlio_host::{Agent, Reservations};

use super::{Runtime, tell};
use crate::call_stack::on_large_stack;
use crate::owner::{IfRefused, Notice};
use crate::{Caller, Reason, Stopped};

/// Keeps every socket on the kernel until it is dropped.
#[must_use]
pub struct Suspension(&'static Runtime);

impl Suspension {
    /// Makes it last for the life of the process.
    pub fn keep(self) {
        std::mem::forget(self);
    }
}

impl Drop for Suspension {
    fn drop(&mut self) {
        self.0.suspensions.fetch_sub(1, SeqCst);
    }
}

impl Runtime {
    /// Hands every socket back, with whatever it has queued. For `exit` and `exec`.
    pub fn suspend(&'static self, caller: &Caller, reason: &Reason) -> Suspension {
        self.suspensions.fetch_add(1, SeqCst);
        // An adoption that began before now is over once everyone has stepped out.
        caller.await_others();
        tell(
            self.adopted(),
            &Notice::HandBack(reason.clone(), IfRefused::Reset),
        );
        // When the process ends, the keeper takes each flow that is still admitted for closed.
        self.context.first_adoption.release_admission();
        self.host().agent().send_releases();
        // Otherwise invitations that have been read would go on counting against our relatives.
        self.same_host.lock().streams.prune();
        Suspension(self)
    }

    /// Like [`suspend`](Self::suspend), and also closes the rings and ends the housekeeping thread.
    pub fn stand_down(&'static self, caller: &Caller, reason: &Reason) -> Suspension {
        let suspension = self.suspend(caller, reason);
        self.stop_threads(caller);
        self.interfaces
            .iter()
            .for_each(|interface| on_large_stack(|| interface.close_if_unused()));
        self.same_host.lock().streams.prune();
        self.host().agent().close_admission();
        self.host().close_routes();
        suspension
    }

    /// After [`stand_down`](Self::stand_down), when the process has moved to another network or user namespace.
    pub fn changed_namespace(&self, _caller: &Caller) {
        *self.host().agent() = Agent::default();
        *lock(&self.limits) = None;
        self.context.keeper_tried.store(false, Relaxed);
        self.interfaces
            .iter()
            .for_each(|interface| interface.forget_failures());
    }

    /// Call before the process gives up privileges, and hold the result until it has.
    pub fn before_dropping_privileges(&'static self, caller: &Caller) -> Option<Suspension> {
        if self.interfaces.is_empty() || !Agent::is_privileged() {
            return None;
        }
        on_large_stack(|| self.context.start_keeper());
        // The keeper will have what the process has now.
        self.limits();
        let kept = self.host().agent().has_keeper();
        if self.interfaces.iter().any(|it| it.check_opening().is_err()) {
            caller.await_others();
        }
        for interface in self.interfaces.iter().filter(|_| kept) {
            on_large_stack(|| interface.prepare_to_drop_privileges());
        }
        (!kept).then(|| self.stand_down(caller, &Reason::NoKeeper))
    }

    /// In a new process, whose parent keeps the engines, the threads and the sockets on them.
    ///
    /// The parent had stopped its other threads. [Tell](crate::Endpoint::after_fork) each endpoint next.
    pub fn after_fork(&self, stopped: &Stopped) {
        stopped.forget_others();
        // First, so that dropping a path releases nothing of the parent's.
        self.host().agent().after_fork();
        self.host().close_routes();
        tell(self.adopted(), &Notice::Forked);
        (self.interfaces.iter()).for_each(|interface| on_large_stack(|| interface.disown()));
        (self.placements.iter()).for_each(|placement| *lock(placement) = Default::default());
        self.context.opened_engines.store(0, Relaxed);
        self.same_host.disown();
        self.statistics.disown();
        self.forget_threads();
    }

    /// Runs `task` while no connection is in the middle of a move. For some microseconds of one, its
    /// port cannot be bound even with `SO_REUSEADDR`: leaving repair mode clears that option.
    pub fn between_moves<T>(&self, _caller: &Caller, task: impl FnOnce() -> T) -> T {
        let _agent = self.host().agent();
        task()
    }

    /// Call before the process changes its root directory.
    pub fn before_chroot(&self, _caller: &Caller) {
        on_large_stack(|| self.context.start_keeper());
    }

    /// Call with no lock held before the process gives up the right to start threads.
    pub fn before_limiting_threads(&'static self, caller: &Caller) {
        if !self.is_suspended() && self.need_housekeeping(false).is_ok() {
            self.open_board();
            self.ensure_housekeeping(caller);
            // Each of HAProxy's threads sets the limit, and another may be starting ours.
            self.await_threads(caller);
        }
    }

    /// Frees a number that [`Reservations`] reported as private, for the program's use.
    pub fn vacate(&'static self, caller: &Caller, fd: RawFd) {
        let stopped = caller.close_gate();
        stopped.wake_all();
        // SAFETY: every other thread is at the gate, and looks numbers up afresh.
        let moved = unsafe { Reservations::vacate(fd) };
        drop(stopped);
        if !moved {
            drop(self.stand_down(caller, &Reason::DescriptorTaken));
            self.interfaces
                .iter()
                .for_each(|interface| on_large_stack(|| interface.close_spare()));
        }
    }
}
