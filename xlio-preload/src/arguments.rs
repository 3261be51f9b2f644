//! The caller's arguments in Rust's terms, and readiness in the caller's.

#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "whole bodies rest on the C caller's contract"
)]

use std::ffi::c_short;

use xlio_shm::access;
use xlio_socket::Readiness;

use crate::process;

/// Whether we may read `count` values there. If not, the call is the kernel's, which has the right error.
/// Null passes, since what that means depends on the call.
#[inline]
pub(crate) fn can_read<T>(start: *const T, count: usize) -> bool {
    let len = count.saturating_mul(size_of::<T>());
    // With no runtime, no handler would catch the fault.
    start.is_null() || (process::runtime().is_some() && access::is_readable(start.cast(), len))
}

/// The same for writing them.
#[inline]
pub(crate) unsafe fn can_write<T>(start: *mut T, count: usize) -> bool {
    let len = count.saturating_mul(size_of::<T>());
    start.is_null() || (process::runtime().is_some() && access::is_writable(start.cast(), len))
}

/// Whether the signal mask of `ppoll` or its like can be read. The kernel's is the start of the C library's.
#[inline]
pub(crate) fn can_read_mask(mask: *const libc::sigset_t) -> bool {
    can_read(mask.cast::<u64>(), 1)
}

/// The caller's array, which may be null when it is empty.
pub(crate) unsafe fn array<'a, T>(start: *const T, len: usize) -> &'a [T] {
    if start.is_null() {
        &[]
    } else {
        std::slice::from_raw_parts(start, len)
    }
}

pub(crate) unsafe fn array_mut<'a, T>(start: *mut T, len: usize) -> &'a mut [T] {
    if start.is_null() {
        &mut []
    } else {
        std::slice::from_raw_parts_mut(start, len)
    }
}

/// The flags of `poll` and `epoll` for a readiness.
#[inline]
pub(crate) fn poll_bits(readiness: Readiness) -> c_short {
    let normal = |flag, bit| if readiness.contains(flag) { bit } else { 0 };
    readiness.bits() as c_short
        | normal(Readiness::READABLE, libc::POLLRDNORM)
        | normal(Readiness::WRITABLE, libc::POLLWRNORM)
}
