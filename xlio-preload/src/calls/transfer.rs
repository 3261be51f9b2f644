//! What all the sends and receives have in common.

use std::ffi::{c_int, c_void};
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::RawFd;
use std::sync::Arc;

use libc::{iovec, msghdr};
use smallvec::SmallVec;
use xlio_socket::{Endpoint, Errno, Incoming, Outcome, Outgoing, Received, Transport};

use super::fast_path::{self, Attempt, SlowPath};
use super::{array, array_mut, can_read, can_write};
use crate::inside::{Inside, outside};
use crate::real::{self, fail};
use crate::table;

/// The flags that a [direct call](xlio_socket::call_directly) may have.
pub(super) const PLAIN_FLAGS: c_int = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;

/// A message with no name and no control data.
#[inline]
pub(super) fn plain(vector: *const iovec, count: usize) -> msghdr {
    let null = std::ptr::null_mut();
    msghdr {
        msg_name: null,
        msg_namelen: 0,
        msg_iov: vector.cast_mut(),
        msg_iovlen: count,
        msg_control: null,
        msg_controllen: 0,
        msg_flags: 0,
    }
}

#[inline]
pub(super) fn iovec_of(start: *const c_void, len: usize) -> iovec {
    iovec {
        iov_base: start.cast_mut(),
        iov_len: len,
    }
}

/// Whether an array of iovecs can be read. One that is too long is never looked at.
#[inline]
pub(super) fn can_read_vector(vector: *const iovec, count: usize) -> bool {
    count > libc::UIO_MAXIOV as usize || can_read(vector, count)
}

/// The part of an address's buffer that is used.
#[inline]
pub(super) fn used_name_len(len: libc::socklen_t) -> usize {
    (len as usize).min(size_of::<libc::sockaddr_storage>())
}

/// Whether all of a message but its payload can be read. The data paths look at that.
#[inline]
pub(super) unsafe fn can_send(message: *const msghdr) -> bool {
    can_read(message, 1)
        && message.as_ref().is_none_or(|it| {
            can_read_vector(it.msg_iov, it.msg_iovlen)
                && can_read(it.msg_name.cast::<u8>(), used_name_len(it.msg_namelen))
                && can_read(it.msg_control.cast::<u8>(), it.msg_controllen)
        })
}

/// The same for a message that is to be filled in.
#[inline]
pub(super) unsafe fn can_receive(message: *mut msghdr) -> bool {
    /// More than all the control messages that we write.
    const CONTROL: usize = 1024;
    can_write(message, 1)
        && message.as_ref().is_none_or(|it| {
            can_read_vector(it.msg_iov, it.msg_iovlen)
                && can_write(it.msg_name.cast::<u8>(), used_name_len(it.msg_namelen))
                && can_write(it.msg_control.cast::<u8>(), it.msg_controllen.min(CONTROL))
        })
}

/// The message's iovecs, or `None` if the kernel would refuse them without looking at the socket.
#[inline]
pub(super) unsafe fn iovecs<'a>(message: &msghdr) -> Option<&'a [iovec]> {
    let count = message.msg_iovlen;
    let iovecs = (count <= libc::UIO_MAXIOV as usize && (count == 0 || !message.msg_iov.is_null()))
        .then(|| array(message.msg_iov, count))?;
    let sound = |iov: &iovec| iov.iov_len <= isize::MAX as usize;
    (iovecs.iter().all(sound) && message.msg_namelen <= c_int::MAX as u32).then_some(iovecs)
}

/// The bytes in the `count` messages that `sendmmsg` or `recvmmsg` transferred, or its failure.
pub(super) unsafe fn bytes_in(messages: *const libc::mmsghdr, count: c_int) -> isize {
    usize::try_from(count).map_or(-1, |count| {
        (array(messages, count)
            .iter()
            .map(|message| message.msg_len as isize))
        .sum()
    })
}

/// Runs `attempt` until it ends the call. `kernel` is told how much was transferred before its turn.
#[inline]
pub(super) fn run(
    fd: RawFd,
    attempt: impl FnMut(&Inside, &Arc<Endpoint>) -> Outcome<usize>,
    kernel: impl FnOnce(usize) -> isize,
) -> isize {
    resume(fd, SlowPath::default(), attempt, kernel)
}

#[inline]
fn resume(
    fd: RawFd,
    SlowPath {
        mut guard,
        mut begun,
    }: SlowPath,
    mut attempt: impl FnMut(&Inside, &Arc<Endpoint>) -> Outcome<usize>,
    kernel: impl FnOnce(usize) -> isize,
) -> isize {
    if guard.is_none() {
        real::pthread_testcancel();
    }
    loop {
        let has_begun = begun.is_some();
        let find = |inside| {
            let known = begun.take().map(|(_, endpoint)| endpoint);
            Some((known.or_else(|| table::socket(fd))?, inside))
        };
        let Some((endpoint, inside)) = guard
            .take()
            .map_or_else(Inside::enter, Inside::with_guard)
            .and_then(find)
        else {
            return kernel(0);
        };
        let outcome = attempt(&inside, &endpoint);
        if has_begun {
            endpoint.lock(&inside).end_call();
        }
        drop(endpoint);
        match outcome {
            Outcome::Done(Ok(len)) => return len as isize,
            Outcome::Done(Err(errno)) => {
                drop(inside);
                return fail(errno.raw_os_error());
            }
            Outcome::Interrupted { restartable } => {
                if !(inside.leave_interrupted() && restartable) {
                    return fail(libc::EINTR);
                }
            }
            Outcome::Kernel { done, call } => {
                return outside(inside, call, |call| call.counted(kernel(done)));
            }
        }
    }
}

