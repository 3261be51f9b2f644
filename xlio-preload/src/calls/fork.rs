//! New processes that keep the program's memory.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::Once;

use xlio_socket::Reason;

use crate::fork::Fork;
use crate::inside::Inside;
use crate::{process, real, table};

thread_local! {
    static IN_PROGRESS: Cell<Option<ManuallyDrop<Fork>>> = const { Cell::new(None) };
    static DAEMONIZING: Cell<bool> = const { Cell::new(false) };
}

/// Handlers also see the forks inside the C library, such as `daemon`'s and `forkpty`'s.
pub(crate) fn install_handlers() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handlers stay loaded.
        unsafe {
            real::__register_atfork(
                Some(prepare),
                Some(in_parent),
                Some(in_child),
                std::ptr::null_mut(),
            )
        };
    });
}

/// What `pthread_atfork` calls. Ours must be first, so that they close the gate only after every
/// other has its locks: a thread that waits at the gate may hold one of those.
#[unsafe(no_mangle)]
unsafe extern "C" fn __register_atfork(
    before: real::Hook,
    parent: real::Hook,
    child: real::Hook,
    owner: *mut c_void,
) -> c_int {
    install_handlers();
    real::__register_atfork(before, parent, child, owner)
}

extern "C" fn prepare() {
    let fork = Inside::enter_as_owner().map(|inside| Fork::prepare(inside, !DAEMONIZING.get()));
    IN_PROGRESS.set(fork.map(ManuallyDrop::new));
}

extern "C" fn in_parent() {
    let errno = real::errno();
    drop(IN_PROGRESS.take().map(ManuallyDrop::into_inner));
    real::set_errno(errno);
}

extern "C" fn in_child() {
    if let Some(fork) = IN_PROGRESS.take().map(ManuallyDrop::into_inner) {
        crate::api::library::disown();
        fork.in_child();
    }
}

/// Its parent exits inside the C library, where we cannot hand anything back.
#[unsafe(no_mangle)]
unsafe extern "C" fn daemon(keep_directory: c_int, keep_streams: c_int) -> c_int {
    let _suspension = Inside::enter_as_owner().map(|inside| {
        inside
            .runtime
            .stand_down(&inside, &Reason::transient("the process is daemonizing"))
    });
    DAEMONIZING.set(true);
    let result = real::daemon(keep_directory, keep_streams);
    DAEMONIZING.set(false);
    result
}

/// Runs a call that makes a process without the handlers. That child accelerates nothing.
pub(super) fn bare_fork<T>(flags: c_int, call: impl FnOnce() -> T) -> T {
    let reason = Reason::permanent("a child made without fork holds it too");
    // A thread shares everything, and a `vfork` child is recognised by its process id.
    let separate = flags & (libc::CLONE_THREAD | libc::CLONE_VFORK) == 0;
    let _suspension = separate
        .then(Inside::enter_as_owner)
        .flatten()
        .map(|inside| {
            let suspension = inside.runtime.stand_down(&inside, &reason);
            table::sockets()
                .for_each(|(_, endpoint)| endpoint.lock(&inside).hand_back(reason.clone()));
            crate::fork::close_recall_pair();
            suspension
        });
    // The child's copy of this thread then checks who it is before it trusts the table.
    process::expect_vfork_child();
    call()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _Fork() -> libc::pid_t {
    bare_fork(0, || real::_Fork())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clone(
    start: *const c_void,
    stack: *mut c_void,
    flags: c_int,
    argument: *mut c_void,
    parent: usize,
    tls: usize,
    child: usize,
) -> c_int {
    bare_fork(flags, || {
        real::clone(start, stack, flags, argument, parent, tls, child)
    })
}
