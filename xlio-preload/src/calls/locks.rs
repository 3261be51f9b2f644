//! The program's record locks on sockets.
//!
//! The library has [locks of its own](crate::holders::Marks) there, at the highest offsets. A lock that
//! reaches "to the end" is made to stop short of them, which preloaded programs cannot tell.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use libc::{flock, off_t};

use super::{can_read, can_write};
use crate::holders::END_OF_PROGRAMS_LOCKS as END;
use crate::real::{self, fail};
use crate::{process, signals};

pub(super) fn is_lock(command: c_int) -> bool {
    use libc::*;
    matches!(
        command,
        F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW
    )
}

/// Also for a socket that we do not follow, such as a standard stream. Unlike fstat(2), this asks no file
/// system. Pipes pass too, which does them no harm.
pub(super) unsafe fn may_meet_ours(fd: c_int) -> bool {
    fd >= 0
        && process::runtime().is_some()
        && !signals::are_deferred()
        && rustix::fs::tell(BorrowedFd::borrow_raw(fd)) == Err(rustix::io::Errno::SPIPE)
}

/// Makes a `call` of `fcntl` with the program's `lock`. A socket's size and position are both 0, so
/// `l_whence` makes no difference.
pub(super) unsafe fn apart_from_ours(
    command: c_int,
    lock: *mut flock,
    call: impl Fn(usize) -> c_int,
) -> c_int {
    let is_query = matches!(command, libc::F_GETLK | libc::F_OFD_GETLK);
    if lock.is_null() || !can_read(lock, 1) || (is_query && !can_write(lock, 1)) {
        return call(lock as usize);
    }
    let asked = lock.read_unaligned();
    let mut cut = asked;
    let last = asked.l_start.checked_add(asked.l_len.max(1) - 1);
    if (0..END).contains(&asked.l_start) && (asked.l_len == 0 || last >= Some(END)) {
        cut.l_len = END - asked.l_start;
    }
    let result = call(&raw mut cut as usize);
    if result == 0 && is_query {
        if c_int::from(cut.l_type) == libc::F_UNLCK {
            cut.l_len = asked.l_len;
        } else if cut.l_start + cut.l_len == END {
            cut.l_len = 0;
        }
        lock.write_unaligned(cut);
    }
    result
}

/// glibc's own does not go through `fcntl`.
#[unsafe(no_mangle)]
unsafe extern "C" fn lockf(fd: c_int, command: c_int, len: off_t) -> c_int {
    let (request, kind) = match command {
        _ if !may_meet_ours(fd) => return real::lockf(fd, command, len),
        libc::F_LOCK => (libc::F_SETLKW, libc::F_WRLCK),
        libc::F_TLOCK => (libc::F_SETLK, libc::F_WRLCK),
        libc::F_ULOCK => (libc::F_SETLK, libc::F_UNLCK),
        libc::F_TEST => (libc::F_GETLK, libc::F_RDLCK),
        _ => return fail(libc::EINVAL),
    };
    let mut lock = flock {
        l_type: kind as _,
        l_whence: libc::SEEK_CUR as _,
        l_start: 0,
        l_len: len,
        l_pid: 0,
    };
    match apart_from_ours(request, &raw mut lock, |lock| {
        real::fcntl(fd, request, lock)
    }) {
        0 if command == libc::F_TEST && c_int::from(lock.l_type) != libc::F_UNLCK => {
            fail(libc::EACCES)
        }
        result => result,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lockf64(fd: c_int, command: c_int, len: off_t) -> c_int {
    lockf(fd, command, len)
}
