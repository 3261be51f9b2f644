//! Memory mappings that a forked child does not inherit.

use std::io;
use std::os::fd::AsFd;

pub(crate) use xlio_shm::Mapping;

/// Zeros, which cost nothing until they are touched.
pub(crate) fn anonymous(len: usize) -> io::Result<Mapping> {
    // SAFETY: a child forgets its parent's rings.
    unsafe { Mapping::anonymous(len)?.dont_fork() }
}

/// The same in transparent huge pages, where the kernel has them.
pub(crate) fn huge(len: usize) -> io::Result<Mapping> {
    // SAFETY: as above.
    unsafe { Mapping::anonymous_huge(len)?.dont_fork() }
}

/// Faults in new memory that is about to be pinned. Linux would do that with the process's `mmap_lock`
/// held, so that other threads' `mmap` and `brk` waited for milliseconds.
#[cfg(any(feature = "mlx5", feature = "xdp"))]
pub(crate) fn faulted_in(mapping: Mapping) -> Mapping {
    const SMALLEST_PAGE: usize = 4096;
    for offset in (0..mapping.len()).step_by(SMALLEST_PAGE) {
        mapping.write(offset, &[0]);
    }
    mapping
}

/// Memory that a socket shares with the kernel, or a file's.
pub(crate) fn shared(descriptor: impl AsFd, offset: u64, len: usize) -> io::Result<Mapping> {
    // SAFETY: as above.
    unsafe { Mapping::at(descriptor, offset, len)?.dont_fork() }
}
