//! A socket's life: making it, its addresses and options, and moving it between groups.

use std::ffi::{c_int, c_uint, c_void};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use libc::{sockaddr, socklen_t};
use xlio_host::address;
use xlio_socket::Errno;

use super::handles::{Place, PollGroup, Socket, attached};
use super::types::{xlio_poll_group_t, xlio_socket_attr, xlio_socket_t};
use super::{call, library};
use crate::arguments::{array, array_mut};

/// Makes a socket, which takes one descriptor. Errors: EINVAL, EMFILE, ENOMEM.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_create(
    attr: *const xlio_socket_attr,
    sock_out: *mut xlio_socket_t,
) -> c_int {
    call(|| {
        let attr = attr
            .as_ref()
            .filter(|attr| matches!(attr.domain, libc::AF_INET | libc::AF_INET6));
        let (attr, out) = attr.zip(sock_out.as_mut()).ok_or(Errno::INVAL)?;
        PollGroup::of(attr.group)?.with(|state| {
            let id = state.group.socket(attr.domain == libc::AF_INET6)?;
            *out = Socket::create(state, attr.group, id, attr.userdata_sq);
            Ok(0)
        })
    })
}

/// Closes a socket. Completions may still come, and TERMINATED comes last.
///
/// A detached socket is reset and freed at once, with no event. Errors: EINVAL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_destroy(sock: xlio_socket_t) -> c_int {
    call(|| {
        let socket = Socket::of(sock)?;
        if socket.destroyed.swap(true, Relaxed) {
            return Err(Errno::INVAL.into());
        }
        match *socket.place.get() {
            Place::Group(..) => attached(sock, |state, id| state.group.close(id))?,
            Place::Detached(_) => Socket::free(sock),
        }
        Ok(0)
    })
}

/// Changes the value that a socket's callbacks get. `flags` is not used.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_update(
    sock: xlio_socket_t,
    flags: c_uint,
    userdata_sq: usize,
) -> c_int {
    let _ = flags;
    call(|| {
        Socket::of(sock)?.userdata.store(userdata_sq, Relaxed);
        Ok(0)
    })
}

/// As `setsockopt`. An option that the manual does not list gives ENOPROTOOPT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_setsockopt(
    sock: xlio_socket_t,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> c_int {
    let mut value = array(value.cast(), len as usize);
    // Programs written for NVIDIA's library set a small one, and take ENOMEM from a send as fatal.
    let least = (library::memory_limit() / 8).min(c_int::MAX as usize) as c_int;
    let send_buffer =
        address::field(value, 0).map(|it| c_int::from_ne_bytes(it).max(least).to_ne_bytes());
    if let ((libc::SOL_SOCKET, libc::SO_SNDBUF), Some(raised)) = ((level, name), &send_buffer) {
        value = raised;
    }
    call(|| {
        attached(sock, |state, id| {
            state.group.set_option(id, level, name, value)
        })
        .map(|()| 0)
    })
}

unsafe fn get_name(
    sock: xlio_socket_t,
    peer: bool,
    addr: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    call(|| {
        let found = match (&*Socket::of(sock)?.place.get(), peer) {
            (Place::Detached(Some(detached)), true) => detached.peer_addr(),
            (Place::Detached(Some(detached)), false) => detached.local_addr(),
            (_, true) => attached(sock, |state, id| state.group.peer_addr(id)),
            (_, false) => attached(sock, |state, id| state.group.local_addr(id)),
        };
        let found = found?;
        let len = len
            .as_mut()
            .filter(|_| !addr.is_null())
            .ok_or(Errno::FAULT)?;
        *len = address::write(found, array_mut(addr.cast(), *len as usize)) as socklen_t;
        Ok(0)
    })
}

/// As `getsockname`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_getsockname(
    sock: xlio_socket_t,
    addr: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    get_name(sock, false, addr, len)
}

/// As `getpeername`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_getpeername(
    sock: xlio_socket_t,
    addr: *mut sockaddr,
    len: *mut socklen_t,
) -> c_int {
    get_name(sock, true, addr, len)
}

unsafe fn parse(addr: *const sockaddr, len: socklen_t) -> Result<SocketAddr, Errno> {
    address::parse(array(addr.cast(), len as usize)).ok_or(Errno::INVAL)
}

/// As `bind`. An address on an interface that is not accelerated gives ENODEV.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_bind(
    sock: xlio_socket_t,
    addr: *const sockaddr,
    len: socklen_t,
) -> c_int {
    call(|| attached(sock, |state, id| state.group.bind(id, parse(addr, len)?)).map(|()| 0))
}

/// Starts to connect, and returns 0. ESTABLISHED or ERROR follows.
///
/// Errors: EISCONN, EALREADY, ECONNABORTED, ENETUNREACH, ENODEV (its route is not accelerated).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_connect(
    sock: xlio_socket_t,
    addr: *const sockaddr,
    len: socklen_t,
) -> c_int {
    call(|| attached(sock, |state, id| state.group.connect(id, parse(addr, len)?)).map(|()| 0))
}

/// Listens. Errors: ENOTCONN (the group has no accept callback), EINVAL, EADDRINUSE, ENODEV.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_listen(sock: xlio_socket_t) -> c_int {
    call(|| {
        attached(sock, |state, id| {
            state.attr.socket_accept_cb.ok_or(Errno::NOTCONN)?;
            state.group.listen(id).map(|()| 0)
        })
    })
}

/// Takes an established connection out of its group. Attach it soon: it neither sends nor receives.
///
/// Errors: EINVAL, ENOTSUP (a listener), ENOMEM (too much is queued: try later), EMFILE,
/// EPERM (no CAP_NET_ADMIN).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_detach_group(sock: xlio_socket_t) -> c_int {
    call(|| {
        let detached = attached(sock, |state, id| {
            let detached = state.group.detach(id)?;
            state.sockets.remove(&sock);
            Ok(detached)
        })?;
        *Socket::of(sock)?.place.get() = Place::Detached(Some(detached));
        Ok(0)
    })
}

/// Puts a detached connection in a group. It stays detached if that fails.
///
/// Errors: EINVAL (it is in a group), ENOMEM, ENODEV.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_attach_group(
    sock: xlio_socket_t,
    group: xlio_poll_group_t,
) -> c_int {
    call(|| {
        let place = Socket::of(sock)?.place.get();
        PollGroup::of(group)?.with(|state| {
            let Place::Detached(slot) = &mut *place else {
                return Err(Errno::INVAL.into());
            };
            match state.group.attach(slot.take().ok_or(Errno::INVAL)?) {
                Ok(id) => *place = Place::Group(group, id),
                Err(refused) => {
                    *slot = Some(refused.value);
                    return Err(refused.error);
                }
            }
            state.sockets.insert(sock);
            Ok(0)
        })
    })
}
