//! Installing signal handlers, blocking signals, and starting and cancelling threads.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};

use libc::{sighandler_t, sigset_t};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use xlio_socket::Thread;

use crate::inside::Inside;
use crate::signals::{CANCELLATION, are_deferred, exchange, rewrap};
use crate::{masks, real};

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

#[unsafe(no_mangle)]
unsafe extern "C" fn sigprocmask(how: c_int, set: *const sigset_t, before: *mut sigset_t) -> c_int {
    masks::exchange(how, set, before, real::sigprocmask)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_sigmask(
    how: c_int,
    set: *const sigset_t,
    before: *mut sigset_t,
) -> c_int {
    // The library's own calls mean what they say.
    match are_deferred() {
        true => real::pthread_sigmask(how, set, before),
        false => masks::exchange(how, set, before, real::pthread_sigmask),
    }
}

/// A thread's start routine and its argument.
#[repr(C)]
struct Start(usize, usize);

/// The thread's mask comes from its creator or from the attributes.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut libc::pthread_t,
    attributes: *const c_void,
    routine: usize,
    argument: usize,
) -> c_int {
    let create = |routine, argument| real::pthread_create(thread, attributes, routine, argument);
    create_thread(Start(routine, argument), attributes, create).unwrap_or(libc::EAGAIN)
}

/// glibc's does not go through `pthread_create`'s public name.
#[unsafe(no_mangle)]
unsafe extern "C" fn thrd_create(
    thread: *mut libc::pthread_t,
    routine: usize,
    argument: usize,
) -> c_int {
    const THRD_NOMEM: c_int = 3;
    let create = |routine, argument| real::thrd_create(thread, routine, argument);
    create_thread(Start(routine, argument), null(), create).unwrap_or(THRD_NOMEM)
}

/// Gives what `create` returns, which is 0 if the thread has started. `None` if there is no memory.
unsafe fn create_thread(
    start: Start,
    attributes: *const c_void,
    create: impl FnOnce(usize, usize) -> c_int,
) -> Option<c_int> {
    let may_block_faults =
        masks::caught() != 0 && !are_deferred() && (masks::has_note() || has_own_mask(attributes));
    if !may_block_faults {
        return Some(create(start.0, start.1));
    }
    // Not `malloc`: glibc reserves an arena of 64 MiB for a thread at its first `free`.
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let mapped = mmap_anonymous(null_mut(), size_of::<Start>(), access, MapFlags::PRIVATE).ok()?;
    mapped.cast::<Start>().write(start);
    let error = masks::as_set(|| create(start_thread as *const () as usize, mapped as usize));
    if error != 0 {
        let _ = munmap(mapped, size_of::<Start>());
    }
    Some(error)
}

unsafe fn has_own_mask(attributes: *const c_void) -> bool {
    !attributes.is_null()
        && real::pthread_attr_getsigmask_np(attributes, &mut std::mem::zeroed()) == 0
}

#[unsafe(naked)]
unsafe extern "C" fn start_thread() {
    crate::arch::call_returned!(before_thread)
}

unsafe extern "C" fn before_thread(mapped: *mut Start) -> Start {
    masks::unblock_inherited();
    let start = mapped.read();
    let _ = munmap(mapped.cast(), size_of::<Start>());
    start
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
