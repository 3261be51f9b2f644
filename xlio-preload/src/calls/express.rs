//! A first try at a send or a receive that leaves cancellation on, since it never waits for long.

use std::ffi::c_int;
use std::io::IoSlice;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::iovec;
use xlio_socket::{Caller, Errno};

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

#[inline(always)]
fn attempt<T>(task: impl FnOnce(&mut Caller) -> Option<T>) -> Option<T> {
    if CLOSED.load(Ordering::Relaxed) || inside::may_be_stranger() {
        return None;
    }
    real::pthread_testcancel();
    let _shield = Shield::against_signals()?;
    let mut caller = Caller::enter();
    if CLOSED.load(Ordering::SeqCst) {
        return None;
    }
    let errno = real::errno();
    let result = task(&mut caller);
    real::set_errno(errno);
    result
}

#[inline(always)]
pub(super) unsafe fn send(fd: RawFd, piece: &iovec, flags: c_int) -> Option<Result<usize, Errno>> {
    let data = &mut [IoSlice::new(array(piece.iov_base.cast(), piece.iov_len))];
    attempt(|caller| caller.send_at_once((fd, || table::socket(fd)), data, flags))
}

#[inline(always)]
pub(super) unsafe fn receive(
    fd: RawFd,
    piece: &iovec,
    flags: c_int,
) -> Option<Result<usize, Errno>> {
    let buffer = array_mut(piece.iov_base.cast(), piece.iov_len);
    attempt(|caller| caller.recv_at_once((fd, || table::socket(fd)), buffer, flags))
}
