//! A structure in memory that is shared with a process that we do not trust.

use std::ffi::CStr;
use std::io;
use std::marker::PhantomData;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, ftruncate, memfd_create,
};

use crate::mapping::{Mapping, Protection};
use crate::shareable::Shareable;

/// A file in memory that nobody can resize. `name` shows in `/proc/PID/maps`.
pub fn sealed_file(name: &CStr, len: usize) -> io::Result<OwnedFd> {
    let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, len as u64)?;
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Whether a file's other holders cannot take its pages away, which would crash us. It must be sealed
/// against shrinking, and not be of huge pages: a hole in those may find none to fill it.
pub fn cannot_shrink(file: impl AsFd) -> bool {
    const TMPFS_MAGIC: u64 = 0x0102_1994;
    fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK))
        && rustix::fs::fstatfs(&file).is_ok_and(|found| found.f_type as u64 == TMPFS_MAGIC)
}

/// A `T` in a file that cannot shrink. It starts as zeros.
pub struct Shared<T>(Mapping, PhantomData<T>);

impl<T: Shareable> Shared<T> {
    /// Makes one, and the file that a peer can [`open`](Self::open).
    pub fn create(name: &CStr) -> io::Result<(Self, OwnedFd)> {
        let file = sealed_file(name, size_of::<T>())?;
        Ok((Self::open(&file)?, file))
    }

    /// Maps a peer's file. It is refused if it is too short, or could become so.
    pub fn open(file: impl AsFd) -> io::Result<Self> {
        const { assert!(align_of::<T>() <= 4096) };
        // A later seal against writing would keep us from freeing pages.
        let is_final = fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SEAL));
        if !(is_final && cannot_shrink(&file)) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "the peer's memory is not sealed",
            ));
        }
        let mapping = Mapping::file(file, size_of::<T>(), Protection::ReadWrite)?;
        Ok(Self(mapping, PhantomData))
    }

    /// Frees the whole pages within a range of it. They read as zeros afterwards, in every process.
    pub fn discard(&self, offset: usize, len: usize) {
        // SAFETY: all of a `Shareable` may change while it is borrowed.
        unsafe { self.0.discard(offset, len) }
    }

    /// The same memory, as bytes.
    pub fn mapping(&self) -> &Mapping {
        &self.0
    }
}

impl<T: Shareable> Deref for Shared<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the mapping holds a `T`, is aligned for it, and any bytes are valid.
        unsafe { &*self.0.start().cast() }
    }
}

#[test]
fn memory_that_could_shrink_is_refused_and_ours_cannot() -> io::Result<()> {
    use std::sync::atomic::AtomicU64;
    let (_, sealed) = Shared::<AtomicU64>::create(c"sealed")?;
    assert_eq!(ftruncate(&sealed, 0), Err(rustix::io::Errno::PERM));
    let loose = memfd_create("loose", MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&loose, 8)?;
    assert!(Shared::<AtomicU64>::open(&loose).is_err());
    Ok(())
}
