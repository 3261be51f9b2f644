//! A first try at a send or a receive that leaves cancellation on, since it never waits for long.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::iovec;
use xlio_socket::{Caller, Endpoint, Errno, Sent};

use super::{array, array_mut};
use crate::inside::{self, Inside};
use crate::signals::Shield;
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
    pub(super) shield: Option<Shield>,
    /// The bytes that were sent, and the socket that they went to, whatever has its number now.
    pub(super) begun: Option<(usize, Arc<Endpoint>)>,
}

type Tried = Result<Result<usize, Errno>, Handover>;

#[inline(always)]
fn attempt(task: impl FnOnce(&mut Caller) -> Option<Sent>) -> Tried {
    if CLOSED.load(Ordering::Relaxed) || inside::may_be_stranger() {
        return Err(Handover::default());
    }
    real::pthread_testcancel();
    let Some(shield) = Shield::against_signals() else {
        return Err(Handover::default());
    };
    let (mut caller, errno) = (Caller::enter(), real::errno());
    let sent = (!CLOSED.load(Ordering::SeqCst)).then(|| task(&mut caller));
    real::set_errno(errno);
    let begun = match sent.flatten() {
        Some(Sent::Done(result)) => return Ok(result),
        Some(Sent::Part(sent, endpoint)) => Some((sent, endpoint)),
        None => None,
    };
    let shield = Some(shield);
    Err(Handover { shield, begun })
}

#[inline(always)]
pub(super) unsafe fn send(fd: RawFd, piece: Option<&iovec>, flags: c_int) -> Tried {
    let piece = piece.ok_or_else(Handover::default)?;
    let bytes = array(piece.iov_base.cast(), piece.iov_len);
    attempt(|caller| caller.send_at_once((fd, || table::socket(fd)), bytes, flags))
}

#[inline(always)]
pub(super) unsafe fn receive(fd: RawFd, piece: Option<&iovec>, flags: c_int) -> Tried {
    let piece = piece.ok_or_else(Handover::default)?;
    let buffer = array_mut(piece.iov_base.cast(), piece.iov_len);
    attempt(|caller| {
        caller
            .recv_at_once((fd, || table::socket(fd)), buffer, flags)
            .map(Sent::Done)
    })
}
