//! The span of a call in which we may hold locks and references.
//!
//! Signal handlers and cancellation wait for its end, so `siglongjmp`, unwinding and handlers that
//! call back in never find anything half done.

use std::ffi::c_int;
use std::ops::Deref;

use xlio_socket::{Caller, Runtime};

use crate::process::{self, is_vfork_child, may_be_vfork_child};
use crate::real::{self, SavedErrno, fail, finish};
use crate::signals::{self, CANCELLATION, SignalGuard};

/// Fields drop in this order: the gate, then signals and cancellation, then `errno`.
pub(crate) struct Inside {
    pub(crate) runtime: &'static Runtime,
    caller: Caller,
    pub(crate) guard: SignalGuard,
    _errno: SavedErrno,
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
        (process::runtime().is_some() && !signals::are_deferred() && !is_vfork_child())
            .then(Self::enter_anyway)?
    }

    /// Also in a `vfork` child.
    #[inline]
    pub(crate) fn enter_anyway() -> Option<Self> {
        Self::with_guard(SignalGuard::against_signals()?)
    }

    /// For a call that began on the fast path, so that no signal's interruption is forgotten.
    #[inline]
    pub(crate) fn with_guard(guard: SignalGuard) -> Option<Self> {
        let runtime = process::runtime()?;
        let errno = SavedErrno::new();
        let guard = guard.against_cancellation_too();
        let caller = Caller::enter();
        caller.thread().mask_interrupts(if guard.was_cancellable() {
            0
        } else {
            CANCELLATION
        });
        Some(Self {
            runtime,
            guard,
            caller,
            _errno: errno,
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

/// Ends a wait on many descriptors, which is never restarted.
pub(crate) fn conclude(inside: Inside, result: Result<usize, c_int>) -> c_int {
    if result == Err(libc::EINTR) {
        inside.leave_interrupted();
        return fail(libc::EINTR);
    }
    drop(inside);
    finish(result.map(|count| count as c_int))
}
