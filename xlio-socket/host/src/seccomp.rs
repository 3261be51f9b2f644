//! Whether a seccomp filter that the process has inherited would kill it for one of our calls.
//!
//! A process cannot read its own filters, so a child tries the calls and takes the risk.

use std::ffi::c_long;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::process::{DumpableBehavior, set_dumpable_behavior};

use crate::child;

/// Set once a child has made all of our calls under the process's filter, and survived.
static FILTER_IS_HARMLESS: AtomicBool = AtomicBool::new(false);

/// A system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    number: c_long,
    constant: &'static str,
}

macro_rules! calls {
    ($($constant:ident)*) => {
        &[$(Call { number: libc::$constant, constant: stringify!($constant) }),*]
    };
}

/// What the library may call although the program does not. Only rings need the last.
const CALLS: &[Call] = calls! {
    SYS_accept4 SYS_bind SYS_capget SYS_chdir SYS_clock_gettime SYS_clone3
    SYS_close_range SYS_connect SYS_dup3 SYS_epoll_create1 SYS_epoll_ctl
    SYS_eventfd2 SYS_execve SYS_fadvise64 SYS_fallocate SYS_fcntl SYS_fstatfs SYS_ftruncate
    SYS_futex SYS_getdents64 SYS_geteuid SYS_getpeername SYS_getppid SYS_getrandom SYS_getsockname
    SYS_getrusage SYS_getsockopt SYS_gettid SYS_ioctl SYS_listen SYS_madvise
    SYS_membarrier SYS_memfd_create SYS_nanosleep SYS_ppoll SYS_prctl SYS_pread64 SYS_preadv2 SYS_prlimit64
    SYS_readlinkat SYS_recvfrom SYS_recvmmsg SYS_recvmsg SYS_rt_sigprocmask
    SYS_rt_sigqueueinfo SYS_rt_sigtimedwait SYS_rt_tgsigqueueinfo SYS_sched_yield SYS_sendmmsg
    SYS_sendmsg SYS_sendto SYS_setsid SYS_setsockopt SYS_shutdown
    SYS_socket SYS_socketpair SYS_statfs SYS_statx SYS_timerfd_create
    SYS_timerfd_settime SYS_wait4 SYS_bpf
};

impl Call {
    /// As in its manual page, and in systemd's `SystemCallFilter=`.
    pub fn name(self) -> &'static str {
        self.constant.trim_start_matches("SYS_")
    }

    /// Whether same-host connections can do without it.
    pub fn is_only_for_rings(self) -> bool {
        self.number == libc::SYS_bpf
    }
}

/// The first of our calls that would be fatal. Under a filter this forks, so ask while the process is small.
pub fn fatal_call() -> Option<Call> {
    if !has_filter() {
        return None;
    }
    if !any_is_fatal(CALLS) {
        FILTER_IS_HARMLESS.store(true, Relaxed);
        return None;
    }
    // Each death is a line in the audit log, so the usual culprit is ruled out first.
    if let [others @ .., last] = CALLS
        && !any_is_fatal(others)
    {
        return Some(*last);
    }
    let count = (1..=CALLS.len()).collect::<Vec<_>>();
    CALLS
        .get(count.partition_point(|&count| !any_is_fatal(&CALLS[..count])))
        .copied()
}

/// Whether a thread would die of choosing its processors, as under systemd's `SystemCallFilter=~@resources`.
pub fn is_pinning_fatal() -> bool {
    has_filter() && any_is_fatal(calls! { SYS_sched_setaffinity })
}

/// Whether the process would die of making a memory file.
pub fn is_memory_file_fatal() -> bool {
    has_filter() && any_is_fatal(calls! { SYS_memfd_create })
}

/// The calls that the library may make although the program does not.
pub fn needed_calls() -> &'static [Call] {
    CALLS
}

/// Whether bpf(2) is known not to be fatal. This never forks.
pub(crate) fn permits_bpf() -> bool {
    FILTER_IS_HARMLESS.load(Relaxed) || !has_filter()
}

/// Whether open_tree(2) is known not to be fatal. It needs no /proc, and forks once under a filter.
pub(crate) fn permits_open_tree() -> bool {
    static IS_HARMLESS: LazyLock<bool> =
        LazyLock::new(|| try_in_child(calls! { SYS_open_tree }) == Some(0));
    // SAFETY: this option takes no argument.
    unsafe { libc::syscall(libc::SYS_prctl, libc::PR_GET_SECCOMP, 0, 0, 0, 0) == 0 || *IS_HARMLESS }
}

/// Whether kcmp(2) is known not to be fatal. It forks once under a filter.
pub fn permits_kcmp() -> bool {
    static IS_HARMLESS: LazyLock<bool> =
        LazyLock::new(|| try_in_child(calls! { SYS_kcmp }) == Some(0));
    !has_filter() || *IS_HARMLESS
}

/// Whether the thread may have a filter. It reads /proc, since the filter may punish prctl(2).
pub fn has_filter() -> bool {
    let status = std::fs::read("/proc/thread-self/status").unwrap_or_default();
    !(status.split(|&byte| byte == b'\n')).any(|line| line == b"Seccomp:\t0")
}

fn any_is_fatal(calls: &[Call]) -> bool {
    try_in_child(calls).is_some_and(|status| libc::WIFSIGNALED(status))
}

/// The wait status of a child that makes these calls, if one can be started.
fn try_in_child(calls: &[Call]) -> Option<libc::c_int> {
    const INVALID: c_long = -1;
    let try_all = || {
        // Its death is to leave no core file.
        let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
        for call in calls {
            // SAFETY: each call refuses these arguments, or has no use for them.
            unsafe {
                libc::syscall(
                    call.number,
                    INVALID,
                    INVALID,
                    INVALID,
                    INVALID,
                    INVALID,
                    INVALID,
                )
            };
        }
        true
    };
    // SAFETY: the job makes only system calls.
    unsafe { child::run(0, try_all) }
}
