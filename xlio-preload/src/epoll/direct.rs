//! Waits that go straight to the kernel, in a process with one thread and nothing accelerated.
//!
//! A server with a process for each connection finds our code and data cold at every call. With one
//! thread, only a signal handler could adopt a socket under the wait, so a flag replaces the locks.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, Ordering::SeqCst};

use libc::epoll_event;

use super::own_data::is_own;

/// glibc's `__libc_single_threaded`, or null once waits may no longer go straight to the kernel.
static SINGLE_THREADED: AtomicPtr<AtomicU8> = AtomicPtr::new(std::ptr::null_mut());
static IS_WAITING: AtomicBool = AtomicBool::new(false);

/// At start-up. glibc has the variable from 2.32.
pub(crate) fn allow_direct_waits() {
    // SAFETY: the name is a C string.
    let variable = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr()) };
    SINGLE_THREADED.store(variable.cast(), SeqCst);
}

/// When an entry leaves the kernel's set.
pub(super) fn end_direct_waits() {
    SINGLE_THREADED.store(std::ptr::null_mut(), SeqCst);
}

/// Whether a signal handler has interrupted such a wait, or jumped out of it. It may be about to block.
pub(super) fn is_in_direct_wait() -> bool {
    IS_WAITING.load(SeqCst)
}

#[inline]
fn is_allowed() -> bool {
    // SAFETY: it is null or glibc's byte, which only a process's sole thread ever changes.
    unsafe { SINGLE_THREADED.load(SeqCst).as_ref() }.is_some_and(|it| it.load(SeqCst) != 0)
}

/// Makes the program's own call, if that is all that the wait needs.
///
/// # Safety
/// `kernel` writes as many `events` as it returns.
#[inline]
pub(crate) unsafe fn wait_directly(
    events: *mut epoll_event,
    kernel: impl FnOnce() -> c_int,
) -> Option<c_int> {
    if !is_allowed() {
        // A handler may have jumped out of the last direct wait.
        if is_in_direct_wait() {
            IS_WAITING.store(false, SeqCst);
        }
        return None;
    }
    IS_WAITING.store(true, SeqCst);
    let result = is_allowed().then(kernel);
    IS_WAITING.store(false, SeqCst);
    let count @ 1.. = result? else { return result };
    // SAFETY: the caller's promise.
    let events = unsafe { std::slice::from_raw_parts_mut(events, count as usize) };
    // A handler, or another process that shares the set, may have put events of the library's there.
    let mut kept = 0;
    for index in 0..events.len() {
        events[kept] = events[index];
        kept += usize::from(!is_own(&events[index]));
    }
    (kept > 0).then_some(kept as c_int)
}
