//! Entries in the kernel's set whose events are for us, and never reach the program as they are.
//!
//! One wakes the threads that wait in the kernel alone, so that a socket can leave it. The others are
//! the one-shot entries of UDP sockets, which are ready in two places and must yet fire only once.

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use rustix::event::{EventfdFlags, eventfd};
use xlio_host::PrivateFd;
use xlio_host::sync::lock;
use xlio_socket::{Caller, Place, Readiness};

use super::Set;
use super::direct::is_in_direct_wait;
use super::own_data::{DESCRIPTOR, is_own, own_event};
use crate::real::{self, check};

/// Stands for the wake-up, since no socket with this number is followed.
const WAKE_UP: RawFd = 0;
/// A thread that was cancelled in its wait counts as a waiter for good, and cannot be woken.
const MAX_WAKE_UPS: u32 = 10_000;

/// An eventfd that is always writable.
static ALWAYS_READY: Mutex<Option<PrivateFd>> = Mutex::new(None);

impl Set {
    /// `epoll_ctl` on the kernel's set.
    pub(super) fn tell_kernel(
        &self,
        operation: c_int,
        fd: RawFd,
        mut event: epoll_event,
    ) -> Result<c_int, c_int> {
        // SAFETY: the event is valid.
        let result =
            check(unsafe { real::epoll_ctl(self.descriptor(), operation, fd, &raw mut event) });
        super::reset_kernel_backoffs();
        result
    }

    /// Wakes one of the threads that wait in the kernel alone, if there are any. Whoever gets the event
    /// wakes the next.
    pub(super) fn wake_kernel_waiter(&self) {
        if self.kernel_waiters.load(SeqCst) == 0 && !is_in_direct_wait() {
            return self.wake_ups.store(0, Relaxed);
        }
        if self.wake_ups.load(Relaxed) >= MAX_WAKE_UPS || self.exposed.load(SeqCst) {
            return;
        }
        self.wake_ups.fetch_add(1, Relaxed);
        let mut ready = lock(&ALWAYS_READY);
        if ready.is_none() {
            *ready =
                (eventfd(0, EventfdFlags::CLOEXEC).ok()).and_then(|fd| PrivateFd::copy_of(fd).ok());
        }
        if let Some(fd) = ready.as_ref().map(|it| it.as_fd().as_raw_fd()) {
            let event = own_event((libc::EPOLLOUT | libc::EPOLLONESHOT) as u32, WAKE_UP);
            let _ = (self.tell_kernel(EPOLL_CTL_MOD, fd, event))
                .or_else(|_| self.tell_kernel(EPOLL_CTL_ADD, fd, event));
        }
    }

    /// Before someone waits on the set who would not know the event.
    pub(super) fn cancel_wake_up(&self) {
        if let Some(ready) = &*lock(&ALWAYS_READY) {
            let _ = self.tell_kernel(
                EPOLL_CTL_DEL,
                ready.as_fd().as_raw_fd(),
                own_event(0, WAKE_UP),
            );
        }
    }

    /// Replaces or drops our own among the kernel's events, and says how many are left.
    #[inline]
    pub(super) fn take_own_events(&self, caller: &Caller, events: &mut [epoll_event]) -> usize {
        let mut count = 0;
        for index in 0..events.len() {
            let event = match events[index] {
                event if is_own(&event) => self.translate(caller, event),
                event => Some(event),
            };
            if let Some(event) = event {
                events[count] = event;
                count += 1;
            }
        }
        count
    }

    #[cold]
    fn translate(&self, caller: &Caller, event: epoll_event) -> Option<epoll_event> {
        let fd = (event.u64 & DESCRIPTOR) as RawFd;
        if fd == WAKE_UP {
            self.wake_kernel_waiter();
            return None;
        }
        let interest = lock(&self.interests).get(&fd)?.clone();
        let mut locked = interest.endpoint.lock(caller);
        // After a hand-back the kernel has the program's entry, which fires by itself.
        let readiness = (locked.place() == Place::Both).then(|| locked.readiness())?;
        let (event, _) = interest.fire(readiness | Readiness::from_bits_truncate(event.events))?;
        Some(event)
    }
}
