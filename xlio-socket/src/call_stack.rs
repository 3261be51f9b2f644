//! A stack of our own for the deep calls: adoption, hand-back and the host's policy.
//!
//! They run on the program's threads, which may have only 16 KiB, as may its coroutines.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect, munmap};

/// Only the pages that are touched take memory.
const LEN: usize = 512 << 10;
/// The lowest bytes, which fault. As large as any architecture's page.
const GUARD: usize = 64 << 10;

/// Stacks that have been used, since mapping one costs more than a hand-back. A thread often adopts
/// one connection while housekeeping closes another.
static SPARES: [AtomicPtr<c_void>; 2] = [const { AtomicPtr::new(null_mut()) }; _];

thread_local! {
    static IS_SWITCHED: Cell<bool> = const { Cell::new(false) };
}

/// A mapping of `LEN` bytes that nothing else uses.
struct CallStack(*mut c_void);

impl CallStack {
    fn take() -> Option<Self> {
        let mut spares = SPARES.iter().map(|spare| spare.swap(null_mut(), AcqRel));
        if let Some(spare) = spares.find(|spare| !spare.is_null()) {
            return Some(Self(spare));
        }
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::STACK,
        );
        // SAFETY: a new mapping replaces nothing, and the guard is part of it.
        unsafe {
            let start = mmap_anonymous(null_mut(), LEN, access, flags).ok()?;
            let _ = mprotect(start, GUARD, MprotectFlags::empty());
            Some(Self(start))
        }
    }
}

impl Drop for CallStack {
    fn drop(&mut self) {
        let keeps = |spare: &AtomicPtr<_>| {
            spare
                .compare_exchange(null_mut(), self.0, AcqRel, Relaxed)
                .is_ok()
        };
        if !SPARES.iter().any(keeps) {
            // SAFETY: the stack is ours, and nothing runs on it.
            let _ = unsafe { munmap(self.0, LEN) };
        }
    }
}

/// Runs `task` with plenty of stack, unless memory has run out. A panic in it aborts.
#[inline(never)]
pub(crate) fn on_large_stack<T>(task: impl FnOnce() -> T) -> T {
    /// Keeps the task's frame out of its caller's, which is on the small stack.
    #[inline(never)]
    fn call<T>(task: impl FnOnce() -> T) -> T {
        task()
    }

    let Some(stack) = (!IS_SWITCHED.get()).then(CallStack::take).flatten() else {
        return call(task);
    };
    IS_SWITCHED.set(true);
    // SAFETY: the mapping is aligned and ours alone until the task returns. No unwinding leaves it, since
    // `psm` calls it through `extern "C"`.
    let result = unsafe { psm::on_stack(stack.0.cast(), LEN, || call(task)) };
    IS_SWITCHED.set(false);
    result
}
