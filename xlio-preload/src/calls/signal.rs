//! Installing signal handlers, and cancelling threads.

use std::ffi::c_int;

use libc::sighandler_t;
use xlio_socket::Thread;

use crate::inside::Inside;
use crate::real;
use crate::signals::{CANCELLATION, exchange, rewrap};

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    number: c_int,
    action: *const libc::sigaction,
    before: *mut libc::sigaction,
) -> c_int {
    exchange(number, action, before, real::sigaction)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __sigaction(
    number: c_int,
    action: *const libc::sigaction,
    before: *mut libc::sigaction,
) -> c_int {
    exchange(number, action, before, real::__sigaction)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    rewrap(number, || real::signal(number, handler))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bsd_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    signal(number, handler)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ssignal(number: c_int, handler: sighandler_t) -> sighandler_t {
    signal(number, handler)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    rewrap(number, || real::sysv_signal(number, handler))
}

/// What `signal` compiles to in strict ISO C.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(number: c_int, handler: sighandler_t) -> sighandler_t {
    sysv_signal(number, handler)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigset(number: c_int, handler: sighandler_t) -> sighandler_t {
    rewrap(number, || real::sigset(number, handler))
}

/// A thread that waits in user space has cancellation off, and must be told to come out.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_cancel(thread: libc::pthread_t) -> c_int {
    Inside::enter().iter().for_each(super::fast_path::close);
    let result = real::pthread_cancel(thread);
    if let Some(inside) = (result == 0).then(Inside::enter).flatten() {
        Thread::find(&inside, thread).inspect(|thread| thread.interrupt(CANCELLATION));
    }
    result
}
