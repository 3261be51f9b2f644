//! Copying to and from memory that is shared with a peer. Either side may change meanwhile.

use xlio_shm::copy;

/// From this size a write would only push the writer's own data out of its cache.
pub(crate) const UNCACHED_FROM: usize = 2 << 20;

/// A word at any address.
#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned(u64);

/// Loads a word exactly once. The compiler could repeat a plain load, and so use a value other than
/// the one that was checked.
///
/// # Safety
/// Eight bytes at `from` are readable.
#[inline(always)]
pub(crate) unsafe fn load_word(from: *const u8) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { from.cast::<Unaligned>().read_volatile() }.0
}

/// Copies without a call if there are 8 to 16 bytes, as in most small messages.
///
/// # Safety
/// As for [`xlio_shm::copy`].
#[inline(always)]
pub(crate) unsafe fn copy_short(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise, and both words lie inside the `len` bytes.
    unsafe {
        if (8..=16).contains(&len) {
            for at in [0, len - 8] {
                let word = Unaligned(load_word(from.add(at)));
                to.add(at).cast::<Unaligned>().write_volatile(word);
            }
        } else {
            copy(from, to, len);
        }
    }
}

/// Copies with stores that bypass the cache, where the processor has them.
///
/// # Safety
/// As for [`xlio_shm::copy`].
pub(crate) unsafe fn uncached(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX; the rest is the caller's promise.
        return unsafe { stream(from, to, len) };
    }
    // SAFETY: the caller's promise.
    unsafe { copy(from, to, len) }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    let head = to.align_offset(64).min(len);
    let tail = head + (len - head) / 64 * 64;
    // SAFETY: every access is below `len`, and the streamed ones are aligned. They are in assembly
    // because a race is no undefined behaviour there. The fence orders them before whatever
    // announces the data.
    unsafe {
        copy(from, to, head);
        for at in (head..tail).step_by(64) {
            std::arch::asm!(
                "vmovdqu {low}, [{from} + {at}]",
                "vmovdqu {high}, [{from} + {at} + 32]",
                "vmovntdq [{to} + {at}], {low}",
                "vmovntdq [{to} + {at} + 32], {high}",
                from = in(reg) from,
                to = in(reg) to,
                at = in(reg) at,
                low = out(ymm_reg) _,
                high = out(ymm_reg) _,
                options(nostack, preserves_flags),
            );
        }
        std::arch::x86_64::_mm_sfence();
        std::arch::x86_64::_mm256_zeroupper();
        copy(from.add(tail), to.add(tail), len - tail);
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