/// `sendmsg` on a socket in the table. `kernel` makes the program's own call.
#[inline(always)]
pub(super) unsafe fn send(
    fd: RawFd,
    message: &msghdr,
    flags: c_int,
    kernel: impl FnOnce() -> isize,
) -> isize {
    let iov = only_iovec(message).filter(|_| message.msg_controllen == 0);
    let name = array(message.msg_name.cast(), message.msg_namelen as usize);
    match fast_path::send(fd, iov, name, flags) {
        Attempt::Done(sent @ 0..) => sent,
        Attempt::Done(negated) => {
            let errno = -negated as c_int;
            if errno == libc::EPIPE && flags & libc::MSG_NOSIGNAL == 0 {
                libc::raise(libc::SIGPIPE);
            }
            fail(errno)
        }
        Attempt::Kernel(call) => fast_path::on_kernel(call, kernel),
        Attempt::Unfinished(slow_path) => send_slow_path(fd, slow_path, message, flags, kernel),
    }
}

/// The message's one iovec, if it is a sound one.
#[inline(always)]
unsafe fn only_iovec<'a>(message: &msghdr) -> Option<&'a iovec> {
    match iovecs(message)? {
        [iov] if !iov.iov_base.is_null() => Some(iov),
        _ => None,
    }
}

#[inline(never)]
unsafe fn send_slow_path(
    fd: RawFd,
    slow_path: SlowPath,
    message: &msghdr,
    flags: c_int,
    kernel: impl FnOnce() -> isize,
) -> isize {
    let begun = slow_path.begun.as_ref().map_or(0, |&(sent, _)| sent);
    let Some(iovecs) = iovecs(message) else {
        return kernel();
    };
    if iovecs
        .iter()
        .any(|iov| iov.iov_base.is_null() && iov.iov_len != 0)
    {
        return fail(libc::EFAULT);
    }
    let attempt = |inside: &Inside, endpoint: &Arc<Endpoint>| {
        let mut data: SmallVec<[_; 8]> = iovecs
            .iter()
            .map(|iov| IoSlice::new(array(iov.iov_base.cast(), iov.iov_len)))
            .collect();
        let name = array(message.msg_name.cast(), message.msg_namelen as usize);
        let control = array(message.msg_control.cast(), message.msg_controllen);
        let outcome = endpoint.send_rest(
            inside,
            &mut Outgoing {
                data: &mut data,
                name,
                control,
                flags,
            },
            begun,
        );
        let broken = matches!(outcome, Outcome::Done(Err(Errno::PIPE)));
        if broken && flags & libc::MSG_NOSIGNAL == 0 && endpoint.transport() == Transport::Tcp {
            libc::raise(libc::SIGPIPE);
        }
        outcome
    };
    resume(fd, slow_path, attempt, |_| kernel())
}

/// `recvmsg` on a socket in the table. `kernel` makes the program's own call.
///
/// Also says whether we filled the message in, as the kernel has not.
#[inline(always)]
pub(super) unsafe fn receive(
    fd: RawFd,
    message: &mut msghdr,
    flags: c_int,
    kernel: impl FnOnce() -> isize,
) -> (isize, bool) {
    let mut received = Received::default();
    match fast_path::receive(fd, only_iovec(message), message, flags, &mut received) {
        Attempt::Done(len @ 0..) => {
            fill_in(message, &received);
            (len, true)
        }
        Attempt::Kernel(call) => (fast_path::on_kernel(call, kernel), false),
        Attempt::Done(negated) => (fail(-negated as c_int), false),
        Attempt::Unfinished(slow_path) => receive_slow_path(fd, slow_path, message, flags, kernel),
    }
}

#[inline]
fn fill_in(message: &mut msghdr, received: &Received) {
    if !message.msg_name.is_null() {
        message.msg_namelen = received.name_len as _;
    }
    (message.msg_controllen, message.msg_flags) = (received.control_len, received.flags);
}

#[inline(never)]
unsafe fn receive_slow_path(
    fd: RawFd,
    slow_path: SlowPath,
    message: &mut msghdr,
    flags: c_int,
    kernel: impl FnOnce() -> isize,
) -> (isize, bool) {
    let Some(iovecs) = iovecs(message) else {
        return (kernel(), false);
    };
    // TCP can discard data with no buffer, and with a bad one the kernel has its own order of errors.
    if iovecs
        .iter()
        .any(|iov| iov.iov_base.is_null() && iov.iov_len != 0)
    {
        super::hand_back_permanently(
            fd,
            xlio_socket::Reason::permanent("it was read with a null buffer"),
        );
        return (kernel(), false);
    }
    let mut filled = false;
    let attempt = |inside: &Inside, endpoint: &Arc<Endpoint>| {
        let mut data: SmallVec<[_; 8]> = iovecs
            .iter()
            .map(|iov| IoSliceMut::new(array_mut(iov.iov_base.cast(), iov.iov_len)))
            .collect();
        let name = array_mut(message.msg_name.cast(), message.msg_namelen as usize);
        let control = array_mut(message.msg_control.cast(), message.msg_controllen);
        match endpoint.recv(
            inside,
            &mut Incoming {
                data: &mut data,
                name,
                control,
                flags,
            },
        ) {
            Outcome::Done(result) => Outcome::Done(result.map(|received| {
                fill_in(message, &received);
                filled = true;
                received.len
            })),
            Outcome::Interrupted { restartable } => Outcome::Interrupted { restartable },
            Outcome::Kernel { done, call } => Outcome::Kernel { done, call },
        }
    };
    let result = resume(fd, slow_path, attempt, |_| kernel());
    (result, filled)
}
