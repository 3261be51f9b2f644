//! The protocol's atomics, for which loom's stand in when it is checked.

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

pub(crate) use xlio_shm::WakeFlag;

/// A full fence that follows a read-modify-write, which on x86-64 is one already.
#[inline]
pub(crate) fn fence_after_update() {
    if cfg!(target_arch = "x86_64") {
        std::sync::atomic::compiler_fence(Ordering::SeqCst);
    } else {
        fence(Ordering::SeqCst);
    }
}
