//! The endpoints that a thread used last, so that finding one again takes no lock and no count.

use std::cell::RefCell;
use std::os::fd::RawFd;
use std::sync::Arc;

use super::Caller;
use crate::Endpoint;

const SLOTS: usize = 64;

type Slot = Option<(RawFd, Arc<Endpoint>)>;

/// An entry outlives its descriptor, so whoever uses one checks it.
pub(super) struct Recent(RefCell<[Slot; SLOTS]>);

// SAFETY: only the thread that owns the record touches it, through a `Caller`, which cannot leave that thread.
unsafe impl Sync for Recent {}

impl Default for Recent {
    fn default() -> Self {
        Self(RefCell::new([const { None }; SLOTS]))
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
        // `find` and `task` could make a second `Caller`, and come here again.
        let mut slots = self.thread().recent.0.try_borrow_mut().ok()?;
        let slot = &mut slots[fd as usize % SLOTS];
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_caller_gets_no_second_reference() {
        let again = || {
            Caller::enter().with_recent(3, || panic!("the slot was lent twice"), |_| Some(()));
            None
        };
        assert_eq!(Caller::enter().with_recent(3, again, |_| Some(())), None);
    }
}
