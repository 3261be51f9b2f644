//! Calls that make descriptors which are not ours.
//!
//! A program can close a socket without us, by an inline system call or through io_uring. Its entry
//! must leave the table before the number names another file, or that file's bytes would go to the
//! socket's peer.

use std::ffi::c_int;
use std::os::fd::RawFd;

use super::descriptors::new_descriptor;
use crate::real::cells;

/// Takes the result of a call that has stored two new descriptors if it returns 0.
pub(super) unsafe fn new_pair(result: c_int, pair: *const [RawFd; 2]) -> c_int {
    if result == 0 {
        _ = pair.read_unaligned().map(new_descriptor);
    }
    result
}

macro_rules! returning_a_descriptor {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(a: usize, b: usize, c: usize, d: usize) -> c_int {
            new_descriptor(cells::$name.call([a, b, c, d, 0]))
        }
    )*};
}

returning_a_descriptor! {
    open open64 __open __open64 __open_2 __open64_2 openat openat64 __openat_2 __openat64_2
    creat creat64 open_by_handle_at shm_open memfd_create pidfd_getfd
    mkstemp mkstemp64 mkstemps mkstemps64 mkostemp mkostemp64 mkostemps mkostemps64
    eventfd timerfd_create inotify_init inotify_init1 fanotify_init posix_openpt getpt signalfd
}

macro_rules! storing_a_pair {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(pair: *mut [RawFd; 2], flags: usize) -> c_int {
            new_pair(cells::$name.call([pair as usize, flags, 0, 0, 0]), pair)
        }
    )*};
}

storing_a_pair!(pipe __pipe pipe2);

#[unsafe(no_mangle)]
unsafe extern "C" fn socketpair(
    domain: usize,
    kind: usize,
    protocol: usize,
    pair: *mut [RawFd; 2],
) -> c_int {
    new_pair(
        cells::socketpair.call([domain, kind, protocol, pair as usize, 0]),
        pair,
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn openpty(
    master: *mut RawFd,
    slave: *mut RawFd,
    name: usize,
    modes: usize,
    size: usize,
) -> c_int {
    let result = cells::openpty.call([master as usize, slave as usize, name, modes, size]);
    if result == 0 {
        _ = [*master, *slave].map(new_descriptor);
    }
    result
}
