//! Ordering memory against the adapter.
//!
//! Rust's fences do not do: on x86-64 they leave write-combined stores unordered, and on AArch64
//! they cover only the processors.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! barrier {
    (x86_64: $x86:literal, aarch64: $arm:literal) => {
        // SAFETY: it only orders memory, for the compiler too.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!($x86, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!($arm, options(nostack, preserves_flags));
        }
    };
}

/// No ring opens on other processors.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
macro_rules! barrier {
    ($($any:tt)*) => {};
}

pub const IS_IMPLEMENTED: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// Orders WQEs before the doorbell record that covers them.
#[inline(always)]
pub fn to_device() {
    barrier!(x86_64: "", aarch64: "dmb oshst");
}

/// Orders reading a CQE's owner bit before the rest of it, and that before the doorbell record that frees it.
#[inline(always)]
pub fn from_device() {
    barrier!(x86_64: "", aarch64: "dmb oshld");
}

/// Writes a doorbell register, after everything before it and without lingering in a buffer.
///
/// # Safety
/// `register` is a doorbell register in a mapped UAR page.
#[inline(always)]
pub unsafe fn ring_doorbell(register: *mut u64, value: u64) {
    barrier!(x86_64: "sfence", aarch64: "dsb st");
    // SAFETY: passed on to the caller.
    unsafe { register.write_volatile(value) };
    barrier!(x86_64: "sfence", aarch64: "dsb st");
}
