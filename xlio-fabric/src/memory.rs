//! The memory behind regions, and what peers may do to it.

use std::any::Any;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use xlio_shm::{Mapping, Protection};

use crate::error::Fault;

/// What the fabric's shared files are called in `/proc/PID/maps`.
pub(crate) const FILE_NAME: &std::ffi::CStr = c"xlio-fabric";

/// How a file is mapped.
pub(crate) fn protection(writable: bool) -> Protection {
    if writable {
        Protection::ReadWrite
    } else {
        Protection::Read
    }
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
