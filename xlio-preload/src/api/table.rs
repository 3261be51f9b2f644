//! `mellanox/xlio_extra.h`.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{iovec, pthread_t, size_t, sockaddr, socklen_t};

use super::sending::ibv_pd;
use super::types::*;
use super::{buffers, extra, groups, library, sending, sockets};

/// The first field of the table.
pub const XLIO_MAGIC_NUMBER: u64 = 0x4f49_4c58_4144_564e;
/// In `cap_mask`: `add_conf_rule`.
pub const XLIO_EXTRA_API_ADD_CONF_RULE: u64 = 1 << 3;
/// In `cap_mask`: `thread_offload`.
pub const XLIO_EXTRA_API_THREAD_OFFLOAD: u64 = 1 << 4;
/// In `cap_mask`: `dump_fd_stats`.
pub const XLIO_EXTRA_API_DUMP_FD_STATS: u64 = 1 << 11;
/// In `cap_mask`: the rest.
pub const XLIO_EXTRA_API_XLIO_ULTRA: u64 = 1 << 13;

/// The calls of `mellanox/xlio.h`, for a program that is not linked with the library.
#[repr(C, packed)]
#[rustfmt::skip]
pub struct xlio_api_t {
    pub magic: u64,
    pub cap_mask: u64,
    pub add_conf_rule: unsafe extern "C" fn(rule: *const c_char) -> c_int,
    pub thread_offload: unsafe extern "C" fn(offload: c_int, thread: pthread_t) -> c_int,
    pub dump_fd_stats: unsafe extern "C" fn(fd: c_int, log_level: c_int) -> c_int,
    pub xlio_init_ex: unsafe extern "C" fn(attr: *const xlio_init_attr) -> c_int,
    pub xlio_exit: unsafe extern "C" fn() -> c_int,
    pub xlio_poll_group_create: unsafe extern "C" fn(attr: *const xlio_poll_group_attr, group_out: *mut xlio_poll_group_t) -> c_int,
    pub xlio_poll_group_destroy: unsafe extern "C" fn(group: xlio_poll_group_t) -> c_int,
    pub xlio_poll_group_poll: unsafe extern "C" fn(group: xlio_poll_group_t),
    pub xlio_socket_create: unsafe extern "C" fn(attr: *const xlio_socket_attr, sock_out: *mut xlio_socket_t) -> c_int,
    pub xlio_socket_destroy: unsafe extern "C" fn(sock: xlio_socket_t) -> c_int,
    pub xlio_socket_update: unsafe extern "C" fn(sock: xlio_socket_t, flags: c_uint, userdata_sq: usize) -> c_int,
    pub xlio_socket_setsockopt: unsafe extern "C" fn(sock: xlio_socket_t, level: c_int, name: c_int, value: *const c_void, len: socklen_t) -> c_int,
    pub xlio_socket_getsockname: unsafe extern "C" fn(sock: xlio_socket_t, addr: *mut sockaddr, len: *mut socklen_t) -> c_int,
    pub xlio_socket_getpeername: unsafe extern "C" fn(sock: xlio_socket_t, addr: *mut sockaddr, len: *mut socklen_t) -> c_int,
    pub xlio_socket_bind: unsafe extern "C" fn(sock: xlio_socket_t, addr: *const sockaddr, len: socklen_t) -> c_int,
    pub xlio_socket_connect: unsafe extern "C" fn(sock: xlio_socket_t, addr: *const sockaddr, len: socklen_t) -> c_int,
    pub xlio_socket_listen: unsafe extern "C" fn(sock: xlio_socket_t) -> c_int,
    pub xlio_socket_get_pd: unsafe extern "C" fn(sock: xlio_socket_t) -> *mut ibv_pd,
    pub xlio_socket_detach_group: unsafe extern "C" fn(sock: xlio_socket_t) -> c_int,
    pub xlio_socket_attach_group: unsafe extern "C" fn(sock: xlio_socket_t, group: xlio_poll_group_t) -> c_int,
    pub xlio_socket_send: unsafe extern "C" fn(sock: xlio_socket_t, data: *const c_void, len: size_t, attr: *const xlio_socket_send_attr) -> c_int,
    pub xlio_socket_sendv: unsafe extern "C" fn(sock: xlio_socket_t, iov: *const iovec, count: c_uint, attr: *const xlio_socket_send_attr) -> c_int,
    pub xlio_poll_group_flush: unsafe extern "C" fn(group: xlio_poll_group_t),
    pub xlio_socket_flush: unsafe extern "C" fn(sock: xlio_socket_t),
    pub xlio_socket_buf_free: unsafe extern "C" fn(sock: xlio_socket_t, buf: *mut xlio_buf),
    pub xlio_poll_group_buf_free: unsafe extern "C" fn(group: xlio_poll_group_t, buf: *mut xlio_buf),
}

static TABLE: xlio_api_t = xlio_api_t {
    magic: XLIO_MAGIC_NUMBER,
    cap_mask: XLIO_EXTRA_API_ADD_CONF_RULE
        | XLIO_EXTRA_API_THREAD_OFFLOAD
        | XLIO_EXTRA_API_DUMP_FD_STATS
        | XLIO_EXTRA_API_XLIO_ULTRA,
    add_conf_rule: extra::xlio_add_conf_rule,
    thread_offload: extra::xlio_thread_offload,
    dump_fd_stats: extra::xlio_dump_fd_stats,
    xlio_init_ex: library::xlio_init_ex,
    xlio_exit: groups::xlio_exit,
    xlio_poll_group_create: groups::xlio_poll_group_create,
    xlio_poll_group_destroy: groups::xlio_poll_group_destroy,
    xlio_poll_group_poll: groups::xlio_poll_group_poll,
    xlio_socket_create: sockets::xlio_socket_create,
    xlio_socket_destroy: sockets::xlio_socket_destroy,
    xlio_socket_update: sockets::xlio_socket_update,
    xlio_socket_setsockopt: sockets::xlio_socket_setsockopt,
    xlio_socket_getsockname: sockets::xlio_socket_getsockname,
    xlio_socket_getpeername: sockets::xlio_socket_getpeername,
    xlio_socket_bind: sockets::xlio_socket_bind,
    xlio_socket_connect: sockets::xlio_socket_connect,
    xlio_socket_listen: sockets::xlio_socket_listen,
    xlio_socket_get_pd: sending::xlio_socket_get_pd,
    xlio_socket_detach_group: sockets::xlio_socket_detach_group,
    xlio_socket_attach_group: sockets::xlio_socket_attach_group,
    xlio_socket_send: sending::xlio_socket_send,
    xlio_socket_sendv: sending::xlio_socket_sendv,
    xlio_poll_group_flush: sending::xlio_poll_group_flush,
    xlio_socket_flush: sending::xlio_socket_flush,
    xlio_socket_buf_free: buffers::xlio_socket_buf_free,
    xlio_poll_group_buf_free: buffers::xlio_poll_group_buf_free,
};

/// Answers `getsockopt` if it asks for the table.
pub(crate) unsafe fn look_up(
    fd: c_int,
    (level, name): (c_int, c_int),
    value: *mut c_void,
    len: *mut socklen_t,
) -> bool {
    const SIZE: socklen_t = size_of::<*const xlio_api_t>() as socklen_t;
    let asks = (fd, level, name) == (-2, libc::SOL_SOCKET, SO_XLIO_GET_API)
        && !value.is_null()
        && len.as_ref().is_some_and(|&len| len >= SIZE);
    if asks {
        value
            .cast::<*const xlio_api_t>()
            .write_unaligned(&raw const TABLE);
        *len = SIZE;
    }
    asks
}
