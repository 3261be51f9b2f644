//! Socket options, `fcntl` and `ioctl`.

use std::ffi::{c_int, c_ulong, c_void};
use std::time::SystemTime;

use libc::socklen_t;
use xlio_socket::{Queue, Reason};

use super::{
    array, array_mut, can_read, can_write, check_pointers, descriptors, hand_back_permanently,
    locks,
};
use crate::real::{self, check, fail, finish};
use crate::table::with_socket;
use crate::table::{self, Tag};

// From linux/sockios.h.
const SIOCGSTAMP: c_ulong = 0x8906;
const SIOCGSTAMPNS: c_ulong = 0x8907;

/// We look at no more of an option's value than this.
const MAX_OPTION: usize = 1024;

#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> c_int {
    let plausible = !value.is_null()
        && len <= c_int::MAX as socklen_t
        && check_pointers(
            fd,
            can_read(value.cast::<u8>(), MAX_OPTION.min(len as usize)),
        );
    let ours = plausible.then(|| {
        with_socket(fd, |inside, endpoint| {
            endpoint
                .lock(inside)
                .set_option(level, name, array(value.cast(), len as usize))
        })
    });
    match ours.flatten() {
        Some(result) => finish(result.map(|()| 0).map_err(|errno| errno.raw_os_error())),
        None => real::setsockopt(fd, level, name, value, len),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut socklen_t,
) -> c_int {
    if crate::api::table::look_up(fd, (level, name), value, len) {
        return 0;
    }
    if table::tag(fd) == Tag::Socket
        && can_write(len, 1)
        && let Some(len) = len
            .as_mut()
            .filter(|len| !value.is_null() && **len <= c_int::MAX as socklen_t)
        && check_pointers(
            fd,
            can_write(value.cast::<u8>(), MAX_OPTION.min(*len as usize)),
        )
        && let Some(Some(answer)) = with_socket(fd, |inside, endpoint| {
            endpoint
                .lock(inside)
                .get_option(level, name, array_mut(value.cast(), *len as usize))
        })
    {
        let written = answer.map(|written| *len = written as socklen_t);
        return finish(written.map(|()| 0).map_err(|errno| errno.raw_os_error()));
    }
    real::getsockopt(fd, level, name, value, len)
}

/// The third argument is variadic in C, and on our two architectures passed like any other.
#[unsafe(no_mangle)]
unsafe extern "C" fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int {
    fcntl_with(fd, command, argument, |argument| {
        real::fcntl(fd, command, argument)
    })
}

#[inline]
pub(super) unsafe fn fcntl_with(
    fd: c_int,
    command: c_int,
    argument: usize,
    call_with: impl Fn(usize) -> c_int + Copy,
) -> c_int {
    let call = || call_with(argument);
    match (table::tag(fd), command) {
        (_, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC) => descriptors::duplicate(fd, call),
        (Tag::Private, _) if !crate::signals::are_deferred() => fail(libc::EBADF),
        (Tag::Socket, libc::F_SETFL) => change_flags(fd, call),
        _ if locks::is_lock(command) && locks::may_meet_ours(fd) => {
            locks::apart_from_ours(command, argument as *mut libc::flock, call_with)
        }
        _ => call(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fcntl64(fd: c_int, command: c_int, argument: usize) -> c_int {
    fcntl(fd, command, argument)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ioctl(fd: c_int, request: c_ulong, argument: usize) -> c_int {
    ioctl_with(fd, request, argument, || real::ioctl(fd, request, argument))
}

#[inline]
pub(super) unsafe fn ioctl_with(
    fd: c_int,
    request: c_ulong,
    argument: usize,
    call: impl Fn() -> c_int + Copy,
) -> c_int {
    // The kernel takes only the low half, and callers that pass an `int` leave the rest to chance.
    let queue = match request & 0xffff_ffff {
        request @ (SIOCGSTAMP | SIOCGSTAMPNS) => {
            return last_timestamp(fd, request, argument, call);
        }
        _ if table::tag(fd) != Tag::Socket => return call(),
        libc::FIONBIO => return set_nonblocking(fd, argument as *const c_int, call),
        libc::FIOASYNC => return change_flags(fd, call),
        libc::FIONREAD => Queue::Unread,
        libc::TIOCOUTQ => Queue::Unacknowledged,
        libc::SIOCOUTQNSD => Queue::Unsent,
        _ => return call(),
    };
    match with_socket(fd, |inside, endpoint| endpoint.lock(inside).queued(queue)).flatten() {
        Some(len) if argument != 0 && can_write(argument as *mut c_int, 1) => {
            (argument as *mut c_int).write_unaligned(len as c_int);
            0
        }
        _ => call(),
    }
}

/// Linux gives the present time for a datagram that it did not stamp, and `ENOENT` only before the first.
unsafe fn last_timestamp(
    fd: c_int,
    request: c_ulong,
    argument: usize,
    call: impl Fn() -> c_int,
) -> c_int {
    hand_back_permanently(
        fd,
        Reason::permanent("it asks for SIOCGSTAMP; use SO_TIMESTAMPNS instead"),
    );
    let result = call();
    let has_received = || {
        with_socket(fd, |inside, endpoint| {
            endpoint.lock(inside).has_received_datagrams()
        })
    };
    if result == 0 || real::errno() != libc::ENOENT || argument == 0 || has_received() != Some(true)
    {
        return result;
    }
    if !can_write(argument as *mut [u64; 2], 1) {
        return fail(libc::EFAULT);
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let fraction = if request == SIOCGSTAMP {
        now.subsec_micros()
    } else {
        now.subsec_nanos()
    };
    // A `timeval` or a `timespec`.
    (argument as *mut [u64; 2]).write_unaligned([now.as_secs(), fraction.into()]);
    0
}

unsafe fn set_nonblocking(fd: c_int, value: *const c_int, call: impl Fn() -> c_int) -> c_int {
    // The kernel has read the value if the call succeeds.
    let change = || check(call()).map(|_| value.read_unaligned() != 0);
    with_socket(fd, |inside, endpoint| {
        endpoint.lock(inside).set_nonblocking(change).map(|()| 0)
    })
    .map_or_else(&call, finish)
}

fn change_flags(fd: c_int, call: impl Fn() -> c_int) -> c_int {
    with_socket(fd, |inside, endpoint| {
        endpoint.lock(inside).change_flags(|| check(call()))
    })
    .map_or_else(&call, finish)
}
