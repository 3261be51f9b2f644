//! stdio, which reads, writes and closes its descriptors inside the C library.
//!
//! A socket whose number a stream uses is on the kernel and not in the table, whether it came there
//! by `fdopen`, by `dup2`, or because the program closed the stream's file and the number was reused.

#![allow(non_snake_case, reason = "libc's names")]

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libc::FILE;
use xlio_socket::Reason;

use super::creating::new_descriptor;
use super::{descriptors, surrendering};
use crate::real::{self, cells};
use crate::table;

const PRINTED: Reason = Reason::lasting("the C library's stdio uses it");

/// A bit for each descriptor that has a stream. Only the pages in use take memory.
static STREAMS: [AtomicU64; table::CAPACITY / 64] = [const { AtomicU64::new(0) }; _];

fn bit(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((STREAMS.get(fd as usize / 64)?, 1 << (fd as usize % 64)))
}

pub(super) fn has_stream(fd: RawFd) -> bool {
    fd <= libc::STDERR_FILENO || bit(fd).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
}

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
    if let Some((word, bit)) = bit(new_descriptor(descriptor_of(stream))) {
        word.fetch_or(bit, Relaxed);
    }
    stream
}

unsafe fn ending_stream(stream: *mut FILE) {
    let fd = descriptor_of(stream);
    // The stream may be one that the C library opened for itself.
    descriptors::forget(fd, PRINTED);
    if let Some((word, bit)) = bit(fd) {
        word.fetch_and(!bit, Relaxed);
    }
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
