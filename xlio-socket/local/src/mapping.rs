//! Memory shared with a process that we do not trust.

use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, Range};
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{
    MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create,
};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, munmap};

/// A file that could shrink would let its other holder crash us.
const SEALS: SealFlags = SealFlags::SHRINK
    .union(SealFlags::GROW)
    .union(SealFlags::SEAL);

/// A type that is only atomics, so that any bytes are valid and may change at any time.
///
/// # Safety
/// It must be so.
pub(crate) unsafe trait Shareable: Sync {
    /// Bytes that follow it, starting on a page of their own.
    const TAIL: usize;
}

/// A sealed memfd with a `T` at its start.
pub(crate) struct Mapping<T: Shareable>(NonNull<u8>, PhantomData<T>);

// SAFETY: `T` is atomics, and the tail is only ever copied through raw pointers.
unsafe impl<T: Shareable> Send for Mapping<T> {}
// SAFETY: as above.
unsafe impl<T: Shareable> Sync for Mapping<T> {}

impl<T: Shareable> Mapping<T> {
    const HEAD: usize = size_of::<T>().next_multiple_of(4096);
    const LEN: usize = Self::HEAD + T::TAIL;

    pub(crate) fn create() -> io::Result<(Self, OwnedFd)> {
        let file = memfd_create(
            c"xlio-local",
            MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
        )?;
        ftruncate(&file, Self::LEN as u64)?;
        fcntl_add_seals(&file, SEALS)?;
        Ok((Self::open(&file)?, file))
    }

    pub(crate) fn open(file: impl AsFd) -> io::Result<Self> {
        if !fcntl_get_seals(&file)?.contains(SEALS) || fstat(&file)?.st_size != Self::LEN as i64 {
            return Err(io::Error::other(
                "the peer's memory is not sealed at the right size",
            ));
        }
        // SAFETY: a new mapping of a file that is long enough for good.
        let start = unsafe {
            mmap(
                std::ptr::null_mut(),
                Self::LEN,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::SHARED,
                file,
                0,
            )
        }?;
        NonNull::new(start.cast())
            .map(|start| Self(start, PhantomData))
            .ok_or_else(|| io::ErrorKind::OutOfMemory.into())
    }

    /// The start of a range of the tail, if it lies within it.
    #[inline]
    fn tail(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset <= T::TAIL && len <= T::TAIL - offset)
            .then(|| self.0.as_ptr().wrapping_add(Self::HEAD + offset))
    }

    #[inline]
    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        if let Some(to) = self.tail(offset, bytes.len()) {
            // SAFETY: in bounds, and no reference to the tail ever exists.
            unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        }
    }

    #[inline]
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) {
        if let Some(from) = self.tail(offset, bytes.len()) {
            // SAFETY: in bounds. A peer that writes meanwhile only garbles its own message.
            unsafe { from.copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) };
        }
    }

    /// Brings a byte of the tail into the cache.
    #[inline]
    pub(crate) fn prefetch(&self, offset: usize) {
        if let Some(byte) = self.tail(offset, 1) {
            // SAFETY: in bounds, and the value is not used.
            unsafe { byte.read_volatile() };
        }
    }

    /// Overwrites one word of the head, as a faulty peer might.
    #[cfg(test)]
    pub(crate) fn scribble(&self, index: usize, word: u64) {
        assert!(index < Self::HEAD / 8);
        // SAFETY: in bounds, aligned, and only this thread is running.
        unsafe { self.0.cast::<u64>().add(index).write_volatile(word) };
    }

    /// Gives pages of the tail back to the system. They read as zeros afterwards.
    pub(crate) fn discard(&self, range: Range<usize>) {
        if let Some(start) = self.tail(range.start, range.len()) {
            // SAFETY: in bounds, and no reference to the tail ever exists.
            let _ = unsafe { madvise(start.cast(), range.len(), Advice::LinuxRemove) };
        }
    }
}

impl<T: Shareable> Deref for Mapping<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: mapped, aligned to a page, and valid whatever its bytes.
        unsafe { self.0.cast().as_ref() }
    }
}

impl<T: Shareable> Drop for Mapping<T> {
    fn drop(&mut self) {
        // SAFETY: our own mapping, which nothing borrows any more.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), Self::LEN) };
    }
}
