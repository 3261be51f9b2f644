//! POSIX and Linux asynchronous I/O, whose transfers we cannot see.

use std::ffi::{c_int, c_long, c_void};

use libc::aiocb;
use xlio_socket::Reason;

use super::{array, can_read, hand_back_permanently};
use crate::real::{self, cells};

const ASYNCHRONOUS: Reason =
    Reason::permanent("it is used with asynchronous I/O (aio_read, io_submit)");

macro_rules! requests {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(request: *const aiocb) -> c_int {
            hand_back_permanently((*request).aio_fildes, ASYNCHRONOUS);
            cells::$name.call([request as usize, 0, 0, 0, 0])
        }
    )*};
}

requests!(aio_read aio_read64 aio_write aio_write64);

#[unsafe(no_mangle)]
unsafe extern "C" fn lio_listio(
    mode: c_int,
    list: *const *const aiocb,
    count: c_int,
    event: *mut c_void,
) -> c_int {
    array(list, count.max(0) as usize)
        .iter()
        .filter_map(|request| request.as_ref())
        .for_each(|request| hand_back_permanently(request.aio_fildes, ASYNCHRONOUS));
    real::lio_listio(mode, list, count, event)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn lio_listio64(
    mode: c_int,
    list: *const *const aiocb,
    count: c_int,
    event: *mut c_void,
) -> c_int {
    lio_listio(mode, list, count, event)
}

/// Call before `io_submit`.
pub(super) unsafe fn submitting(list: *const *const libc::iocb, count: c_long) {
    // The kernel stops at the first that it cannot read.
    (0..count.max(0) as usize)
        .map(|index| list.wrapping_add(index))
        .take_while(|&entry| !list.is_null() && can_read(entry, 1) && can_read(*entry, 1))
        .filter_map(|entry| (*entry).as_ref())
        .for_each(|request| hand_back_permanently(request.aio_fildes as c_int, ASYNCHRONOUS));
}
