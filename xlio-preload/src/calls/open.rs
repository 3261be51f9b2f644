//! Making sockets and giving them addresses.

use std::ffi::c_int;
use std::net::Shutdown;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{AF_INET, AF_INET6, sockaddr, socklen_t};
use xlio_host::TakeoverNotice;
use xlio_host::sync::sleep;
use xlio_socket::{Endpoint, Reason, Transport};

use super::descriptors::{new_descriptor, track};
use super::{can_read, hand_back_permanently};
use crate::fork::LISTENS;
use crate::inside::Inside;
use crate::real::{self, finish};
use crate::table::with_socket;
use crate::table::{self, Entry, Tag};

#[unsafe(no_mangle)]
unsafe extern "C" fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int {
    let fd = real::socket(domain, kind, protocol);
    let transport = match (
        domain,
        kind & !(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC),
        protocol,
    ) {
        (AF_INET | AF_INET6, libc::SOCK_STREAM, 0 | libc::IPPROTO_TCP) => Transport::Tcp,
        (AF_INET | AF_INET6, libc::SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => Transport::Udp,
        _ => return new_descriptor(fd),
    };
    track(fd, |inside| {
        let endpoint = Endpoint::new(inside.runtime, inside, fd, transport);
        crate::api::extra::apply_thread_rule(&endpoint, inside);
        Some(Entry::Socket(endpoint))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept(listener: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int {
    accepted(listener, real::accept(listener, name, len))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn accept4(
    listener: c_int,
    name: *mut sockaddr,
    len: *mut socklen_t,
    flags: c_int,
) -> c_int {
    accepted(listener, real::accept4(listener, name, len, flags))
}

unsafe fn accepted(listener: RawFd, fd: RawFd) -> RawFd {
    track(fd, |inside| {
        let listener = table::socket(listener);
        // A listener that came through `exec` or a Unix socket is not in the table.
        let (mut domain, mut len) = (AF_INET, size_of::<c_int>() as socklen_t);
        if listener.is_none() {
            real::getsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_DOMAIN,
                (&raw mut domain).cast(),
                &raw mut len,
            );
        }
        matches!(domain, AF_INET | AF_INET6).then(|| {
            Entry::Socket(Endpoint::accepted(
                inside.runtime,
                inside,
                fd,
                listener.as_ref(),
            ))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bind(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int {
    addressed(fd, take_port(fd, || real::bind(fd, name, len)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn connect(fd: c_int, name: *const sockaddr, len: socklen_t) -> c_int {
    if table::tag(fd) == Tag::Socket
        && len >= 2
        && !name.is_null()
        && can_read(name.cast::<u16>(), 1)
        && c_int::from(name.cast::<u16>().read_unaligned()) == libc::AF_UNSPEC
    {
        with_socket(fd, |inside, endpoint| {
            endpoint
                .lock(inside)
                .hand_back(Reason::transient("it was disconnected"))
        });
    }
    addressed(fd, real::connect(fd, name, len))
}

/// Makes a call that needs a port, and again if a hand-back may have been in its way: one of this process's,
/// or the keeper's for a process that has died.
fn take_port(fd: RawFd, call: impl Fn() -> c_int) -> c_int {
    /// While a keeper is at work, about every second try fails.
    const TRIES: u32 = 100;
    const PAUSE: Duration = Duration::from_millis(1);
    let result = real::check(call());
    let again = |inside: &Inside, _: &_| {
        for _ in 1..TRIES {
            let is_in_takeover = TakeoverNotice::is_posted();
            match inside.runtime.between_moves(inside, || real::check(call())) {
                Err(libc::EADDRINUSE) if is_in_takeover => inside.outside(|| sleep(PAUSE)),
                result => return result,
            }
        }
        real::check(call())
    };
    let again = (result == Err(libc::EADDRINUSE)).then(|| with_socket(fd, again));
    real::finish(again.flatten().unwrap_or(result))
}

fn addressed(fd: RawFd, result: c_int) -> c_int {
    if result == 0 && table::tag(fd) == Tag::Socket {
        with_socket(fd, |inside, endpoint| {
            endpoint.lock(inside).addresses_changed()
        });
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getpeername(fd: c_int, name: *mut sockaddr, len: *mut socklen_t) -> c_int {
    match with_socket(fd, |inside, endpoint| endpoint.lock(inside).has_ended()) {
        Some(true) => real::fail(libc::ENOTCONN),
        _ => real::getpeername(fd, name, len),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn listen(fd: c_int, backlog: c_int) -> c_int {
    let result = take_port(fd, || real::listen(fd, backlog));
    if result == 0 {
        hand_back_permanently(fd, LISTENS);
    }
    result
}

#[unsafe(no_mangle)]
unsafe extern "C" fn shutdown(fd: c_int, how: c_int) -> c_int {
    let direction = match how {
        libc::SHUT_RD => Shutdown::Read,
        libc::SHUT_WR => Shutdown::Write,
        libc::SHUT_RDWR => Shutdown::Both,
        _ => return real::shutdown(fd, how),
    };
    match with_socket(fd, |inside, endpoint| {
        endpoint.lock(inside).shutdown(direction)
    })
    .flatten()
    {
        Some(result) => finish(result.map(|()| 0).map_err(|errno| errno.raw_os_error())),
        None => real::shutdown(fd, how),
    }
}
