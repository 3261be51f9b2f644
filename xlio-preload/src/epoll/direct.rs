//! Waits that go straight to the kernel, in a process with one thread and nothing accelerated.
//!
//! A server with a process for each connection finds our code and data cold at every call. With one
//! thread, only a signal handler could adopt a socket under the wait, so a flag replaces the locks.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use libc::epoll_event;

use super::own_data::is_own;
use crate::process;

/// An entry has left a kernel's set, so waits may no longer go straight there.
#[unsafe(link_section = "xlio_hot_data")]
static HAVE_ENDED: AtomicBool = AtomicBool::new(false);
#[unsafe(link_section = "xlio_hot_data")]
static IS_WAITING: AtomicBool = AtomicBool::new(false);

pub(super) fn end_direct_waits() {
    HAVE_ENDED.store(true, SeqCst);
}

/// Whether a signal handler has interrupted such a wait, or jumped out of it. It may be about to block.
pub(super) fn is_in_direct_wait() -> bool {
    IS_WAITING.load(SeqCst)
}

#[inline(always)]
fn is_allowed() -> bool {
    !HAVE_ENDED.load(SeqCst) && process::has_one_thread()
}

/// Makes the program's own call, if that is all that the wait needs.
///
/// # Safety
/// `kernel` writes as many `events` as it returns.
#[inline(always)]
pub(crate) unsafe fn wait_directly(
    events: *mut epoll_event,
    kernel: impl Fn() -> c_int,
) -> Option<c_int> {
    if !is_allowed() {
        // A handler may have jumped out of the last direct wait.
        if is_in_direct_wait() {
            IS_WAITING.store(false, SeqCst);
        }
        return None;
    }
    IS_WAITING.store(true, SeqCst);
    let result = if is_allowed() { Some(kernel()) } else { None };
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
