//! The read and recv families.

use std::ffi::{c_int, c_uint, c_void};
use std::time::Instant;

use libc::{iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};
use xlio_socket::call_directly;

use super::transfer::{
    PLAIN_FLAGS, can_read_vector, can_receive, iovec_of, iovecs, plain, receive, used_name_len,
};
use super::{array_mut, can_write, check_pointers, time_limit};
use crate::real;
use crate::table::{self, Tag};

#[unsafe(no_mangle)]
#[unsafe(link_section = "xlio_hot_text")]
unsafe extern "C" fn read(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
    let call = move || real::read(fd, buffer, len);
    // Reading nothing returns before the kernel looks at the socket.
    if table::tag(fd) != Tag::Socket || len == 0 {
        return call();
    }
    call_directly(fd, call).unwrap_or_else(|| read_socket(fd, buffer, len))
}

/// Not inlined, so that the functions in `xlio_hot_text` fit in a page.
#[inline(never)]
unsafe fn read_socket(fd: c_int, buffer: *mut c_void, len: usize) -> isize {
    let call = || real::read(fd, buffer, len);
    receive(fd, &mut plain(&iovec_of(buffer, len), 1), 0, call).0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn readv(fd: c_int, vector: *const iovec, count: c_int) -> isize {
    read_vector(fd, vector, count, 0, || real::readv(fd, vector, count))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn preadv2(
    fd: c_int,
    vector: *const iovec,
    count: c_int,
    offset: off_t,
    flags: c_int,
) -> isize {
    let call = || real::preadv2(fd, vector, count, offset, flags);
    let flags = if flags & libc::RWF_NOWAIT != 0 {
        libc::MSG_DONTWAIT
    } else {
        0
    };
    if offset == -1 {
        read_vector(fd, vector, count, flags, call)
    } else {
        call()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn preadv64v2(
    fd: c_int,
    vector: *const iovec,
    count: c_int,
    offset: off_t,
    flags: c_int,
) -> isize {
    preadv2(fd, vector, count, offset, flags)
}

#[inline]
unsafe fn read_vector(
    fd: c_int,
    vector: *const iovec,
    count: c_int,
    flags: c_int,
    call: impl FnOnce() -> isize,
) -> isize {
    let mut message = plain(vector, count as usize);
    if table::tag(fd) != Tag::Socket
        || !can_read_vector(vector, count as usize)
        || iovecs(&message).is_none_or(|iovecs| iovecs.iter().all(|iov| iov.iov_len == 0))
    {
        return call();
    }
    receive(fd, &mut message, flags, call).0
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "xlio_hot_text")]
unsafe extern "C" fn recv(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize {
    let call = move || real::recv(fd, buffer, len, flags);
    if table::tag(fd) != Tag::Socket {
        return call();
    }
    if flags & !PLAIN_FLAGS == 0
        && let Some(result) = call_directly(fd, call)
    {
        return result;
    }
    recv_socket(fd, buffer, len, flags)
}

#[inline(never)]
unsafe fn recv_socket(fd: c_int, buffer: *mut c_void, len: usize, flags: c_int) -> isize {
    let call = || real::recv(fd, buffer, len, flags);
    let iov = iovec_of(buffer, len.min(c_int::MAX as usize));
    receive(fd, &mut plain(&iov, 1), flags, call).0
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvfrom(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_len: *mut socklen_t,
) -> isize {
    let call = || real::recvfrom(fd, buffer, len, flags, name, name_len);
    if table::tag(fd) != Tag::Socket {
        return call();
    }
    let iov = iovec_of(buffer, len.min(c_int::MAX as usize));
    let mut message = plain(&iov, 1);
    let named = !name.is_null() && !name_len.is_null();
    if named {
        let are_good =
            can_write(name_len, 1) && can_write(name.cast::<u8>(), used_name_len(*name_len));
        if !check_pointers(fd, are_good) {
            return call();
        }
        (message.msg_name, message.msg_namelen) = (name.cast(), *name_len);
    }
    let (result, filled) = receive(fd, &mut message, flags, call);
    if filled && named {
        *name_len = message.msg_namelen;
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize {
    let call = || real::recvmsg(fd, message, flags);
    if table::tag(fd) != Tag::Socket || message.is_null() {
        let len = call();
        if len >= 0 {
            super::passing::take_rights(fd, &*message, flags);
        }
        return len;
    }
    receive_into(fd, message, flags, call)
}

unsafe fn receive_into(
    fd: c_int,
    message: *mut msghdr,
    flags: c_int,
    call: impl FnOnce() -> isize,
) -> isize {
    if !check_pointers(fd, can_receive(message)) {
        return call();
    }
    let mut copy = *message;
    let (result, filled) = receive(fd, &mut copy, flags, call);
    if filled {
        *message = copy;
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn recvmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> c_int {
    recvmmsg_with(fd, messages, count, flags, timeout, |rest, count, flags| {
        real::recvmmsg(fd, rest, count, flags, timeout)
    })
}

#[inline]
pub(super) unsafe fn recvmmsg_with(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
    call: impl Fn(*mut mmsghdr, c_uint, c_int) -> c_int,
) -> c_int {
    let limit = (table::tag(fd) == Tag::Socket
        && !messages.is_null()
        && check_pointers(fd, can_write(timeout, 1)))
    .then(|| time_limit(timeout))
    .flatten();
    let Some(limit) = limit else {
        return call(messages, count, flags);
    };
    let (start, errno) = (limit.map(|limit| (Instant::now(), limit)), real::errno());
    let mut flags = flags;
    for (done, message) in array_mut(messages, count as usize)
        .iter_mut()
        .map(std::ptr::from_mut)
        .enumerate()
    {
        let (header, mut batch) = (&raw mut (*message).msg_hdr, None);
        let mut rest = || {
            let received = call(message, count - done as c_uint, flags);
            super::transfer::bytes_in(message, *batch.insert(received))
        };
        let len = match check_pointers(fd, can_write(message, 1)) {
            true => receive_into(fd, header, flags & !libc::MSG_WAITFORONE, rest),
            false => rest(),
        };
        if len < 0 && done > 0 {
            real::set_errno(errno);
            return done as c_int;
        } else if len < 0 || batch.is_some() {
            return done as c_int + batch.unwrap_or(-1);
        }
        (*message).msg_len = len as c_uint;
        if flags & libc::MSG_WAITFORONE != 0 {
            flags |= libc::MSG_DONTWAIT;
        }
        // recvmmsg(2): the time is looked at only after each datagram.
        if let Some(left) = start.map(|(start, limit)| limit.saturating_sub(start.elapsed())) {
            *timeout = timespec {
                tv_sec: left.as_secs() as _,
                tv_nsec: left.subsec_nanos().into(),
            };
            if left.is_zero() {
                return done as c_int + 1;
            }
        }
    }
    count as c_int
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __read_chk(fd: c_int, buffer: *mut c_void, len: usize, room: usize) -> isize {
    if len > room {
        real::__chk_fail()
    } else {
        read(fd, buffer, len)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __recv_chk(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    room: usize,
    flags: c_int,
) -> isize {
    if len > room {
        real::__chk_fail()
    } else {
        recv(fd, buffer, len, flags)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __recvfrom_chk(
    fd: c_int,
    buffer: *mut c_void,
    len: usize,
    room: usize,
    flags: c_int,
    name: *mut sockaddr,
    name_len: *mut socklen_t,
) -> isize {
    if len > room {
        real::__chk_fail()
    } else {
        recvfrom(fd, buffer, len, flags, name, name_len)
    }
}
