//! An owned `mmap`.

use std::ops::Range;
use std::os::fd::AsFd;
use std::{io, ptr};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous, munmap};

use crate::shareable::{Shareable, copy};

/// What this process may do with a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protection {
    /// A store raises `SIGSEGV`.
    Read,
    /// Loads and stores.
    ReadWrite,
}

/// A range of addresses that starts on a page, and is unmapped when this is dropped.
///
/// As with a slice, an offset outside it panics.
#[derive(Debug)]
pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: it belongs to no thread, and its bytes are reached only through atomics and `copy`.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

impl Mapping {
    /// Zeros, which cost nothing until they are touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::zeros(len, MapFlags::PRIVATE)
    }

    /// The same in transparent huge pages, where the kernel has them. `len` is rounded up to 2 MiB.
    pub fn anonymous_huge(len: usize) -> io::Result<Self> {
        const HUGE_PAGE: usize = 2 << 20;
        let len = len.next_multiple_of(HUGE_PAGE);
        // Before Linux 6.7, a mapping does not start on a huge page by itself.
        let whole = std::mem::ManuallyDrop::new(Self::anonymous(len + HUGE_PAGE)?);
        let part = |offset, len| Self {
            start: whole.range(offset, len),
            len,
        };
        let skipped = whole.start.align_offset(HUGE_PAGE);
        drop((part(0, skipped), part(skipped + len, HUGE_PAGE - skipped)));
        let aligned = part(skipped, len);
        // SAFETY: this advice changes no contents. Without it the pages are ordinary ones.
        let _ = unsafe { aligned.advise(0..len, Advice::LinuxHugepage) };
        Ok(aligned)
    }

    /// Zeros that stay shared with the children of `fork`.
    pub fn shared_anonymous(len: usize) -> io::Result<Self> {
        Self::zeros(len, MapFlags::SHARED)
    }

    fn zeros(len: usize, flags: MapFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses a free address.
        let start = unsafe { mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?.cast();
        Ok(Self { start, len })
    }

    /// The first `len` bytes of a file, which must have that many. If the file is cut short later,
    /// touching what is gone raises `SIGBUS`.
    pub fn file(file: impl AsFd, len: usize, protection: Protection) -> io::Result<Self> {
        if (rustix::fs::fstat(&file)?.st_size as u64) < len as u64 {
            return Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the file is too short",
            ));
        }
        let protection = match protection {
            Protection::Read => ProtFlags::READ,
            Protection::ReadWrite => READ_WRITE,
        };
        Self::shared(file, 0, len, protection)
    }

    /// What a descriptor has at `offset`, to read and write: a socket's ring, or a part of a file.
    pub fn at(descriptor: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        Self::shared(descriptor, offset, len, READ_WRITE)
    }

    /// The same, where the descriptor allows only reading.
    pub fn read_only_at(descriptor: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        Self::shared(descriptor, offset, len, ProtFlags::READ)
    }

    fn shared(file: impl AsFd, offset: u64, len: usize, access: ProtFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses a free address.
        let start = unsafe { mmap(ptr::null_mut(), len, access, MapFlags::SHARED, file, offset) }?;
        let start = start.cast();
        Ok(Self { start, len })
    }

    /// Leaves it out of the children of `fork`.
    ///
    /// # Safety
    /// A child neither uses nor drops it, since something else may be at its addresses there.
    pub unsafe fn dont_fork(self) -> io::Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { self.advise(0..self.len, Advice::LinuxDontFork) }?;
        Ok(self)
    }

    /// Fills the page tables now, which is much cheaper than a fault for each page later.
    pub fn populate(&self) {
        // SAFETY: this advice changes no contents. Without it the pages only come later.
        let _ = unsafe { self.advise(0..self.len, Advice::LinuxPopulateRead) };
    }

    /// Frees the whole pages within a range. They read as zeros afterwards, in every process.
    ///
    /// # Safety
    /// Nothing borrows those bytes as plain data.
    pub unsafe fn discard(&self, offset: usize, len: usize) {
        let page = page_size();
        let end = offset.saturating_add(len).min(self.len) / page * page;
        let pages = offset.min(end).next_multiple_of(page)..end;
        // SAFETY: the caller's promise. The first advice frees shared pages, and the second private ones.
        let _ = unsafe {
            self.advise(pages.clone(), Advice::LinuxRemove)
                .or_else(|_| self.advise(pages, Advice::LinuxDontNeed))
        };
    }

    unsafe fn advise(&self, bytes: Range<usize>, advice: Advice) -> rustix::io::Result<()> {
        let start = self.range(bytes.start, bytes.len());
        // SAFETY: the range is inside the mapping, and the caller answers for the advice.
        unsafe { madvise(start.cast(), bytes.len(), advice) }
    }

    /// Its first byte.
    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    /// Its length in bytes.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "no mapping is empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The first of `len` bytes at `offset`.
    #[inline]
    pub fn range(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset <= self.len && len <= self.len - offset);
        self.start.wrapping_add(offset)
    }

    /// The atomics at `offset`, which must be aligned for them. Without
    /// [`Protection::ReadWrite`], only relaxed loads work.
    #[inline]
    pub fn field<T: Shareable>(&self, offset: usize) -> &T {
        let field = self.range(offset, size_of::<T>()).cast::<T>();
        assert!(field.is_aligned());
        // SAFETY: it is inside the mapping, aligned, and valid whatever happens to its bytes.
        unsafe { &*field }
    }

    /// Copies bytes out. Those that are written meanwhile may be old or new.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        let len = into.len();
        // SAFETY: both ranges have `len` bytes.
        unsafe { copy(self.range(offset, len), into.as_mut_ptr(), len) }
    }

    /// Copies bytes in.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: both ranges have that many bytes.
        unsafe { copy(bytes.as_ptr(), self.range(offset, bytes.len()), bytes.len()) }
    }

    /// Copies a range of another mapping to the same place in this one.
    pub fn copy_from(&self, other: &Self, bytes: Range<usize>) {
        let (start, len) = (bytes.start, bytes.len());
        // SAFETY: both ranges have `len` bytes.
        unsafe { copy(other.range(start, len), self.range(start, len), len) }
    }
}

fn page_size() -> usize {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping, and nothing borrows it any more.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sealed_file;

    #[test]
    fn only_whole_pages_are_discarded() -> io::Result<()> {
        let page = page_size();
        for map in [Mapping::anonymous, Mapping::shared_anonymous] {
            let (mapping, mut bytes) = (map(3 * page)?, vec![1; 3 * page]);
            mapping.write(0, &bytes);
            // SAFETY: nothing borrows the bytes.
            unsafe { mapping.discard(1, 3 * page - 2) };
            mapping.read(0, &mut bytes);
            assert!(bytes == [vec![1; page], vec![0; page], vec![1; page]].concat());
        }
        Ok(())
    }

    #[test]
    fn a_file_that_is_too_short_is_refused() -> io::Result<()> {
        let error = Mapping::file(sealed_file(c"test", 9)?, 10, Protection::Read).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
        Ok(())
    }
}
