//! The write and send families.

use std::ffi::{c_int, c_uint, c_void};

use libc::{iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t};
use xlio_socket::call_directly;

use super::transfer::{self, PLAIN_FLAGS, can_read_vector, can_send, iovec_of, iovecs, plain};
use super::{can_read, can_write, check_pointers, passing};
use crate::real;
use crate::table::{self, Tag};

#[unsafe(no_mangle)]
#[unsafe(link_section = "xlio_hot_text")]
unsafe extern "C" fn write(fd: c_int, buffer: *const c_void, len: usize) -> isize {
    let call = move || real::write(fd, buffer, len);
    if table::tag(fd) != Tag::Socket {
        return call();
    }
    call_directly(fd, call).unwrap_or_else(|| write_socket(fd, buffer, len))
}

/// Not inlined, so that the functions in `xlio_hot_text` fit in a page.
#[inline(never)]
unsafe fn write_socket(fd: c_int, buffer: *const c_void, len: usize) -> isize {
    let call = || real::write(fd, buffer, len);
    transfer::send(fd, &plain(&iovec_of(buffer, len), 1), 0, call)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn writev(fd: c_int, vector: *const iovec, count: c_int) -> isize {
    write_vector(fd, vector, count, 0, || real::writev(fd, vector, count))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwritev2(
    fd: c_int,
    vector: *const iovec,
    count: c_int,
    offset: off_t,
    flags: c_int,
) -> isize {
    let call = || real::pwritev2(fd, vector, count, offset, flags);
    let flags = if flags & libc::RWF_NOWAIT != 0 {
        libc::MSG_DONTWAIT
    } else {
        0
    };
    if offset == -1 {
        write_vector(fd, vector, count, flags, call)
    } else {
        call()
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pwritev64v2(
    fd: c_int,
    vector: *const iovec,
    count: c_int,
    offset: off_t,
    flags: c_int,
) -> isize {
    pwritev2(fd, vector, count, offset, flags)
}

#[inline]
unsafe fn write_vector(
    fd: c_int,
    vector: *const iovec,
    count: c_int,
    flags: c_int,
    call: impl FnOnce() -> isize,
) -> isize {
    let message = plain(vector, count as usize);
    // An empty vector returns before the kernel looks at the socket.
    if table::tag(fd) != Tag::Socket
        || !can_read_vector(vector, count as usize)
        || iovecs(&message).is_none_or(|iovecs| iovecs.iter().all(|iov| iov.iov_len == 0))
    {
        return call();
    }
    transfer::send(fd, &message, flags, call)
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "xlio_hot_text")]
unsafe extern "C" fn send(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize {
    let call = move || real::send(fd, buffer, len, flags);
    if table::tag(fd) != Tag::Socket {
        return call();
    }
    if flags & !PLAIN_FLAGS == 0
        && let Some(result) = call_directly(fd, call)
    {
        return result;
    }
    send_socket(fd, buffer, len, flags)
}

#[inline(never)]
unsafe fn send_socket(fd: c_int, buffer: *const c_void, len: usize, flags: c_int) -> isize {
    let call = || real::send(fd, buffer, len, flags);
    let iov = iovec_of(buffer, len.min(c_int::MAX as usize));
    transfer::send(fd, &plain(&iov, 1), flags, call)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendto(
    fd: c_int,
    buffer: *const c_void,
    len: usize,
    flags: c_int,
    name: *const sockaddr,
    name_len: socklen_t,
) -> isize {
    let call = || real::sendto(fd, buffer, len, flags, name, name_len);
    if table::tag(fd) != Tag::Socket
        || (!name.is_null() && name_len as usize > size_of::<libc::sockaddr_storage>())
        || !can_read(name.cast::<u8>(), name_len as usize)
    {
        return call();
    }
    let iov = iovec_of(buffer, len.min(c_int::MAX as usize));
    let name_len = if name.is_null() { 0 } else { name_len };
    transfer::send(
        fd,
        &msghdr {
            msg_name: name.cast_mut().cast(),
            msg_namelen: name_len,
            ..plain(&iov, 1)
        },
        flags,
        call,
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    sendmsg_with(fd, message, flags, || real::sendmsg(fd, message, flags))
}

#[inline]
pub(super) unsafe fn sendmsg_with(
    fd: c_int,
    message: *const msghdr,
    flags: c_int,
    call: impl FnOnce() -> isize,
) -> isize {
    // The kernel refuses it before it looks at the socket.
    if !can_send(message) {
        return call();
    }
    match message.as_ref() {
        Some(message) if table::tag(fd) == Tag::Socket => transfer::send(fd, message, flags, call),
        Some(message) => passing::sending(fd, message, call),
        None => call(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmmsg(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
) -> c_int {
    sendmmsg_with(fd, messages, count, flags, |rest, count| {
        real::sendmmsg(fd, rest, count, flags)
    })
}

#[inline]
pub(super) unsafe fn sendmmsg_with(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    call: impl Fn(*mut mmsghdr, c_uint) -> c_int,
) -> c_int {
    let most = (count as usize).min(libc::UIO_MAXIOV as usize);
    let headers = (0..most).map(|index| messages.wrapping_add(index).cast::<msghdr>());
    // The kernel stops at the first that it cannot read.
    let readable = headers.take_while(|&header| !messages.is_null() && can_send(header));
    if table::tag(fd) != Tag::Socket {
        readable.for_each(|header| passing::give_rights(fd, &*header));
        return call(messages, count);
    }
    if most == 0
        || messages.is_null()
        || !check_pointers(fd, readable.count() == most && can_write(messages, most))
    {
        return call(messages, count);
    }
    let (count, errno) = (most, real::errno());
    for done in 0..count {
        let (message, mut batch) = (messages.add(done), None);
        let header = (*message).msg_hdr;
        let len = transfer::send(fd, &header, flags, || {
            transfer::bytes_in(
                message,
                *batch.insert(call(message, (count - done) as c_uint)),
            )
        });
        if len < 0 && done > 0 {
            real::set_errno(errno);
            return done as c_int;
        } else if len < 0 || batch.is_some() {
            return done as c_int + batch.unwrap_or(-1);
        }
        (*message).msg_len = len as c_uint;
        if (len as usize)
            < iovecs(&header)
                .unwrap_or_default()
                .iter()
                .map(|iov| iov.iov_len)
                .sum()
        {
            return done as c_int + 1;
        }
    }
    count as c_int
}
