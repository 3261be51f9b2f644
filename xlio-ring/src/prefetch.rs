//! Cache prefetching for crates that forbid `unsafe`.

/// Starts to load all of `value` into the cache. A hint, which does nothing on other processors than x86-64.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    prefetch_front(value, size_of::<T>());
}

/// Like [`prefetch`], for only the first `bytes` of a value whose busiest fields come first.
#[inline(always)]
pub fn prefetch_front<T>(value: &T, bytes: usize) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..bytes + 64 - align_of::<T>().min(64)).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let line = std::ptr::from_ref(value).cast::<i8>().wrapping_add(offset);
        // SAFETY: every x86-64 has SSE, and a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(line) };
    }
    let _ = (value, bytes);
}
