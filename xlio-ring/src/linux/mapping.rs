//! Memory mappings that a forked child does not inherit.

use std::io;

use super::sys::{Fd, syscall};

pub struct Mapping {
    start: *mut u8,
    len: usize,
}

// SAFETY: it owns plain memory, and hands out only a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Zeros, which cost nothing until they are touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::new(len, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS, -1, 0)
    }

    /// Memory that a socket shares with the kernel, or a file's.
    pub fn shared(socket: &Fd, offset: u64, len: usize) -> io::Result<Self> {
        Self::new(len, libc::MAP_SHARED, socket.raw(), offset)
    }

    fn new(len: usize, flags: i32, fd: i32, offset: u64) -> io::Result<Self> {
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel picks an unused address, and the advice concerns only that.
        unsafe {
            let start = syscall!(SYS_mmap, 0, len, access, flags, fd, offset)? as *mut u8;
            let mapping = Self { start, len };
            syscall!(SYS_madvise, start, len, libc::MADV_DONTFORK)?;
            Ok(mapping)
        }
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Frees the whole pages of a range of anonymous memory. They read as zeros afterwards.
    ///
    /// # Safety
    /// Nothing may refer to the range.
    pub unsafe fn discard(&self, offset: usize, len: usize) {
        // SAFETY: no pointers.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let first = offset.next_multiple_of(page);
        let len = ((offset + len).min(self.len) / page * page).saturating_sub(first);
        // SAFETY: the pages lie inside the mapping and the caller's range.
        let _ = unsafe {
            syscall!(
                SYS_madvise,
                self.start as usize + first,
                len,
                libc::MADV_DONTNEED
            )
        };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours.
        let _ = unsafe { syscall!(SYS_munmap, self.start, self.len) };
    }
}
