//! epoll over kernel and accelerated sockets.
//!
//! The program's descriptor is a real epoll set, which keeps whatever is on the kernel. A socket's
//! entry leaves it at adoption and returns at hand-back; in between it is reported from here.

mod control;
mod direct;
mod fired;
mod interest;
mod kernel_backoff;
mod own_data;
mod own_events;
mod wait;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use xlio_host::PrivateFd;
use xlio_host::sync::lock;
use xlio_socket::{Caller, Readiness, Reason, WatchedEngines, Watcher, Watchers};

pub(crate) use control::{Change, change_in_place};
pub(crate) use direct::wait_directly;
use interest::Interest;
pub(crate) use kernel_backoff::reset_kernel_backoffs;
pub(crate) use own_data::DESCRIPTOR as MAX_DESCRIPTOR;
pub(crate) use wait::{WaitRequest, wait};

const EXPOSED: Reason = Reason::permanent("its epoll set is itself polled or passed on");

#[derive(Default)]
pub(crate) struct Set {
    names: Mutex<Names>,
    /// The first of the program's descriptors, or 0, which is never tracked.
    first_name: AtomicI32,
    interests: Mutex<BTreeMap<RawFd, Arc<Interest>>>,
    /// Entries that may have something to report.
    ready: Mutex<VecDeque<Arc<Interest>>>,
    waiters: Watchers,
    engines: WatchedEngines,
    /// Entries that are outside the kernel, or about to be. With none, a wait is the kernel's alone.
    outside: AtomicUsize,
    /// Threads in such a wait. No entry may leave the kernel under them.
    kernel_waiters: AtomicUsize,
    /// Tries to wake them, since there were last none.
    wake_ups: AtomicU32,
    /// When the kernel may next be asked which one-shot entries have fired.
    next_reading: Mutex<Option<Instant>>,
    /// Someone waits on it in a way that only the kernel can answer.
    exposed: AtomicBool,
    /// It came through `fork`, so another process has its own picture of it.
    inherited: AtomicBool,
    /// Whose events come first takes turns, so that a short array starves neither.
    kernel_first: AtomicBool,
    kernel_backoff: kernel_backoff::KernelBackoff,
}

/// The ways to reach the kernel's set.
#[derive(Default)]
struct Names {
    descriptors: Vec<RawFd>,
    /// Threads blocked in user space. As in Linux, they outlive `close`.
    blocked: usize,
    /// Our own descriptor, for those threads.
    orphan: Option<PrivateFd>,
}

impl Set {
    pub(crate) fn duplicated(&self, fd: RawFd) {
        let mut names = lock(&self.names);
        names.descriptors.push(fd);
        self.first_name.store(names.descriptors[0], SeqCst);
    }

    fn descriptor(&self) -> RawFd {
        if let first @ 1.. = self.first_name.load(SeqCst) {
            return first;
        }
        let names = lock(&self.names);
        let orphan = names
            .orphan
            .as_ref()
            .map(|orphan| orphan.as_fd().as_raw_fd());
        orphan.unwrap_or(-1)
    }

    pub(crate) fn closing(&self, caller: &Caller, fd: RawFd) {
        let mut names = lock(&self.names);
        names.descriptors.retain(|&other| other != fd);
        let first = names.descriptors.first().copied();
        self.first_name.store(first.unwrap_or(0), SeqCst);
        if names.blocked > 0 {
            // SAFETY: it is closed only after this call.
            names.orphan = names
                .descriptors
                .is_empty()
                .then(|| PrivateFd::copy_of(unsafe { BorrowedFd::borrow_raw(fd) }).ok())
                .flatten();
            self.waiters.notify(Readiness::READABLE);
        }
        self.end_if_unused(caller, names);
    }

    fn end_if_unused(&self, caller: &Caller, mut names: MutexGuard<'_, Names>) {
        if names.descriptors.is_empty() && names.blocked == 0 {
            names.orphan = None;
            drop(names);
            for interest in self.members() {
                interest.endpoint.lock(caller).unwatch(&*interest);
            }
            lock(&self.ready).clear();
        }
    }

    /// Puts all its sockets on the kernel, now and from now on.
    pub(crate) fn expose(&self, caller: &Caller) {
        if !self.exposed.swap(true, SeqCst) {
            self.cancel_wake_up();
            for interest in self.members() {
                let mut locked = interest.endpoint.lock(caller);
                if !interest.is_dormant() {
                    locked.hand_back(EXPOSED);
                }
            }
        }
    }

    /// In a new process, where no thread is waiting.
    pub(crate) fn forget_threads(&self) {
        self.kernel_waiters.store(0, SeqCst);
        self.waiters.forget_threads();
        lock(&self.names).blocked = 0;
        self.inherited.store(true, SeqCst);
    }

    fn members(&self) -> Vec<Arc<Interest>> {
        lock(&self.interests).values().cloned().collect()
    }
}
