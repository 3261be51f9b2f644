//! Memory that operations point into, kept alive for as long as they do.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::{fmt, io, ptr};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::mm::{MapFlags, ProtFlags};

use crate::provider::Registration;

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

#[derive(Clone)]
enum Owner {
    Caller,
    Region(Arc<Memory>),
    Copy { _bytes: Arc<[u8]> },
}

/// The local bytes of an operation, from [`Region::slice`](crate::Region::slice). They stay
/// allocated until the operation ends, even if the region is dropped.
#[derive(Clone)]
pub struct Buffer {
    address: usize,
    len: usize,
    owner: Owner,
}

impl Buffer {
    /// No bytes.
    pub const fn empty() -> Self {
        Self {
            address: 1,
            len: 0,
            owner: Owner::Caller,
        }
    }

    /// Memory that is not in a region. `verbs` and `ofi` copy it through their own buffers.
    ///
    /// # Safety
    /// From when the buffer is posted until its operation completes or its endpoint is dropped,
    /// the bytes must stay valid and unchanged. Those of a receive or a read must be writable,
    /// and not be read either.
    pub unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        match len {
            0 => Self::empty(),
            _ => Self {
                address: start.expose_provenance(),
                len,
                owner: Owner::Caller,
            },
        }
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn whole(memory: &Arc<Memory>) -> Self {
        Self {
            address: memory.address,
            len: memory.len,
            owner: Owner::Region(memory.clone()),
        }
    }

    pub(crate) fn copy_of(bytes: &[u8]) -> Self {
        let bytes: Arc<[u8]> = bytes.into();
        Self {
            address: bytes.as_ptr().expose_provenance(),
            len: bytes.len(),
            owner: Owner::Copy { _bytes: bytes },
        }
    }

    /// A part, which must lie inside.
    pub(crate) fn part(mut self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        self.address += offset;
        self.len = len;
        self
    }

    pub(crate) fn memory(&self) -> Option<&Memory> {
        match &self.owner {
            Owner::Region(memory) => Some(memory),
            Owner::Caller | Owner::Copy { .. } => None,
        }
    }

    pub(crate) fn start(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// The bytes, for one copy under the domain's lock.
    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: the owner keeps them valid, and this process writes them only under that lock.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }

    /// The same for writing. Endpoints refuse read-only memory where this would be called.
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and no two such borrows are alive at once.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}
