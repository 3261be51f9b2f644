//! Sleeping on shared memory without missing a wake-up.

use crate::atomic::Ordering::{Relaxed, SeqCst};
use crate::atomic::{AtomicU32, fence};

/// Says that a reader is about to sleep on a descriptor, which the writer must then make readable.
///
/// Each side stores, makes a full fence and loads, so at least one of them sees the other's store.
#[derive(Default)]
#[repr(transparent)]
pub struct WakeFlag(AtomicU32);

impl WakeFlag {
    /// Reader: asks to be woken. Look for work once more before sleeping.
    #[inline]
    pub fn raise(&self) {
        self.0.swap(1, Relaxed);
        fence(SeqCst);
    }

    /// Reader: stops asking.
    #[inline]
    pub fn lower(&self) {
        self.0.swap(0, Relaxed);
    }

    /// Writer, after publishing work and a full fence: whether to wake the reader. It is true at
    /// most once for each [`raise`](Self::raise).
    #[inline]
    pub fn take(&self) -> bool {
        self.0.load(Relaxed) != 0 && self.0.swap(0, Relaxed) != 0
    }
}
