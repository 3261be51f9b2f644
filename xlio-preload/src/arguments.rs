//! The caller's arguments in Rust's terms, and readiness in the caller's.

#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "whole bodies rest on the C caller's contract"
)]

use std::ffi::c_short;

use xlio_socket::Readiness;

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
