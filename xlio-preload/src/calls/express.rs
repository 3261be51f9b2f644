//! A first try at the commonest calls, which leaves cancellation on, since it never waits for long.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::iovec;
use xlio_socket::{AtOnce, Caller, Endpoint, Errno, KernelCall, Watcher};

use super::{array, array_mut};
use crate::inside::{self, Inside};
use crate::signals::SignalGuard;
use crate::{real, table};

/// The program cancels threads, which could then be unwound with our locks held.
static CLOSED: AtomicBool = AtomicBool::new(false);

/// Call before the first cancellation.
pub(super) fn close(inside: &Inside) {
    static EMPTY: AtomicBool = AtomicBool::new(false);
    CLOSED.store(true, Ordering::SeqCst);
    if !EMPTY.load(Ordering::Acquire) {
        inside.await_others();
        EMPTY.store(true, Ordering::Release);
    }
}

/// What the full path takes over from a try that did not end the call.
#[derive(Default)]
pub(super) struct Handover {
    pub(super) guard: Option<SignalGuard>,
    /// The bytes that were sent, and the socket that they went to, whatever has its number now.
    pub(super) begun: Option<(usize, Arc<Endpoint>)>,
}

/// What a first try leaves to do.
pub(super) enum Tried {
    Done(Result<usize, Errno>),
    Kernel(KernelCall),
    Unfinished(Handover),
}

/// The signal guard outlasts the gate, and may be handed on.
#[inline(always)]
fn briefly<T>(task: impl FnOnce(&mut Caller) -> Option<T>) -> (Option<T>, Option<SignalGuard>) {
    let Some(guard) = SignalGuard::against_signals() else {
        return (None, None);
    };
    let (errno, mut caller) = (real::errno(), Caller::enter());
    let result = (!CLOSED.load(Ordering::SeqCst)).then(|| task(&mut caller));
    real::set_errno(errno);
    (result.flatten(), Some(guard))
}

#[inline(always)]
fn is_open() -> bool {
    !CLOSED.load(Ordering::Relaxed) && !inside::may_be_vfork_child()
}

#[inline(always)]
fn attempt(task: impl FnOnce(&mut Caller) -> Option<AtOnce>) -> Tried {
    if !is_open() {
        return Tried::Unfinished(Handover::default());
    }
    real::pthread_testcancel();
    let (result, guard) = briefly(task);
    let begun = match result {
        Some(AtOnce::Done(result)) => return Tried::Done(result),
        Some(AtOnce::Kernel(call)) => return Tried::Kernel(call),
        Some(AtOnce::Part(sent, endpoint)) => Some((sent, endpoint)),
        None => None,
    };
    Tried::Unfinished(Handover { guard, begun })
}

/// Makes the program's own call, with handlers and cancellation free to act.
#[inline]
pub(super) fn on_kernel(call: KernelCall, kernel: impl FnOnce() -> isize) -> isize {
    let mut call = ManuallyDrop::new(Some(call));
    let (result, errno) = (kernel(), real::errno());
    call.iter().for_each(|call| _ = call.counted(result));
    if briefly(|_| call.take().map(drop)).0.is_none()
        && let Some(_inside) = Inside::enter_anyway()
    {
        call.take();
    }
    real::set_errno(errno);
    result
}

#[inline(always)]
pub(super) unsafe fn send(fd: RawFd, piece: Option<&iovec>, flags: c_int) -> Tried {
    let Some(piece) = piece else {
        return Tried::Unfinished(Handover::default());
    };
    let bytes = array(piece.iov_base.cast(), piece.iov_len);
    attempt(|caller| caller.send_at_once((fd, || table::socket(fd)), bytes, flags))
}

#[inline(always)]
pub(super) unsafe fn receive(fd: RawFd, piece: Option<&iovec>, flags: c_int) -> Tried {
    let Some(piece) = piece else {
        return Tried::Unfinished(Handover::default());
    };
    let buffer = array_mut(piece.iov_base.cast(), piece.iov_len);
    attempt(|caller| caller.recv_at_once((fd, || table::socket(fd)), buffer, flags))
}

/// Whether `change` took one of an accelerated connection's watchers.
#[inline]
pub(super) fn change_watcher(fd: RawFd, change: impl Fn(&dyn Watcher) -> bool) -> bool {
    let task =
        |caller: &mut Caller| Some(caller.change_watcher((fd, || table::socket(fd)), change));
    is_open() && briefly(task).0 == Some(true)
}
