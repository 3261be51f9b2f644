//! The endpoints that a thread used last, so that finding one again takes no lock and no count.

use std::cell::UnsafeCell;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::Caller;
use crate::Endpoint;

const SLOTS: usize = 64;

type Slot = Option<(RawFd, Arc<Endpoint>)>;

/// An entry outlives its descriptor, so whoever uses one checks it.
pub(super) struct Recent(UnsafeCell<[Slot; SLOTS]>);

// SAFETY: only the thread that owns the record touches it, through its one `Caller`.
unsafe impl Sync for Recent {}

impl Default for Recent {
    fn default() -> Self {
        Self(UnsafeCell::new([const { None }; SLOTS]))
    }
}

impl std::fmt::Debug for Recent {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Recent").finish_non_exhaustive()
    }
}

impl Caller {
    /// Runs `task` on the endpoint that `fd` had. It gives `None` if that is out of date.
    #[inline(always)]
    pub(crate) fn with_recent<T>(
        &mut self,
        fd: RawFd,
        find: impl FnOnce() -> Option<Arc<Endpoint>>,
        task: impl FnOnce(&Arc<Endpoint>) -> Option<T>,
    ) -> Option<T> {
        // SAFETY: as for `Sync`, and the caller is borrowed exclusively.
        let slot = unsafe { &mut (*self.thread().recent.0.get())[fd as usize % SLOTS] };
        let endpoint = match slot {
            Some((known, endpoint)) if *known == fd && !endpoint.is_pinned() => endpoint,
            _ => &mut slot.insert((fd, find()?)).1,
        };
        let result = task(endpoint);
        // One that is on the kernel for good no longer comes this way.
        if result.is_none() || endpoint.is_pinned() {
            *slot = None;
        }
        result
    }
}
