//! What the data calls have in common.

use std::ffi::c_void;

use xlio_fabric_abi::*;

use crate::object::{INVALID, Result};

/// The most local buffers of one operation.
pub const IOV_LIMIT: usize = 4;
pub const TX_FLAGS: u64 = FI_COMPLETION
    | FI_INJECT
    | FI_INJECT_COMPLETE
    | FI_TRANSMIT_COMPLETE
    | FI_MATCH_COMPLETE
    | FI_DELIVERY_COMPLETE;
pub const RX_FLAGS: u64 = FI_COMPLETION | FI_MULTI_RECV;

pub type Pointer = *mut c_void;
pub const NONE: Pointer = std::ptr::null_mut();

/// Where a call's flags come from.
#[derive(Clone, Copy)]
pub enum Flags {
    /// The endpoint's defaults.
    Default,
    /// Its own argument.
    Given(u64),
    /// An inject call, which has no completion.
    Inject,
}

/// A call's list of buffers.
///
/// # Safety
/// `first` has `count` entries.
#[inline(always)]
pub unsafe fn slice_of<'a, T>(first: *const T, count: usize) -> Result<&'a [T]> {
    match count {
        0 => Ok(&[]),
        1..=IOV_LIMIT if !first.is_null() => {
            // SAFETY: the caller's promise.
            Ok(unsafe { std::slice::from_raw_parts(first, count) })
        }
        _ => Err(INVALID),
    }
}

#[inline(always)]
pub fn data_if_flagged(data: u64, flags: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

/// Defines a table whose slots each make one call on the endpoint, but for the `other`s.
macro_rules! table {
    ($name:ident: $table:ident { $($other:ident),* }, $endpoint:ident, $($slot:ident($($argument:tt: $kind:ty),*) => $call:expr;)*) => {
        pub static $name: $table = {
            $(unsafe extern "C" fn $slot(fid: *mut Fid, $($argument: $kind),*) -> isize {
                // SAFETY: the caller's promise.
                count(|| unsafe {
                    let $endpoint = Endpoint::of(fid);
                    $call.map(|()| 0)
                })
            })*
            $table { size: size_of::<$table>(), $($slot,)* $($other),* }
        };
    };
}

pub(crate) use table;
