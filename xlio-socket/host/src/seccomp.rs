//! Whether a seccomp filter that the process has inherited would kill it for one of our calls.
//!
//! A process cannot read its own filters, so a child tries the calls and takes the risk.

use std::ffi::c_long;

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
    SYS_accept4 SYS_bind SYS_capget SYS_chdir SYS_clone3
    SYS_close_range SYS_connect SYS_dup3 SYS_epoll_create1 SYS_epoll_ctl
    SYS_eventfd2 SYS_execve SYS_fcntl SYS_fstatfs SYS_ftruncate
    SYS_futex SYS_geteuid SYS_getpeername SYS_getrandom SYS_getsockname
    SYS_getsockopt SYS_gettid SYS_ioctl SYS_listen SYS_madvise
    SYS_memfd_create SYS_nanosleep SYS_ppoll SYS_prctl SYS_prlimit64
    SYS_readlinkat SYS_recvfrom SYS_recvmmsg SYS_recvmsg SYS_rt_sigprocmask
    SYS_rt_sigtimedwait SYS_rt_tgsigqueueinfo SYS_sched_setaffinity SYS_sched_yield SYS_sendmmsg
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
    let status = std::fs::read("/proc/thread-self/status").unwrap_or_default();
    let has_no_filter = (status.split(|&byte| byte == b'\n')).any(|line| line == b"Seccomp:\t0");
    if has_no_filter || !any_is_fatal(CALLS) {
        return None;
    }
    let count = (1..=CALLS.len()).collect::<Vec<_>>();
    CALLS
        .get(count.partition_point(|&count| !any_is_fatal(&CALLS[..count])))
        .copied()
}

fn any_is_fatal(calls: &[Call]) -> bool {
    const INVALID: c_long = -1;
    // SAFETY: the child has a copy of our memory, and makes only system calls, each with arguments that
    // it refuses or has no use for. It sends no SIGCHLD, so the program never learns of it.
    unsafe {
        let child = libc::syscall(libc::SYS_clone, 0, 0, 0, 0, 0);
        if child == 0 {
            // Its death is to leave no core file, and to run no handler of the program's.
            let all = u64::MAX;
            libc::syscall(
                libc::SYS_rt_sigprocmask,
                libc::SIG_SETMASK,
                &raw const all,
                0,
                size_of::<u64>(),
            );
            libc::syscall(libc::SYS_prctl, libc::PR_SET_DUMPABLE, 0, 0, 0, 0);
            for call in calls {
                libc::syscall(
                    call.number,
                    INVALID,
                    INVALID,
                    INVALID,
                    INVALID,
                    INVALID,
                    INVALID,
                );
            }
            libc::syscall(libc::SYS_exit, 0);
        }
        let mut status = 0;
        while child > 0 && libc::waitpid(child as libc::pid_t, &raw mut status, libc::__WALL) < 0 {
            if std::io::Error::last_os_error().kind() != std::io::ErrorKind::Interrupted {
                break;
            }
        }
        libc::WIFSIGNALED(status)
    }
}
