//! What the processes that share a socket after `fork` know of each other.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::thread::{Timespec, futex};
use xlio_shm::{Mapping, Shareable};

#[repr(C)]
struct Slot {
    /// Processes that hold the socket. One that dies is not subtracted, which only costs speed.
    count: AtomicU32,
    /// Whether one of them has it outside the kernel. A futex.
    adopted: AtomicU32,
    /// Whether another wants it back in the kernel.
    wanted: AtomicU32,
}

// SAFETY: only atomics.
unsafe impl Shareable for Slot {}

/// One socket's slot.
#[derive(Clone)]
pub(crate) struct Holders {
    /// Slots in memory that stays shared across `fork`.
    page: Arc<Mapping>,
    index: usize,
}

impl Holders {
    /// Slots with no holder yet.
    pub(crate) fn allocate(count: usize) -> io::Result<impl Iterator<Item = Self>> {
        let page = Arc::new(Mapping::shared_anonymous(count.max(1) * size_of::<Slot>())?);
        Ok((0..count).map(move |index| Self {
            page: page.clone(),
            index,
        }))
    }

    fn slot(&self) -> &Slot {
        self.page.field(self.index * size_of::<Slot>())
    }

    pub(crate) fn join(&self) {
        self.slot().count.fetch_add(1, SeqCst);
    }

    pub(crate) fn leave(&self) {
        self.slot().count.fetch_sub(1, SeqCst);
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.slot().count.load(SeqCst) > 1
    }

    pub(crate) fn set_adopted(&self, adopted: bool) {
        let slot = self.slot();
        slot.adopted.store(adopted.into(), SeqCst);
        if !adopted && slot.wanted.swap(0, SeqCst) != 0 {
            let _ = futex::wake(&slot.adopted, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.slot().wanted.load(SeqCst) != 0
    }

    /// Waits until the adopter has handed back. `remind` prods it, and is false once it is gone.
    pub(crate) fn recall(&self, remind: impl Fn() -> bool) -> bool {
        let slot = self.slot();
        while slot.adopted.load(SeqCst) != 0 {
            slot.wanted.store(1, SeqCst);
            if !remind() {
                return slot.adopted.load(SeqCst) == 0;
            }
            let _ = futex::wait(
                &slot.adopted,
                futex::Flags::empty(),
                1,
                Some(&Timespec {
                    tv_sec: 0,
                    tv_nsec: 50_000_000,
                }),
            );
        }
        slot.wanted.store(0, SeqCst);
        true
    }
}
