//! The span of a call in which we may hold locks and references.
//!
//! Signal handlers and cancellation wait for its end, so `siglongjmp`, unwinding and handlers that
//! call back in never find anything half done.

use std::cell::Cell;
use std::ffi::c_int;
use std::ops::Deref;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use xlio_socket::{Caller, Endpoint, Runtime};

use crate::signals::{self, SignalGuard};
use crate::{real, setup, table};

/// The process whose descriptors the table describes.
static OWNER: AtomicI32 = AtomicI32::new(0);

thread_local! {
    /// A `vfork` child has run on this thread, and may still be doing so.
    static VFORKED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn claim_process() {
    OWNER.store(std::process::id() as i32, Ordering::Relaxed);
}

/// Whether this is a `vfork` child, which shares the table but not the descriptors. A system call.
pub(crate) fn is_vfork_child() -> bool {
    let owner = OWNER.load(Ordering::Relaxed);
    let is_child = owner != 0 && std::process::id() as i32 != owner;
    VFORKED.set(is_child);
    is_child
}

/// Whether [`is_vfork_child`] is worth asking.
#[inline]
pub(crate) fn may_be_vfork_child() -> bool {
    VFORKED.get()
}

pub(crate) fn expect_vfork_child() {
    VFORKED.set(true);
}

/// Fields drop in this order: the gate, then signals and cancellation, then `errno`.
pub(crate) struct Inside {
    pub(crate) runtime: &'static Runtime,
    caller: Caller,
    pub(crate) guard: SignalGuard,
    _restore: Restore,
}

struct Restore {
    errno: c_int,
}

impl Drop for Restore {
    #[inline]
    fn drop(&mut self) {
        real::set_errno(self.errno);
    }
}

impl Inside {
    /// `None` if nothing is accelerated, or if the call is our own or a `vfork` child's.
    #[inline]
    pub(crate) fn enter() -> Option<Self> {
        if may_be_vfork_child() && is_vfork_child() {
            return None;
        }
        Self::enter_anyway()
    }

    /// For a change to the table, which a `vfork` child must not make.
    pub(crate) fn enter_as_owner() -> Option<Self> {
        (setup::runtime().is_some() && !signals::are_deferred() && !is_vfork_child())
            .then(Self::enter_anyway)?
    }

    /// Also in a `vfork` child.
    #[inline]
    pub(crate) fn enter_anyway() -> Option<Self> {
        Self::behind(SignalGuard::against_signals()?)
    }

    /// For a call that began on the express path, so that no signal's interruption is forgotten.
    #[inline]
    pub(crate) fn behind(guard: SignalGuard) -> Option<Self> {
        let runtime = setup::runtime()?;
        let errno = real::errno();
        let guard = guard.against_cancellation_too();
        let caller = Caller::enter();
        caller.thread().set_cancellable(guard.was_cancellable());
        Some(Self {
            runtime,
            guard,
            caller,
            _restore: Restore { errno },
        })
    }

    /// Leaves after a wait was interrupted. The handlers run; says whether the call may restart.
    pub(crate) fn leave_interrupted(mut self) -> bool {
        let restarts = self.guard.interrupted();
        drop(self);
        real::pthread_testcancel();
        restarts
    }
}

impl Deref for Inside {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.caller
    }
}

/// Runs `task` on a socket that is in the table.
#[inline]
pub(crate) fn with_socket<T>(
    fd: RawFd,
    task: impl FnOnce(&Inside, &Arc<Endpoint>) -> T,
) -> Option<T> {
    if !matches!(table::tag(fd), table::Tag::Socket | table::Tag::Pinned) {
        return None;
    }
    let inside = Inside::enter()?;
    let endpoint = table::socket(fd)?;
    Some(task(&inside, &endpoint))
}

/// Makes a call that may block, with handlers and cancellation free to act, and then drops `held`.
#[inline]
pub(crate) fn outside<T, H>(inside: Inside, held: H, call: impl FnOnce(&H) -> T) -> T {
    drop(inside);
    let result = call(&held);
    match Inside::enter_anyway() {
        Some(_inside) => drop(held),
        None => std::mem::forget(held),
    }
    result
}
