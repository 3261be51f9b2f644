//! The endpoints that a thread used last, so that finding one again takes no lock and no count.

use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use xlio_socket::{Caller, Endpoint, Locked};

use crate::signals::SignalGuard;
use crate::table;

const SLOTS: usize = 64;

/// An entry outlives its descriptor, so it is checked at each use.
struct Recent([Option<(RawFd, Arc<Endpoint>)>; SLOTS]);

impl Recent {
    /// The calling thread's. It stays with the thread's record, and so is never freed.
    #[inline(always)]
    fn of<'a>(caller: &Caller, _only_one: &'a mut SignalGuard) -> &'a mut Self {
        let data = &caller.thread().frontend_data;
        if data.load(Relaxed).is_null() {
            data.store(Self::allocate().cast(), Relaxed);
        }
        // SAFETY: only this function stores a pointer there, and only the record's thread follows it.
        // A thread has one guard at most, which the result borrows.
        unsafe { &mut *data.load(Relaxed).cast() }
    }

    #[cold]
    fn allocate() -> *mut Self {
        Box::into_raw(Box::new(Self([const { None }; SLOTS])))
    }
}

/// Runs `task` on the socket that `fd` names, which it may unlock and lock again.
#[inline(always)]
pub(crate) fn with_socket<T>(
    caller: &Caller,
    guard: &mut SignalGuard,
    fd: RawFd,
    task: impl for<'a> FnOnce(&'a Arc<Endpoint>, Locked<'a>) -> Option<T>,
) -> Option<T> {
    let slot = &mut Recent::of(caller, guard).0[fd as usize % SLOTS];
    let endpoint = match slot {
        Some((known, endpoint)) if *known == fd && !endpoint.is_kernel_only() => &*endpoint,
        _ => &slot.insert((fd, table::socket(fd)?)).1,
    };
    // One that has been closed since, or is on the kernel for good, no longer comes this way.
    let (result, is_current) = match endpoint.lock_descriptor(caller, fd) {
        Some(socket) => (task(endpoint, socket), !endpoint.is_kernel_only()),
        None => (None, false),
    };
    if !is_current {
        *slot = None;
    }
    result
}
