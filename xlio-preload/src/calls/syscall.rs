//! `syscall`, through which programs reach calls that their C library lacks or would make cancellable.
//!
//! What we leave to the kernel goes to the next `syscall`, never to the function of the call's name:
//! another preloaded library may implement that with `syscall`, and we would call each other for ever.

#![allow(non_upper_case_globals, reason = "libc's names")]

use std::ffi::c_long;

use xlio_socket::Reason;

use super::{
    asynchronous, can_read, control, creating, descriptors, epoll, exec, fork,
    hand_back_permanently, poll, privileges, process, receive, select, transmit,
};
use crate::{libuv, real, signals};

const RAW: Reason = Reason::permanent(
    "the program makes raw system calls on it; use the C library's functions, not syscall(2)",
);

/// It knows its caller when that asks for an io_uring.
#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn syscall() {
    crate::arch::with_caller_if!(libc::SYS_io_uring_setup, io_uring_setup, by_number)
}

unsafe extern "C" fn io_uring_setup(caller: usize, entries: usize, parameters: usize) -> c_long {
    if crate::process::runtime().is_some() && !signals::are_deferred() {
        if libuv::asks_for_ring(caller, entries as u32, parameters as _) {
            return real::fail(libc::ENOSYS);
        }
        privileges::give_up(crate::unseen::IO_URING);
    }
    real::syscall(libc::SYS_io_uring_setup, entries, parameters, 0, 0, 0, 0)
}

unsafe extern "C" fn by_number(
    number: c_long,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> c_long {
    use libc::*;
    let call = || real::syscall(number, a, b, c, d, e, f);
    if number == SYS_futex || crate::process::runtime().is_none() || signals::are_deferred() {
        return call();
    }
    let fd = a as c_int;
    let int = || call() as c_int;
    // `sendmmsg` and `recvmmsg` may leave the kernel only the last of their messages.
    let batch = |rest: *mut mmsghdr, count: c_uint, flags: c_int| {
        real::syscall(
            number,
            a,
            rest as usize,
            count as usize,
            flags as usize,
            e,
            f,
        ) as c_int
    };
    let result = match number {
        SYS_close => descriptors::close_with(fd, int),
        SYS_close_range => descriptors::close_range(a as _, b as _, c as _),
        SYS_dup => descriptors::duplicate(fd, int),
        SYS_dup3 => descriptors::dup3_with(fd, b as _, c as _, int),
        SYS_fcntl => control::fcntl_with(fd, b as _, c, |c| {
            real::syscall(number, a, b, c, d, e, f) as c_int
        }),
        SYS_ioctl => control::ioctl_with(fd, b as _, c, int),
        SYS_sendmsg => {
            return transmit::sendmsg_with(fd, b as _, c as _, || call() as isize) as c_long;
        }
        SYS_sendmmsg => transmit::sendmmsg_with(fd, b as _, c as _, d as _, |rest, count| {
            batch(rest, count, d as _)
        }),
        SYS_recvmmsg => receive::recvmmsg_with(fd, b as _, c as _, d as _, e as _, batch),
        SYS_ppoll => poll::ppoll_with(a as _, b as _, c as _, d as _, int),
        SYS_pselect6 if can_read(f as *const usize, 1) => {
            // Its last argument holds the mask's address and size.
            let mask = (f as *const *const sigset_t)
                .as_ref()
                .map_or(std::ptr::null(), |&mask| mask);
            select::pselect_with(fd, b as _, c as _, d as _, e as _, mask, int)
        }
        #[cfg(target_arch = "x86_64")]
        SYS_select => select::select_with(fd, b as _, c as _, d as _, e as _, int),
        SYS_epoll_ctl => epoll::epoll_ctl_with(fd, b as _, c as _, d as _, int),
        SYS_epoll_pwait => epoll::epoll_pwait_with(fd, b as _, c as _, d as _, e as _, int),
        SYS_unshare => privileges::unshare_with(fd, int),
        SYS_setns => privileges::setns_with(b as _, int),
        #[cfg(target_arch = "x86_64")]
        SYS_dup2 => descriptors::duplicate_onto(fd, b as _, int),
        #[cfg(target_arch = "x86_64")]
        SYS_poll => poll::poll_with(a as _, b as _, c as _, int),
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait => epoll::epoll_wait_with(fd, b as _, c as _, d as _, int),
        SYS_openat | SYS_openat2 | SYS_memfd_create | SYS_socket | SYS_accept | SYS_accept4
        | SYS_eventfd2 | SYS_pidfd_getfd => descriptors::new_descriptor(int()),
        #[cfg(target_arch = "x86_64")]
        SYS_open | SYS_creat => descriptors::new_descriptor(int()),
        SYS_pipe2 => creating::new_pair(int(), a as _),
        SYS_socketpair => creating::new_pair(int(), d as _),
        #[cfg(target_arch = "x86_64")]
        SYS_fork => return fork::bare_fork(0, call),
        SYS_clone => return fork::bare_fork(fd, call),
        SYS_clone3 if a != 0 && can_read(a as *const u64, 1) => {
            return fork::bare_fork((a as *const u64).read_unaligned() as c_int, call);
        }
        SYS_execve => return exec::replacing(a as _, c as _, call),
        SYS_execveat => return exec::replacing(b as _, d as _, call),
        SYS_capset | SYS_setuid | SYS_setreuid | SYS_setresuid => {
            return privileges::dropping(call);
        }
        SYS_prlimit64 => privileges::limiting(fd, b as _, c as _, int),
        _ => {
            match number {
                SYS_exit_group => process::exiting(),
                // With no program, or another operation, it only asks what the kernel supports.
                SYS_seccomp if a <= SECCOMP_SET_MODE_FILTER as usize && (c != 0 || a + b == 0) => {
                    privileges::give_up(privileges::SECCOMP)
                }
                SYS_read | SYS_readv | SYS_preadv2 | SYS_recvfrom | SYS_recvmsg | SYS_write
                | SYS_writev | SYS_pwritev2 | SYS_sendto | SYS_shutdown | SYS_connect
                | SYS_setsockopt | SYS_getsockopt | SYS_epoll_pwait2 => {
                    hand_back_permanently(fd, RAW)
                }
                SYS_io_submit => asynchronous::submitting(c as _, b as _),
                SYS_splice => [a, c]
                    .into_iter()
                    .for_each(|fd| hand_back_permanently(fd as c_int, RAW)),
                SYS_sendfile => [a, b]
                    .into_iter()
                    .for_each(|fd| hand_back_permanently(fd as c_int, RAW)),
                _ => {}
            }
            return call();
        }
    };
    result.into()
}
