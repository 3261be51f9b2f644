//! Sending without a copy: the socket gets references to the caller's pages, through a pipe.
//!
//! `MSG_ZEROCOPY` would do the same on an adapter, but copies for a peer behind veth or loopback.

use std::io::IoSlice;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::{io, mem, ptr};

use rustix::io::Errno;
use rustix::pipe::{self, IoSliceRaw, PipeFlags, SpliceFlags};

use crate::span::Span;

/// The most that Linux gives a pipe without privilege.
const PIPE_SIZE: usize = 1 << 20;

pub struct Splicer {
    reader: OwnedFd,
    writer: OwnedFd,
    /// Bytes that the pipe has, and the socket has not taken yet.
    queued: usize,
}

/// `splice` has no `MSG_NOSIGNAL`, so `SIGPIPE` is blocked meanwhile, and taken if it was raised.
fn without_sigpipe<T>(call: impl FnOnce() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
    // SAFETY: the sets are initialised before use, and the thread's mask is put back.
    unsafe {
        let (mut sigpipe, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigemptyset(&mut sigpipe);
        libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut before);
        let result = call();
        // A call that has sent some bytes before it fails reports those, and still raises it.
        if libc::sigismember(&before, libc::SIGPIPE) == 0 {
            libc::sigtimedwait(&sigpipe, ptr::null_mut(), &mem::zeroed());
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        }
        result
    }
}

impl Splicer {
    /// `None` without descriptors to spare, or where a seccomp profile forbids `vmsplice`.
    pub fn new() -> Option<Self> {
        let (reader, writer) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        pipe::fcntl_setpipe_size(&writer, PIPE_SIZE).ok()?;
        // SAFETY: it passes no memory.
        unsafe { pipe::vmsplice(&writer, &[], SpliceFlags::NONBLOCK) }.ok()?;
        Some(Self {
            reader,
            writer,
            queued: 0,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.queued == 0
    }

    /// Sends as much as fits now. The next call must go on where that ends.
    pub fn send(&mut self, socket: BorrowedFd<'_>, bytes: Span<'_>) -> io::Result<usize> {
        let flags = SpliceFlags::NONBLOCK;
        if self.queued == 0 {
            // SAFETY: both types are an `iovec`. On a pipe's writing end this only takes references to the pages.
            self.queued = unsafe {
                let pages = mem::transmute::<IoSlice<'_>, IoSliceRaw<'_>>(bytes.as_io_slice());
                pipe::vmsplice(&self.writer, &[pages], flags)
            }?;
        }
        match without_sigpipe(|| pipe::splice(&self.reader, None, socket, None, self.queued, flags))
        {
            Err(Errno::AGAIN | Errno::INTR) => Ok(0),
            sent => {
                self.queued -= sent?;
                Ok(sent?)
            }
        }
    }
}
