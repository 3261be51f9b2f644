//! XLIO's own C API: the Ultra calls, and the table that `getsockopt` hands out.
//!
//! The headers are generated from these files, so the doc comments of what is `pub` are for C callers.

#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "whole bodies rest on the C caller's contract"
)]
#![allow(non_camel_case_types, reason = "the ABI's names")]

mod buffers;
pub(crate) mod extra;
mod groups;
mod handles;
pub(crate) mod library;
mod sending;
mod sockets;
pub(crate) mod table;
mod types;

use std::ffi::c_int;

use xlio_socket::ultra::Error;

use crate::inside::Inside;
use crate::real;

/// Runs our part of a call. Callbacks run outside it, so that they may call anything.
#[inline]
fn guarded<T>(task: impl FnOnce() -> T) -> T {
    let _inside = Inside::enter_anyway();
    task()
}

/// The same, for a call that gives -1 and `errno` when it fails.
#[inline]
fn call(task: impl FnOnce() -> Result<c_int, Error>) -> c_int {
    real::finish(guarded(|| {
        task().map_err(|error| {
            // The number alone would leave the user guessing.
            if error.has_cause() {
                tracing::warn!("{error}");
            }
            error.errno().raw_os_error()
        })
    }))
}
