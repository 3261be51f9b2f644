//! Signal masks, in which [`faults`] are blocked only as far as the program can tell.
//!
//! Linux kills a thread that faults with the signal blocked, and worker threads often block every signal.
//! So where the program blocks those two, we unblock them again and make a note. The note holds only while
//! the signals that were blocked with them still are, since `siglongjmp` and others change the mask unseen.
//! Where no signal was blocked with them, nothing would show such a change, so they stay truly blocked.

use std::cell::Cell;
use std::ffi::c_int;

use libc::{SIG_BLOCK, SIG_UNBLOCK, sigset_t};

use crate::{faults, process, real};

/// A signal in one of the kernel's masks, which is the start of the C library's.
pub(crate) const fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// Those that no program can block. glibc keeps 32 and 33 for itself.
const UNBLOCKABLE: u64 = bit(libc::SIGKILL) | bit(libc::SIGSTOP) | bit(32) | bit(33);

#[derive(Clone, Copy)]
struct Note {
    /// What the program takes to be blocked, and is not.
    faults: u64,
    /// What was blocked with them.
    others: u64,
}

thread_local! {
    static NOTE: Cell<Note> = const { Cell::new(Note { faults: 0, others: 0 }) };
}

/// The signals that the library keeps unblocked.
pub(crate) fn caught() -> u64 {
    let signals = faults::SIGNALS.into_iter();
    (signals.filter(|&it| faults::is_caught(it)).map(bit)).sum()
}

/// Notes `faults` as blocked together with `mask`, if that has other signals. Returns what it has noted.
fn note(faults: u64, mask: u64) -> u64 {
    let others = mask & !(caught() | UNBLOCKABLE);
    let faults = if others == 0 { 0 } else { faults };
    NOTE.set(Note { faults, others });
    faults
}

/// What the program takes to be blocked besides the thread's true `mask`.
pub(crate) fn seemingly_blocked(mask: u64) -> u64 {
    let Note { faults, others } = NOTE.get();
    if mask & others == others { faults } else { 0 }
}

/// Changes the true mask, and returns the one before.
pub(crate) fn change(how: c_int, mask: u64) -> u64 {
    let mut before = 0u64;
    let (new, old) = (&raw const mask as usize, &raw mut before as usize);
    // SAFETY: both masks are valid, and of the kernel's size.
    unsafe { real::syscall(libc::SYS_rt_sigprocmask, how as usize, new, old, 8, 0, 0) };
    before
}

/// The program's `pthread_sigmask` or `sigprocmask`.
///
/// # Safety
/// The arguments are valid for `next`.
pub(crate) unsafe fn exchange(
    how: c_int,
    set: *const sigset_t,
    before: *mut sigset_t,
    next: unsafe fn(c_int, *const sigset_t, *mut sigset_t) -> c_int,
) -> c_int {
    // SAFETY: glibc reads `set` too, and the kernel has written `before` by the time that we do.
    unsafe {
        let (given, mut own) = (set.cast::<u64>().as_ref().copied(), std::mem::zeroed());
        if NOTE.get().faults == 0 && given.unwrap_or(0) & caught() == 0 {
            return next(how, set, before);
        }
        let before = if before.is_null() {
            &raw mut own
        } else {
            before
        };
        let result = next(how, set, before);
        if result != 0 {
            return result;
        }
        let old = before.cast::<u64>().read();
        let seemed = old | seemingly_blocked(old);
        before.cast::<u64>().write(seemed);
        let apply = |mask: u64| match (given, how) {
            (None, _) => mask,
            (Some(given), SIG_BLOCK) => mask | given,
            (Some(given), SIG_UNBLOCK) => mask & !given,
            (Some(given), _) => given,
        };
        // One that was truly blocked, as it is in its own handler, stays so.
        let faults = apply(seemed) & caught() & !old;
        let new = apply(old);
        let blocked_with = match seemed == old {
            true => new & !old,
            false => new & NOTE.get().others,
        };
        // A `vfork` child would overwrite its parent's note.
        let noted = match process::is_vfork_child() {
            true => 0,
            false => note(faults, blocked_with),
        };
        if new & noted != 0 {
            change(SIG_UNBLOCK, noted);
        } else if faults & !noted & !new != 0 {
            change(SIG_BLOCK, faults);
        }
        0
    }
}

/// As a thread or a program starts, with the mask that it has inherited.
pub(crate) fn unblock_inherited() {
    let mask = change(SIG_BLOCK, 0);
    if note(mask & caught(), mask) != 0 {
        change(SIG_UNBLOCK, caught());
    }
}

/// Whether the calling thread may have a signal that only seems blocked.
pub(crate) fn has_note() -> bool {
    NOTE.get().faults != 0
}

/// Runs a call that passes the mask on, with the mask that the program has set.
pub(crate) fn as_set<T>(call: impl FnOnce() -> T) -> T {
    if !has_note() {
        return call();
    }
    let mask = change(SIG_BLOCK, 0);
    let faults = seemingly_blocked(mask) & !mask;
    change(SIG_BLOCK, faults);
    let result = call();
    change(SIG_UNBLOCK, faults);
    result
}

/// Truly blocks one that seemed so, as it must be to stay pending.
pub(crate) fn block(signal: c_int) {
    change(SIG_BLOCK, bit(signal));
    NOTE.set(Note {
        faults: NOTE.get().faults & !bit(signal),
        ..NOTE.get()
    });
}

/// Runs the handler of `signal`, for which the program has given this `sa_mask`.
#[inline]
pub(crate) fn during_handler(signal: c_int, mask: u64, handler: impl FnOnce()) {
    let outer = NOTE.get();
    if outer.faults | (mask & caught()) == 0 {
        return handler();
    }
    if mask & caught() != 0 {
        note(outer.faults | mask & caught(), mask | bit(signal));
    }
    handler();
    NOTE.set(outer);
}
