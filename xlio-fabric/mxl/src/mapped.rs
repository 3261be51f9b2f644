//! A file that other processes change while we have it mapped.

use std::fs::{File, OpenOptions};
use std::ops::Deref;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use std::{io, ptr};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous};

use crate::error::{Doing, Result, require};

/// An atomic integer, for which any bytes are valid.
pub trait Field {}
impl Field for AtomicU16 {}
impl Field for AtomicU32 {}
impl Field for AtomicU64 {}

/// Memory that others change while we have it mapped.
pub struct Mapping {
    start: *mut u8,
    pub len: usize,
}

pub struct Mapped {
    pub file: File,
    pub path: PathBuf,
    mapping: Mapping,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics and raw copies.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapped {
    /// Maps a file that must have exactly `len` bytes.
    pub fn open(path: &Path, len: usize, writable: bool) -> Result<Self> {
        let file = OpenOptions::new()
            .read(true)
            .write(writable)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .doing("open", path)?;
        check_size(&file, path, len)?;
        Ok(Self {
            mapping: Mapping::of(&file, len, writable).doing("map", path)?,
            file,
            path: path.into(),
        })
    }

    /// Fails if the file has been cut since, when touching it would raise SIGBUS.
    pub fn check(&self) -> Result<()> {
        check_size(&self.file, &self.path, self.len)
    }
}

impl Deref for Mapped {
    type Target = Mapping;

    fn deref(&self) -> &Mapping {
        &self.mapping
    }
}

impl Mapping {
    pub fn of(file: &File, len: usize, writable: bool) -> io::Result<Self> {
        let mut protection = ProtFlags::READ;
        protection.set(ProtFlags::WRITE, writable);
        // SAFETY: the kernel chooses a free address.
        let start = unsafe { mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, file, 0) }?;
        let start = start.cast();
        Ok(Self { start, len })
    }

    pub fn zeroed(len: usize) -> io::Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: as above.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?;
        let start = start.cast();
        Ok(Self { start, len })
    }

    pub fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.wrapping_add(offset)
    }

    /// On a read-only mapping, only relaxed loads are allowed.
    pub fn field<T: Field>(&self, offset: usize) -> &T {
        assert!(offset.is_multiple_of(align_of::<T>()));
        // SAFETY: it is inside the mapping and aligned.
        unsafe { &*self.range(offset, size_of::<T>()).cast() }
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the range is inside the mapping. Callers check afterwards for a writer.
        unsafe {
            self.range(offset, into.len())
                .copy_to_nonoverlapping(into.as_mut_ptr(), into.len())
        }
    }

    /// Copies a range of another mapping to the same place in this one.
    pub fn copy_from(&self, other: &Self, bytes: std::ops::Range<usize>) {
        let (start, len) = (bytes.start, bytes.len());
        // SAFETY: the range is inside both mappings. Callers check afterwards for a writer.
        unsafe {
            self.range(start, len)
                .copy_from(other.range(start, len), len)
        }
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the mapping, which is a writer's.
        unsafe {
            self.range(offset, bytes.len())
                .copy_from(bytes.as_ptr(), bytes.len())
        }
    }
}

fn check_size(file: &File, path: &Path, len: usize) -> Result<()> {
    let size = rustix::fs::fstat(file).doing("examine", path)?.st_size;
    require!(
        size as u64 == len as u64,
        "{} is truncated or inconsistent: it has {size} bytes, not {len}",
        path.display()
    );
    Ok(())
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and nothing borrows it.
        let _ = unsafe { rustix::mm::munmap(self.start.cast(), self.len) };
    }
}
