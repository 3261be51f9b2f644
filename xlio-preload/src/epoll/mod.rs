//! epoll over sockets in both places.
//!
//! The program's descriptor is a real epoll set, which keeps whatever is on the kernel. A socket's
//! entry leaves it at adoption and returns at hand-back; in between it is reported from here.

mod control;
mod interest;
mod wait;

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use xlio_socket::{Caller, Reason, Watchers, lock};

use interest::Interest;
pub(crate) use wait::wait;

const EXPOSED: Reason = Reason::lasting("its epoll set is itself polled or passed on");

#[derive(Default)]
pub(crate) struct Set {
    descriptors: Mutex<Vec<RawFd>>,
    interests: Mutex<BTreeMap<RawFd, Arc<Interest>>>,
    /// Entries that may have something to report.
    ready: Mutex<VecDeque<Arc<Interest>>>,
    waiters: Watchers,
    /// Entries that are outside the kernel, or about to be. With none, a wait is the kernel's alone.
    outside: AtomicUsize,
    /// Threads in such a wait. No entry may leave the kernel under them.
    kernel_waiters: AtomicUsize,
    /// Someone waits on it in a way that only the kernel can answer.
    exposed: AtomicBool,
    /// Whose events come first takes turns, so that a short array starves neither.
    kernel_first: AtomicBool,
}

impl Set {
    pub(crate) fn duplicated(&self, fd: RawFd) {
        lock(&self.descriptors).push(fd);
    }

    pub(crate) fn closing(&self, caller: &Caller, fd: RawFd) {
        let mut descriptors = lock(&self.descriptors);
        descriptors.retain(|&other| other != fd);
        if descriptors.is_empty() {
            drop(descriptors);
            for interest in self.members() {
                interest.endpoint.lock(caller).unwatch(&*interest);
            }
            lock(&self.ready).clear();
        }
    }

    /// Puts all its sockets on the kernel, now and from now on.
    pub(crate) fn expose(&self, caller: &Caller) {
        if !self.exposed.swap(true, SeqCst) {
            self.members()
                .iter()
                .for_each(|interest| interest.endpoint.lock(caller).hand_back(EXPOSED));
        }
    }

    /// In a new process, where no thread is waiting.
    pub(crate) fn forget_threads(&self) {
        self.kernel_waiters.store(0, SeqCst);
        self.waiters.forget_threads();
    }

    fn members(&self) -> Vec<Arc<Interest>> {
        lock(&self.interests).values().cloned().collect()
    }
}
