//! Bytes that may change while they are in use.
//!
//! Peers, adapters and the other users of a mapped file write to a region whenever they like, so a
//! `&[u8]` into one would be undefined behaviour. Links get these types instead, which can only be
//! copied or given to the kernel.

use std::io::{IoSlice, IoSliceMut};
use std::marker::PhantomData;
use std::{mem, ptr};

use libc::iovec;

/// Bytes to send.
#[derive(Clone, Copy)]
pub struct Span<'a> {
    bytes: *const [u8],
    is_shared: bool,
    owner: PhantomData<&'a [u8]>,
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline(always)]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow keeps them readable and unchanged.
        unsafe { Self::new(bytes, false) }
    }
}

impl Default for Span<'_> {
    fn default() -> Self {
        Self::from(&[][..])
    }
}

impl<'a> Span<'a> {
    /// # Safety
    /// The bytes are readable for `'a`, and stay unchanged unless they are shared.
    #[inline(always)]
    pub unsafe fn new(bytes: *const [u8], is_shared: bool) -> Self {
        Self {
            bytes,
            is_shared,
            owner: PhantomData,
        }
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.bytes.len()
    }

    /// At most the first `len` bytes.
    #[inline(always)]
    pub fn take(self, len: usize) -> Self {
        let bytes = ptr::slice_from_raw_parts(self.bytes.cast(), len.min(self.len()));
        Self { bytes, ..self }
    }

    /// What follows the first `len` bytes, if anything.
    #[inline(always)]
    pub fn skip(self, len: usize) -> Self {
        let len = len.min(self.len());
        let start = self.bytes.cast::<u8>().wrapping_add(len);
        let bytes = ptr::slice_from_raw_parts(start, self.len() - len);
        Self { bytes, ..self }
    }

    /// `None` if others may change the bytes.
    #[inline]
    pub fn as_slice(self) -> Option<&'a [u8]> {
        // SAFETY: they are readable, and do not change.
        (!self.is_shared).then(|| unsafe { &*self.bytes })
    }

    /// # Safety
    /// Only the kernel reads through the result.
    #[inline]
    pub unsafe fn as_io_slice(self) -> IoSlice<'a> {
        let (iov_base, iov_len) = (self.bytes.cast_mut().cast(), self.len());
        // SAFETY: an `IoSlice` is an `iovec`, and no reference until it is dereferenced.
        unsafe { mem::transmute::<iovec, IoSlice<'a>>(iovec { iov_base, iov_len }) }
    }
}

/// Room to receive into. It shrinks from the front as it is filled.
pub struct SpanMut<'a> {
    start: *mut u8,
    len: usize,
    owner: PhantomData<&'a mut [u8]>,
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline(always)]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the borrow keeps them writable.
        unsafe { Self::new(bytes) }
    }
}

impl SpanMut<'_> {
    /// # Safety
    /// The bytes are writable for as long as the result lasts.
    #[inline(always)]
    pub unsafe fn new(bytes: *mut [u8]) -> Self {
        Self {
            start: bytes.cast(),
            len: bytes.len(),
            owner: PhantomData,
        }
    }

    /// The room that is left.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// At most the first `len` bytes.
    #[inline(always)]
    pub fn take(self, len: usize) -> Self {
        let len = len.min(self.len);
        Self { len, ..self }
    }

    /// Copies in as much of `from` as fits, and says how much that is.
    #[inline(always)]
    pub fn fill<'b>(&mut self, from: impl Into<Span<'b>>) -> usize {
        let from = from.into().take(self.len);
        // SAFETY: both have that many bytes.
        unsafe { xlio_shm::copy(from.bytes.cast(), self.start, from.len()) };
        (self.start, self.len) = (self.start.wrapping_add(from.len()), self.len - from.len());
        from.len()
    }

    /// The same from `parts`, leaving out their first `skip` bytes.
    #[inline]
    pub fn gather(mut self, parts: &[Span<'_>], mut skip: usize) -> usize {
        let mut filled = 0;
        for &part in parts {
            if skip < part.len() && self.len != 0 {
                filled += self.fill(part.skip(skip));
            }
            skip = skip.saturating_sub(part.len());
        }
        filled
    }

    /// # Safety
    /// Only the kernel writes through the result.
    #[inline]
    pub unsafe fn as_io_slice(&mut self) -> IoSliceMut<'_> {
        let (iov_base, iov_len) = (self.start.cast(), self.len);
        // SAFETY: an `IoSliceMut` is an `iovec`, and no reference until it is dereferenced.
        unsafe { mem::transmute::<iovec, IoSliceMut<'_>>(iovec { iov_base, iov_len }) }
    }
}

/// The bytes of all the parts.
pub fn total(parts: &[Span<'_>]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}
