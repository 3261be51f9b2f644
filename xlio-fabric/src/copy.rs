//! Copying to and from memory that is shared with a peer.

/// From this size a write would only push the writer's own data out of its cache.
pub(crate) const UNCACHED_FROM: usize = 2 << 20;

/// Copies without a call if there are 8 to 16 bytes, as in most small messages.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
#[inline(always)]
pub(crate) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise, and both words lie inside the `len` bytes.
    unsafe {
        if (8..=16).contains(&len) {
            from.copy_to_nonoverlapping(to, 8);
            from.add(len - 8).copy_to_nonoverlapping(to.add(len - 8), 8);
        } else {
            from.copy_to_nonoverlapping(to, len);
        }
    }
}

/// Copies with stores that bypass the cache, where the processor has them.
///
/// # Safety
/// As for [`std::ptr::copy_nonoverlapping`].
pub(crate) unsafe fn uncached(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX; the rest is the caller's promise.
        return unsafe { stream(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { from.copy_to_nonoverlapping(to, len) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    let head = to.align_offset(64).min(len);
    let tail = head + (len - head) / 64 * 64;
    // SAFETY: every access is below `len`, and the streamed ones are aligned. The fence orders
    // them before whatever announces the data.
    unsafe {
        from.copy_to_nonoverlapping(to, head);
        let (mut source, mut target) = (
            from.add(head).cast::<__m256i>(),
            to.add(head).cast::<__m256i>(),
        );
        let end = to.add(tail).cast();
        while target != end {
            let (low, high) = (
                _mm256_loadu_si256(source),
                _mm256_loadu_si256(source.add(1)),
            );
            _mm256_stream_si256(target, low);
            _mm256_stream_si256(target.add(1), high);
            (source, target) = (source.add(2), target.add(2));
        }
        _mm_sfence();
        from.add(tail)
            .copy_to_nonoverlapping(to.add(tail), len - tail);
    }
}

#[test]
fn copies_exactly_at_every_alignment() {
    let source: Vec<u8> = (1..=255).collect();
    for (start, len) in (0..70).flat_map(|start| [0, 1, 63, 64, 65, 200].map(|len| (start, len))) {
        let mut target = [0; 300];
        // SAFETY: both ranges are inside their arrays.
        unsafe { uncached(source.as_ptr(), target[start..].as_mut_ptr(), len) };
        assert_eq!(target[start..start + len], source[..len]);
        assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
    }
}
