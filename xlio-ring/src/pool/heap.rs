//! Pool memory from the allocator, for builds with no Linux back end.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ptr::NonNull;

pub(crate) struct Mapping(NonNull<u8>, Layout);

// SAFETY: it owns plain memory, and hands out only a raw pointer.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

pub(crate) fn anonymous(len: usize) -> Result<Mapping, ()> {
    let layout = Layout::from_size_align(len.max(1), 16).map_err(drop)?;
    // SAFETY: the size is not zero.
    let start = NonNull::new(unsafe { alloc_zeroed(layout) }).ok_or(())?;
    Ok(Mapping(start, layout))
}

impl Mapping {
    pub fn start(&self) -> *mut u8 {
        self.0.as_ptr()
    }

    pub fn len(&self) -> usize {
        self.1.size()
    }

    /// The allocator cannot take back part of an allocation.
    pub unsafe fn discard(&self, _offset: usize, _len: usize) {}
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { dealloc(self.0.as_ptr(), self.1) }
    }
}
