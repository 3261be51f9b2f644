//! The C library's names.
//!
//! Each function here has its namesake's contract, which is what makes its use of the program's
//! pointers and descriptors sound.

#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "whole bodies rest on the C caller's contract"
)]

mod aliases;
mod asynchronous;
mod control;
mod creating;
mod descriptors;
mod epoll;
mod exec;
mod fast_path;
mod files;
pub(crate) mod fork;
mod liburing;
mod loading;
mod locks;
pub(crate) mod lookup;
mod open;
pub(crate) mod passing;
mod poll;
mod privileges;
pub(crate) mod process;
mod receive;
mod select;
mod signal;
mod stdio;
mod syscall;
mod transfer;
mod transmit;

use std::os::fd::RawFd;
use std::time::Duration;

use xlio_socket::Reason;

use crate::arguments::{array, array_mut, can_read, can_read_mask, can_write};
use crate::inside::Inside;
use crate::table::{self, Entry, Tag};

/// Leaves a socket, or all in an epoll set, to the kernel for good.
fn hand_back_permanently(fd: RawFd, reason: Reason) {
    if !matches!(table::tag(fd), Tag::Socket | Tag::Epoll) {
        return;
    }
    let Some(inside) = Inside::enter_anyway() else {
        return;
    };
    match (table::get(fd), crate::process::is_vfork_child()) {
        (Some(Entry::Socket(endpoint)), false) => {
            // A server that accelerates nothing need not pay for a board.
            if reason != crate::fork::LISTENS {
                inside.runtime.open_board();
            }
            endpoint.lock(&inside).hand_back(reason)
        }
        (Some(Entry::Socket(endpoint)), true) => {
            crate::fork::hand_back_in_parent(&inside, &endpoint, reason)
        }
        (Some(Entry::Epoll(set)), false) => set.expose(&inside),
        _ => {}
    }
}

/// Passes on whether a call's pointers `are_good`. If not, it leaves the socket to the kernel, whose
/// errors and their order are then Linux's own.
#[inline]
fn check_pointers(fd: RawFd, are_good: bool) -> bool {
    if !are_good {
        std::hint::cold_path();
        hand_back_permanently(fd, Reason::BadPointer);
    }
    are_good
}

/// Defines functions that leave the socket in their first argument to the kernel, and then go on in
/// the C library with every argument as it was.
macro_rules! surrendering {
    ($reason:expr; $($name:ident)*) => {$(
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            crate::arch::after_hook!($name::hook)
        }

        mod $name {
            pub(super) extern "C" fn hook(fd: libc::c_int) -> *mut libc::c_void {
                crate::calls::hand_back_permanently(fd, $reason);
                crate::real::cells::$name.address()
            }
        }
    )*};
}
use surrendering;

/// A limit in milliseconds, where a negative one is none.
fn milliseconds(timeout: i32) -> Option<Duration> {
    u64::try_from(timeout).ok().map(Duration::from_millis)
}

/// The outer `None` is a value that the kernel refuses.
unsafe fn time_limit(timeout: *const libc::timespec) -> Option<Option<Duration>> {
    can_read(timeout, 1).then_some(())?;
    let Some(time) = timeout.as_ref() else {
        return Some(None);
    };
    let nanos = u32::try_from(time.tv_nsec)
        .ok()
        .filter(|&nanos| nanos < 1_000_000_000)?;
    Some(Some(Duration::new(time.tv_sec.try_into().ok()?, nanos)))
}
