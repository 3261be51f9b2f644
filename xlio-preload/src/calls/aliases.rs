//! glibc's second names for functions that we replace, and its own callers of them.
//!
//! Each goes on under its own name. Another preloaded library may implement `write` with `__write`,
//! and if that led back to `write`, we would call each other for ever.

use std::ffi::{c_int, c_void};

use libc::{FILE, fd_set, nfds_t, pollfd, timeval};
use xlio_socket::Reason;

use super::{descriptors, exec, fork, hand_back_permanently, poll, select, stdio, surrendering};
use crate::real::{self, cells};

const INTERNAL: Reason = Reason::permanent("it is used through one of glibc's internal calls");

surrendering!(super::INTERNAL; __read __write __send __connect __fcntl eventfd_read eventfd_write);

#[unsafe(no_mangle)]
unsafe extern "C" fn backtrace_symbols_fd(addresses: *const *mut c_void, count: c_int, fd: c_int) {
    hand_back_permanently(fd, INTERNAL);
    real::backtrace_symbols_fd(addresses, count, fd)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __backtrace_symbols_fd(
    addresses: *const *mut c_void,
    count: c_int,
    fd: c_int,
) {
    hand_back_permanently(fd, INTERNAL);
    real::__backtrace_symbols_fd(addresses, count, fd)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __close(fd: c_int) -> c_int {
    descriptors::close_with(fd, || cells::__close.call([fd as _, 0, 0, 0, 0]))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __dup2(fd: c_int, target: c_int) -> c_int {
    descriptors::duplicate_onto(fd, target, || {
        cells::__dup2.call([fd as _, target as _, 0, 0, 0])
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __poll(set: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int {
    let arguments = [set as _, count as _, timeout as _, 0, 0];
    poll::poll_with(set, count, timeout, || cells::__poll.call(arguments))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __select(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    let arguments = [count as _, read as _, write as _, except as _, timeout as _];
    select::select_with(count, read, write, except, timeout, || {
        cells::__select.call(arguments)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __clone(
    start: *const c_void,
    stack: *mut c_void,
    flags: c_int,
    argument: *mut c_void,
    parent: usize,
    tls: usize,
    child: usize,
) -> c_int {
    fork::bare_fork(flags, || {
        real::__clone(start, stack, flags, argument, parent, tls, child)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _IO_popen(command: usize, mode: usize) -> *mut FILE {
    exec::before_shell();
    stdio::new_stream(cells::_IO_popen.call([command, mode, 0, 0, 0]))
}
