//! A file that other processes change while we have it mapped.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use rustix::mm::{MapFlags, ProtFlags};

use crate::error::{Doing, Result, require};

/// An atomic integer, for which any bytes are valid.
pub trait Field {}
impl Field for AtomicU16 {}
impl Field for AtomicU32 {}
impl Field for AtomicU64 {}

pub struct Mapped {
    pub file: File,
    pub path: PathBuf,
    start: *mut u8,
    pub len: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics and raw copies.
unsafe impl Send for Mapped {}
// SAFETY: as above.
unsafe impl Sync for Mapped {}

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
        let protection = if writable {
            ProtFlags::READ | ProtFlags::WRITE
        } else {
            ProtFlags::READ
        };
        // SAFETY: the kernel chooses a free address.
        let start = unsafe {
            rustix::mm::mmap(ptr::null_mut(), len, protection, MapFlags::SHARED, &file, 0)
        }
        .doing("map", path)?;
        Ok(Self {
            file,
            path: path.into(),
            start: start.cast(),
            len,
        })
    }

    /// Fails if the file has been cut since, when touching it would raise SIGBUS.
    pub fn check(&self) -> Result<()> {
        check_size(&self.file, &self.path, self.len)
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

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and nothing borrows it.
        let _ = unsafe { rustix::mm::munmap(self.start.cast(), self.len) };
    }
}
