//! The memory behind regions, and what peers may do to it.

use std::any::Any;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::{io, ptr};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

use crate::error::Fault;

/// A shared mapping of the beginning of a file.
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: a mapping belongs to no thread, and hands out only raw pointers.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Fails if the file is shorter than `len`, since touching the rest would raise SIGBUS.
    pub fn new(file: impl AsFd, len: usize, writable: bool) -> io::Result<Self> {
        if (rustix::fs::fstat(&file)?.st_size as u64) < len as u64 {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the file is too short",
            ));
        }
        let protection = if writable {
            ProtFlags::READ | ProtFlags::WRITE
        } else {
            ProtFlags::READ
        };
        // SAFETY: the kernel chooses a free address.
        let start = unsafe {
            rustix::mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0)
        }?;
        Ok(Self {
            start: start.cast(),
            len,
        })
    }

    /// Fills the page tables now, which is much cheaper than a fault for each page later.
    pub fn populate(&self) {
        // SAFETY: this advice changes no contents. Without it the pages only come later.
        let _ = unsafe {
            rustix::mm::madvise(
                self.start.cast(),
                self.len,
                rustix::mm::Advice::LinuxPopulateRead,
            )
        };
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and its users hold it alive.
        let _ = unsafe { rustix::mm::munmap(self.start.cast(), self.len) };
    }
}

/// A file in memory that nobody can resize.
pub(crate) fn sealed_file(len: usize) -> io::Result<OwnedFd> {
    let file = rustix::fs::memfd_create(
        "xlio-fabric",
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    )?;
    rustix::fs::ftruncate(&file, len as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// What is behind a region.
pub(crate) struct Memory {
    /// The adapter's permission for local access. It comes first so that it is dropped first.
    pub registration: Option<Registration>,
    pub address: usize,
    pub len: usize,
    pub writable: bool,
    /// The domain whose lock guards the bytes.
    pub domain: u64,
    /// What a peer on this host can map.
    pub file: Option<OwnedFd>,
    pub mapping: Option<Mapping>,
}

/// Memory as an adapter knows it.
pub struct Registration {
    pub local: u64,
    pub remote: u64,
    /// What peers add to an offset.
    pub base: u64,
    pub _handle: Box<dyn Any + Send + Sync>,
}

bitflags::bitflags! {
    /// What peers that know a region's key may do.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Access: u8 {
        /// Read it.
        const REMOTE_READ = 1;
        /// Write it.
        const REMOTE_WRITE = 2;
    }
}

/// Checks a remote access against a region's size and rights.
pub(crate) fn check(
    size: u64,
    rights: Access,
    offset: u64,
    len: u64,
    wanted: Access,
) -> std::result::Result<(), Fault> {
    if !rights.contains(wanted) {
        Err(Fault::AccessDenied)
    } else if offset > size || len > size - offset {
        Err(Fault::OutOfRange)
    } else {
        Ok(())
    }
}

/// A region as the domain knows it.
pub(crate) struct Exposed {
    /// The adapter's permission for remote access, which ends with the key.
    pub registration: Option<Registration>,
    pub memory: Arc<Memory>,
    pub access: Access,
    /// The counter of peers' writes and atomics.
    pub counter: Option<usize>,
}
