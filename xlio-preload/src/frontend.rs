//! The preloaded library's [`Frontend`].

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use xlio_host::sync::lock;
use xlio_socket::{Caller, Frontend, Reason, Role, Runtime};

use crate::signals::{self, SignalGuard};
use crate::{fork, inline_calls, log, process, rules, unseen};

/// How often housekeeping looks whether the program has a thread left.
const THREAD_CHECK: Duration = Duration::from_millis(500);

pub(crate) struct Preload;

impl Frontend for Preload {
    fn allows(&self, role: Role, first: SocketAddr, second: Option<SocketAddr>) -> Option<bool> {
        rules::verdict(role, first, second)
    }

    fn check_adoption(&self, waits_unseen: bool) -> Result<(), Reason> {
        inline_calls::check()?;
        unseen::check(waits_unseen)
    }

    fn makes_direct_calls(&self) -> bool {
        process::has_one_thread()
    }

    fn change_log(&self, level: Option<&str>, details: Option<u32>) {
        log::change(level, details);
    }

    fn thread_started(&self) {
        // All of its calls are our own.
        std::mem::forget(SignalGuard::raise());
    }

    fn housekeeping(&self, caller: &Caller) -> Option<RawFd> {
        static CHECKED: Mutex<Option<Instant>> = Mutex::new(None);
        let is_due = {
            let mut checked = lock(&CHECKED);
            let is_due = checked
                .take_if(|when| when.elapsed() >= THREAD_CHECK)
                .is_some();
            checked.get_or_insert_with(Instant::now);
            is_due
        };
        if is_due && process::runtime().is_some_and(has_only_our_threads) {
            caller.outside(|| {
                signals::stop_deferring();
                // SAFETY: no other thread is left to race with.
                unsafe { libc::exit(0) }
            })
        }
        fork::answer_recalls(caller)
    }
}

/// After `pthread_exit` in `main`, a process lives until its last thread ends.
///
/// This opens nothing: the lowest free descriptor is the program's to count on.
fn has_only_our_threads(runtime: &Runtime) -> bool {
    // The directory has a link for each thread, the dead first one too, and two more. A process whose
    // first thread is dead has no program.
    std::fs::metadata("/proc/self/task")
        .is_ok_and(|tasks| tasks.nlink() == 3 + runtime.thread_count() as u64)
        && std::fs::read_link("/proc/self/exe")
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}
