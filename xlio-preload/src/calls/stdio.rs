//! stdio, which reads, writes and closes its descriptors inside the C library.
//!
//! A socket whose number a stream uses is on the kernel and not in the table, whether it came there
//! by `fdopen`, by `dup2`, or because the program closed the stream's file and the number was reused.

#![allow(non_snake_case, reason = "libc's names")]

use std::ffi::c_int;
use std::os::fd::RawFd;

use libc::FILE;
use xlio_socket::Reason;

use super::descriptors::new_descriptor;
use super::{descriptors, surrendering};
use crate::real::{self, cells};
use crate::table;

const PRINTED: Reason = Reason::permanent(
    "the C library's stdio uses it (fdopen, dprintf); use read and write instead",
);

/// -1 for no stream, and for one in memory.
unsafe fn descriptor_of(stream: *mut FILE) -> RawFd {
    let errno = real::errno();
    let fd = if stream.is_null() {
        -1
    } else {
        libc::fileno(stream)
    };
    real::set_errno(errno);
    fd
}

/// Takes the result of a call that opens a stream.
pub(super) unsafe fn new_stream(stream: *mut FILE) -> *mut FILE {
    table::set_stream(new_descriptor(descriptor_of(stream)), true);
    stream
}

unsafe fn ending_stream(stream: *mut FILE) {
    let fd = descriptor_of(stream);
    // The stream may be one that the C library opened for itself.
    descriptors::forget(fd, PRINTED);
    table::set_stream(fd, false);
}

macro_rules! opening {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(path: usize, mode: usize) -> *mut FILE {
            new_stream(cells::$name.call([path, mode, 0, 0, 0]))
        }
    )*};
}

opening!(fopen fopen64 _IO_fopen tmpfile tmpfile64);

macro_rules! reopening {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(path: usize, mode: usize, stream: *mut FILE) -> *mut FILE {
            ending_stream(stream);
            new_stream(cells::$name.call([path, mode, stream as usize, 0, 0]))
        }
    )*};
}

reopening!(freopen freopen64);

macro_rules! wrapping {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(fd: c_int, mode: usize) -> *mut FILE {
            descriptors::forget(fd, PRINTED);
            new_stream(cells::$name.call([fd as usize, mode, 0, 0, 0]))
        }
    )*};
}

wrapping!(fdopen _IO_fdopen);

macro_rules! closing {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(stream: *mut FILE) -> c_int {
            ending_stream(stream);
            cells::$name.call([stream as usize, 0, 0, 0, 0])
        }
    )*};
}

closing!(fclose _IO_fclose pclose);

surrendering!(super::PRINTED; dprintf __dprintf_chk vdprintf __vdprintf_chk);
