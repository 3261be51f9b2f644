//! Memory mappings that a forked child does not inherit.

use std::io;
use std::os::fd::BorrowedFd;

pub use xlio_shm::Mapping;

use super::sys::Fd;

/// Zeros, which cost nothing until they are touched.
pub fn anonymous(len: usize) -> io::Result<Mapping> {
    // SAFETY: a child forgets its parent's rings.
    unsafe { Mapping::anonymous(len)?.dont_fork() }
}

/// Memory that a socket shares with the kernel, or a file's.
pub fn shared(socket: &Fd, offset: u64, len: usize) -> io::Result<Mapping> {
    // SAFETY: the descriptor is open, and a child forgets its parent's rings.
    unsafe { Mapping::at(BorrowedFd::borrow_raw(socket.raw()), offset, len)?.dont_fork() }
}
