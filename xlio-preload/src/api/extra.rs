//! Calls that concern the C library's sockets: rules, threads and counters.

use std::ffi::{CStr, c_char, c_int};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use libc::pthread_t;
use xlio_host::sync::lock;
use xlio_socket::{Caller, Endpoint, Errno, Reason};

use super::call;
use crate::inside::Inside;
use crate::{log, real, rules, table};

/// What each thread's new sockets are to do.
static THREADS: Mutex<Vec<(pthread_t, bool)>> = Mutex::new(Vec::new());
static ANY: AtomicBool = AtomicBool::new(false);

/// Applies `xlio_thread_offload` to a socket that this thread has just made.
#[inline]
pub(crate) fn apply_thread_rule(endpoint: &Arc<Endpoint>, caller: &Caller) {
    if !ANY.load(Ordering::Acquire) {
        return;
    }
    // SAFETY: always safe.
    let this = unsafe { libc::pthread_self() };
    let rule = lock(&THREADS)
        .iter()
        .find(|(thread, _)| *thread == this)
        .copied();
    if let Some((_, offload)) = rule {
        let mut socket = endpoint.lock(caller);
        socket.set_default(offload);
        if !offload {
            socket.hand_back(Reason::permanent(
                "its thread was given xlio_thread_offload(0)",
            ));
        }
    }
}

/// Puts statements of a rule file in front of the acceleration rules. Errors: EINVAL, with the
/// mistake in the log.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_add_conf_rule(rule: *const c_char) -> c_int {
    call(|| {
        let text = rule
            .as_ref()
            .map(|rule| CStr::from_ptr(rule).to_string_lossy());
        rules::add_rules(&text.ok_or(Errno::INVAL)?).map_err(|error| {
            tracing::warn!("{error}");
            Errno::INVAL
        })?;
        Ok(0)
    })
}

/// With 0, the sockets that a thread makes from now on stay on the kernel. Otherwise they are
/// accelerated unless a rule forbids it, whatever the default.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_thread_offload(offload: c_int, thread: pthread_t) -> c_int {
    call(|| {
        let mut threads = lock(&THREADS);
        threads.retain(|(other, _)| *other != thread);
        threads.push((thread, offload != 0));
        ANY.store(true, Ordering::Release);
        Ok(0)
    })
}

/// Logs a socket's path and counters, or with 0 those of all, if the log shows that level (0 to 6).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_dump_fd_stats(fd: c_int, log_level: c_int) -> c_int {
    let Some(inside) = Inside::enter() else {
        return 0;
    };
    let sockets = table::tagged(0).filter(|&(other, _)| fd == 0 || fd == other);
    let mut found = fd == 0;
    for (fd, endpoint) in sockets.filter_map(|(fd, _)| Some((fd, table::socket(fd)?))) {
        log::at(
            log_level,
            format_args!("fd={fd} {}", endpoint.lock(&inside).describe()),
        );
        found = true;
    }
    drop(inside);
    if found { 0 } else { real::fail(libc::EBADF) }
}
