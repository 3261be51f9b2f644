//! What the processes that share a socket after `fork` know of each other.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use rustix::net::SendFlags;
use rustix::thread::{Timespec, futex};
use xlio_host::PrivateFd;
use xlio_shm::{Mapping, Shareable};
use xlio_socket::Holders;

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

/// How often a child that waits for a socket asks again, and so finds out whether its parent lives.
const REMINDER: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

/// One socket's slot, as one process sees it.
pub(super) struct SharedSocket {
    /// Slots in memory that stays shared across `fork`.
    page: Arc<Mapping>,
    index: usize,
    /// Whether the slot counts this process.
    is_counted: bool,
    /// Wakes the process that had it outside the kernel when this one was forked.
    pub(super) adopter: Option<Arc<PrivateFd>>,
}

impl SharedSocket {
    /// Slots with no holder yet.
    pub(super) fn allocate(count: usize) -> io::Result<impl Iterator<Item = Self>> {
        let page = Arc::new(Mapping::shared_anonymous(count * size_of::<Slot>())?);
        Ok((0..count).map(move |index| Self {
            page: page.clone(),
            index,
            is_counted: false,
            adopter: None,
        }))
    }

    fn slot(&self) -> &Slot {
        self.page.field(self.index * size_of::<Slot>())
    }

    /// Counts the child that is about to be made.
    pub(super) fn add_child(&self) {
        self.slot().count.fetch_add(self.is_counted.into(), SeqCst);
    }

    pub(super) fn is_wanted(&self) -> bool {
        self.slot().wanted.load(SeqCst) != 0
    }

    /// False if the adopter is gone.
    fn wake_adopter(&self) -> bool {
        let sent = (self.adopter.as_deref())
            .map(|line| rustix::net::send(line, &[0], SendFlags::NOSIGNAL));
        matches!(sent, Some(Ok(_) | Err(rustix::io::Errno::AGAIN)))
    }
}

impl Holders for SharedSocket {
    fn is_shared(&self) -> bool {
        self.slot().count.load(SeqCst) > 1
    }

    fn set_holding(&mut self, holds: bool) {
        match (std::mem::replace(&mut self.is_counted, holds), holds) {
            (false, true) => self.slot().count.fetch_add(1, SeqCst),
            (true, false) => self.slot().count.fetch_sub(1, SeqCst),
            _ => 0,
        };
    }

    fn set_adopted(&self, adopted: bool) {
        let slot = self.slot();
        slot.adopted.store(adopted.into(), SeqCst);
        if !adopted && slot.wanted.swap(0, SeqCst) != 0 {
            let _ = futex::wake(&slot.adopted, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    fn recall(&self) -> bool {
        let slot = self.slot();
        while slot.adopted.load(SeqCst) != 0 {
            slot.wanted.store(1, SeqCst);
            if !self.wake_adopter() {
                return slot.adopted.load(SeqCst) == 0;
            }
            let _ = futex::wait(&slot.adopted, futex::Flags::empty(), 1, Some(&REMINDER));
        }
        slot.wanted.store(0, SeqCst);
        true
    }
}
