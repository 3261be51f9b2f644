//! Sending, and the memory that is sent from.

use std::ffi::{c_int, c_uint, c_void};
use std::io::IoSlice;
use std::ptr::NonNull;

use libc::{iovec, size_t};
use xlio_socket::Errno;

use super::handles::PollGroup;
use super::handles::attached;
use super::types::*;
use super::{call, guarded};
use crate::arguments::array;

/// libibverbs's protection domain.
pub struct ibv_pd;

#[inline]
unsafe fn send(
    sock: xlio_socket_t,
    data: &[IoSlice<'_>],
    attr: *const xlio_socket_send_attr,
) -> Result<c_int, xlio_socket::ultra::Error> {
    let attr = attr.as_ref().ok_or(Errno::INVAL)?;
    attached(sock, |state, id| {
        let sent = if attr.flags & XLIO_SOCKET_SEND_FLAG_INLINE != 0 {
            state.group.send_inline(id, data)
        } else {
            let tag = Some(attr.userdata_op as u64).filter(|&tag| tag != 0);
            state.group.send_raw(id, data, attr.mkey, tag)
        };
        if attr.flags & XLIO_SOCKET_SEND_FLAG_FLUSH != 0 {
            state.group.flush(id);
        }
        sent.map(|()| 0)
    })
}

/// Queues all of the data or none, and returns 0. Unless it is INLINE, the memory must stay as it is
/// until this send or a later one completes, or the socket is terminated.
///
/// Errors: ENOMEM (too much is unacknowledged: poll and try again), EAGAIN (still connecting),
/// EMSGSIZE, ECONNRESET, ETIMEDOUT, ECONNREFUSED, EPIPE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_send(
    sock: xlio_socket_t,
    data: *const c_void,
    len: size_t,
    attr: *const xlio_socket_send_attr,
) -> c_int {
    call(|| {
        if len > isize::MAX as usize || (data.is_null() && len != 0) {
            return Err(Errno::INVAL.into());
        }
        send(sock, &[IoSlice::new(array(data.cast(), len))], attr)
    })
}

/// The same for several pieces, with one key and one completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_sendv(
    sock: xlio_socket_t,
    iov: *const iovec,
    count: c_uint,
    attr: *const xlio_socket_send_attr,
) -> c_int {
    let pieces = array(iov, count as usize);
    let is_slice =
        |piece: &iovec| !piece.iov_base.is_null() && piece.iov_len <= isize::MAX as usize;
    call(|| {
        if pieces.iter().all(is_slice) {
            // An `IoSlice` is an `iovec`.
            return send(sock, array(iov.cast(), pieces.len()), attr);
        }
        let slice = |piece: &iovec| {
            is_slice(piece).then(|| IoSlice::new(array(piece.iov_base.cast(), piece.iov_len)))
        };
        let slices: Option<Vec<_>> = pieces
            .iter()
            .filter(|piece| piece.iov_len != 0)
            .map(slice)
            .collect();
        send(sock, &slices.ok_or(Errno::INVAL)?, attr)
    })
}

/// Sends what a socket has queued, as far as TCP's windows allow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_flush(sock: xlio_socket_t) {
    guarded(|| {
        let _ = attached(sock, |state, id| {
            state.group.flush(id);
            Ok(())
        });
    });
}

/// Flushes the sockets of a group that has `XLIO_GROUP_FLAG_DIRTY`, in one batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_poll_group_flush(group: xlio_poll_group_t) {
    let Ok(group) = PollGroup::of(group) else {
        return;
    };
    guarded(|| {
        let _ = group.with(|state| {
            if state.attr.flags & XLIO_GROUP_FLAG_DIRTY != 0 {
                state.group.flush_all();
            }
            Ok(())
        });
    });
}

/// The protection domain of a socket that is connecting or connected. Otherwise NULL with ENOTCONN.
///
/// An adapter has one for the life of the process, so its keys hold in every group. Other rings send
/// from any memory, and give a stand-in that serves `ibv_reg_mr` and `ibv_dereg_mr` only. A bond of
/// several adapters gives NULL with ENOTSUP: use `xlio_socket_register_memory` there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_get_pd(sock: xlio_socket_t) -> *mut ibv_pd {
    let mut domain = None;
    let result = call(|| {
        attached(sock, |state, id| {
            if state.group.needs_keys(id)? {
                domain = Some(state.group.protection_domain(id)?.ok_or(Errno::NOTSUP)?);
            }
            Ok(0)
        })
    });
    match result {
        // Loading libibverbs calls the program's allocator, so that is done outside the gate.
        0 => (domain.unwrap_or_else(xlio_verbs::stand_in_domain).as_ptr()).cast(),
        _ => std::ptr::null_mut(),
    }
}

/// Gives the `mkey` for sending from this memory, on any ring. It holds for every socket on
/// this one's interface, until this group is destroyed.
///
/// Errors: EINVAL, ENOTCONN, ENOMEM. Only in this implementation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_register_memory(
    sock: xlio_socket_t,
    addr: *const c_void,
    len: size_t,
    mkey_out: *mut u32,
) -> c_int {
    call(|| {
        let start = NonNull::new(addr.cast_mut().cast());
        let (start, out) = start.zip(mkey_out.as_mut()).ok_or(Errno::INVAL)?;
        let memory = NonNull::slice_from_raw_parts(start, len);
        *out = attached(sock, |state, id| state.group.register(id, memory))?;
        Ok(0)
    })
}

/// Undoes `xlio_socket_register_memory` once its sends are complete, as destroying the group does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn xlio_socket_deregister_memory(sock: xlio_socket_t, mkey: u32) -> c_int {
    call(|| attached(sock, |state, id| state.group.deregister(id, mkey)).map(|()| 0))
}
