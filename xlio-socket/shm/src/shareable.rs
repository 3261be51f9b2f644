//! Types and copies that stay sound while another process changes their bytes.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::wake::WakeFlag;

/// Copies bytes that others may be reading or writing. A race garbles the copy, and nothing else.
///
/// With Rust's own copies a race is undefined behaviour. This calls `memmove` through a pointer that
/// the compiler cannot see through, so it must allow for a copy made of relaxed atomic bytes.
///
/// # Safety
/// `from` is readable and `to` is writable for `len` bytes.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        match len > VECTOR_COPY && is_slow_for_rep_movsb(from, to, len) {
            true => copy_in_pieces(from, to, len),
            false => memmove(from, to, len),
        }
    }
}

/// glibc copies this much with vector registers, and more with `rep movsb`.
const VECTOR_COPY: usize = 2048;

/// On AMD's Zen 3 that instruction is twenty times slower if the target lies just after the source
/// within a page. A large buffer from `malloc` starts 16 bytes into its page, and a ring at 0.
#[inline(always)]
fn is_slow_for_rep_movsb(from: *const u8, to: *mut u8, len: usize) -> bool {
    let distance = to.addr().wrapping_sub(from.addr());
    cfg!(target_arch = "x86_64") && (1..32).contains(&(distance % 4096)) && distance >= len
}

/// # Safety
/// As for [`copy`], and `to` does not start within the source.
unsafe fn copy_in_pieces(from: *const u8, to: *mut u8, len: usize) {
    for start in (0..len).step_by(VECTOR_COPY) {
        // SAFETY: the piece lies within both ranges.
        unsafe { memmove(from.add(start), to.add(start), VECTOR_COPY.min(len - start)) };
    }
}

/// # Safety
/// As for [`copy`].
#[inline(always)]
unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
    type Memmove = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
    static MEMMOVE: Memmove = libc::memmove;
    // SAFETY: the static is always readable, and the rest is the caller's promise.
    unsafe { (&raw const MEMMOVE).read_volatile()(to.cast(), from.cast(), len) };
}

/// A type for which any bytes are valid, and whose bytes may change while it is borrowed.
///
/// # Safety
/// It has a fixed layout, and all its fields are `Shareable`.
pub unsafe trait Shareable: Sync {}

// SAFETY: an atomic integer.
unsafe impl Shareable for AtomicU16 {}
// SAFETY: an atomic integer.
unsafe impl Shareable for AtomicU32 {}
// SAFETY: an atomic integer.
unsafe impl Shareable for AtomicU64 {}
// SAFETY: an atomic integer.
unsafe impl Shareable for WakeFlag {}
// SAFETY: its elements are.
unsafe impl<T: Shareable, const N: usize> Shareable for [T; N] {}

/// A value with two cache lines to itself, since processors fetch them in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct CacheAligned<T>(pub T);

// SAFETY: its field is.
unsafe impl<T: Shareable> Shareable for CacheAligned<T> {}

impl<T> Deref for CacheAligned<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// Bytes in shared memory. A copy that would leave them does nothing, so that a position which the
/// peer has made up cannot cause a panic.
#[repr(transparent)]
pub struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

// SAFETY: they are reached only through `copy` and raw pointers.
unsafe impl<const N: usize> Sync for Bytes<N> {}
// SAFETY: any bytes are valid, and the cell lets them change.
unsafe impl<const N: usize> Shareable for Bytes<N> {}

impl<const N: usize> Bytes<N> {
    /// The first byte.
    #[inline(always)]
    pub fn start(&self) -> *mut u8 {
        self.0.get().cast()
    }

    #[inline(always)]
    fn range(&self, offset: usize, len: usize) -> Option<*mut u8> {
        (offset <= N && len <= N - offset).then(|| self.start().wrapping_add(offset))
    }

    /// Copies bytes out.
    #[inline(always)]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        if let Some(from) = self.range(offset, into.len()) {
            // SAFETY: both ranges have that many bytes.
            unsafe { copy(from, into.as_mut_ptr(), into.len()) };
        }
    }

    /// Copies bytes in.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        if let Some(to) = self.range(offset, bytes.len()) {
            // SAFETY: both ranges have that many bytes.
            unsafe { copy(bytes.as_ptr(), to, bytes.len()) };
        }
    }

    /// Brings a byte's line into the cache. Unlike a prefetch, the processor cannot drop this.
    #[inline(always)]
    pub fn load_line(&self, offset: usize) {
        if let Some(byte) = self.range(offset, 1) {
            // SAFETY: it is inside the cell, and its value is not used.
            unsafe { byte.cast::<MaybeUninit<u8>>().read_volatile() };
        }
    }

    /// Sets one byte to zero.
    #[inline(always)]
    pub fn clear(&self, offset: usize) {
        if let Some(byte) = self.range(offset, 1) {
            // SAFETY: it is inside the cell.
            unsafe { AtomicU8::from_ptr(byte) }.store(0, Relaxed);
        }
    }
}

#[test]
fn a_copy_is_right_at_any_distance() {
    for (from, to) in [
        (0, 8208),
        (8192, 16),
        (0, 16),
        (4080, 0),
        (0, 4112),
        (0, 8192),
    ] {
        let mut bytes = Vec::from_iter((0..16_000u32).map(|index| (index % 251) as u8));
        let mut expected = bytes.clone();
        expected.copy_within(from..from + 5000, to);
        let start = bytes.as_mut_ptr();
        // SAFETY: both ranges lie within the vector.
        unsafe { copy(start.add(from), start.add(to), 5000) };
        assert!(bytes == expected, "from {from} to {to}");
    }
}
