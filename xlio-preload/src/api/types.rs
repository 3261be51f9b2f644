//! `mellanox/xlio_types.h`.

#![allow(dead_code, reason = "some are only for the header")]

use std::ffi::{c_int, c_uint, c_void};

use libc::size_t;

/// `getsockopt` on descriptor -2: the address of `struct xlio_api_t`.
pub const SO_XLIO_GET_API: c_int = 2800;
/// `setsockopt` with `struct xlio_ring_alloc_logic_attr`.
pub const SO_XLIO_RING_ALLOC_LOGIC: c_int = 2810;
/// `setsockopt`: the socket's frames no longer come to a ring.
pub const SO_XLIO_SHUTDOWN_RX: c_int = 2821;
/// `setsockopt` with an `int`: an 802.1Q tag for a TCP socket's frames, or 0 for none.
pub const SO_XLIO_EXT_VLAN_TAG: c_int = 2824;

/// An outgoing connection is ready.
pub const XLIO_SOCKET_EVENT_ESTABLISHED: c_int = 1;
/// A destroyed socket is gone, and so is its handle when the callback returns.
pub const XLIO_SOCKET_EVENT_TERMINATED: c_int = 2;
/// The peer has sent all that it will.
pub const XLIO_SOCKET_EVENT_CLOSED: c_int = 3;
/// The value is ECONNREFUSED, ECONNRESET, ETIMEDOUT or ECONNABORTED. Destroy the socket.
pub const XLIO_SOCKET_EVENT_ERROR: c_int = 4;

/// One thread may poll while others send. That holds here with or without the flag.
pub const XLIO_GROUP_FLAG_SAFE: c_uint = 0x1;
/// `xlio_poll_group_flush` flushes the group's sockets.
pub const XLIO_GROUP_FLAG_DIRTY: c_uint = 0x2;

/// Flushes the socket after queueing.
pub const XLIO_SOCKET_SEND_FLAG_FLUSH: c_uint = 0x1;
/// Copies the data, needs no key, and gives no completion.
pub const XLIO_SOCKET_SEND_FLAG_INLINE: c_uint = 0x2;

/// Sockets that are polled together, on rings of their own.
pub type xlio_poll_group_t = usize;
/// A TCP socket of a group.
pub type xlio_socket_t = usize;

/// A received buffer, which is the application's until it frees it.
#[repr(C)]
pub struct xlio_buf {
    /// Free for the holder's use.
    pub userdata: u64,
}

/// Reports memory that received data can lie in, before any does. `hugepage_size` is 0.
pub type xlio_memory_cb_t =
    Option<unsafe extern "C" fn(addr: *mut c_void, len: size_t, hugepage_size: size_t)>;
/// Reports one of the `XLIO_SOCKET_EVENT_` values.
pub type xlio_socket_event_cb_t = Option<
    unsafe extern "C" fn(sock: xlio_socket_t, userdata_sq: usize, event: c_int, value: c_int),
>;
/// The memory of a send is the application's again.
pub type xlio_socket_comp_cb_t =
    Option<unsafe extern "C" fn(sock: xlio_socket_t, userdata_sq: usize, userdata_op: usize)>;
/// Lends the next bytes of the stream.
pub type xlio_socket_rx_cb_t = Option<
    unsafe extern "C" fn(
        sock: xlio_socket_t,
        userdata_sq: usize,
        data: *mut c_void,
        len: size_t,
        buf: *mut xlio_buf,
    ),
>;
/// Announces a connection, which is in its listener's group and ready to send.
pub type xlio_socket_accept_cb_t = Option<
    unsafe extern "C" fn(sock: xlio_socket_t, parent: xlio_socket_t, parent_userdata_sq: usize),
>;

/// For `xlio_init_ex`.
#[repr(C)]
pub struct xlio_init_attr {
    /// 0.
    pub flags: c_uint,
    /// Optional.
    pub memory_cb: xlio_memory_cb_t,
    /// Optional: asked once for a block that all groups take their packet memory from.
    pub memory_alloc: Option<unsafe extern "C" fn(size: size_t) -> *mut c_void>,
    /// Optional: gives that block back in `xlio_exit`, unless a buffer is still held.
    pub memory_free: Option<unsafe extern "C" fn(block: *mut c_void)>,
}

/// For `xlio_poll_group_create`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct xlio_poll_group_attr {
    /// `XLIO_GROUP_FLAG_` values.
    pub flags: c_uint,
    /// Required.
    pub socket_event_cb: xlio_socket_event_cb_t,
    /// Optional.
    pub socket_comp_cb: xlio_socket_comp_cb_t,
    /// Without it, received data is thrown away.
    pub socket_rx_cb: xlio_socket_rx_cb_t,
    /// Required for listening.
    pub socket_accept_cb: xlio_socket_accept_cb_t,
}

/// For `xlio_socket_create`.
#[repr(C)]
pub struct xlio_socket_attr {
    /// 0.
    pub flags: c_uint,
    /// AF_INET or AF_INET6.
    pub domain: c_int,
    /// Required.
    pub group: xlio_poll_group_t,
    /// Passed to the socket's callbacks.
    pub userdata_sq: usize,
}

/// For `xlio_socket_send`.
#[repr(C)]
pub struct xlio_socket_send_attr {
    /// `XLIO_SOCKET_SEND_FLAG_` values.
    pub flags: c_uint,
    /// From `xlio_socket_register_memory`, or the `lkey` of a region in `xlio_socket_get_pd`.
    pub mkey: u32,
    /// Passed to the completion callback. With 0 there is none.
    pub userdata_op: usize,
}

/// Another form of `SO_MAX_PACING_RATE`'s value.
#[repr(C)]
pub struct xlio_rate_limit_t {
    /// In kbit/s, or 0 for no limit.
    pub rate: u32,
    /// Not used.
    pub max_burst_sz: u32,
    /// Not used.
    pub typical_pkt_sz: u16,
}

/// Which sockets share a ring.
#[repr(C)]
pub enum ring_logic_t {
    RING_LOGIC_PER_INTERFACE = 0,
    RING_LOGIC_PER_IP = 1,
    RING_LOGIC_PER_SOCKET = 10,
    /// With worker threads, sockets with the same `user_id` get the same worker.
    RING_LOGIC_PER_USER_ID = 11,
    RING_LOGIC_PER_THREAD = 20,
    RING_LOGIC_PER_CORE = 30,
    RING_LOGIC_PER_CORE_ATTACH_THREADS = 31,
    RING_LOGIC_PER_OBJECT = 32,
    RING_LOGIC_LAST = 33,
}

/// The fields of `struct xlio_ring_alloc_logic_attr` that count.
#[repr(C)]
pub enum xlio_ring_alloc_logic_attr_comp_mask {
    XLIO_RING_ALLOC_MASK_RING_USER_ID = 1,
    XLIO_RING_ALLOC_MASK_RING_INGRESS = 2,
    XLIO_RING_ALLOC_MASK_RING_ENGRESS = 4,
}

/// The value of `SO_XLIO_RING_ALLOC_LOGIC`.
#[repr(C)]
pub struct xlio_ring_alloc_logic_attr {
    pub comp_mask: u32,
    pub ring_alloc_logic: ring_logic_t,
    pub user_id: u32,
    pub direction_bits: u32,
}
