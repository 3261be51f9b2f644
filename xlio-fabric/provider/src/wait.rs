//! Wait objects of completion queues and counters.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use xlio_fabric_abi::*;

use crate::object::{Errno, INVALID, Result, UNSUPPORTED};

pub struct WaitObject {
    kind: c_int,
    descriptor: Option<Arc<OwnedFd>>,
}

impl WaitObject {
    pub fn new(kind: c_int, descriptor: impl FnOnce() -> Result<Arc<OwnedFd>>) -> Result<Self> {
        let descriptor = match kind {
            FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD => None,
            FI_WAIT_FD => Some(descriptor()?),
            _ => return Err(UNSUPPORTED),
        };
        Ok(Self { kind, descriptor })
    }

    /// `FI_GETWAIT` and `FI_GETWAITOBJ`.
    ///
    /// # Safety
    /// `argument` is what `command` demands.
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        let value = match command {
            FI_GETWAITOBJ => self.kind,
            FI_GETWAIT => self
                .descriptor
                .as_ref()
                .ok_or(Errno(libc::ENODATA))?
                .as_raw_fd(),
            _ => return Err(UNSUPPORTED),
        };
        // SAFETY: both commands take a pointer to an integer.
        *unsafe { argument.cast::<c_int>().as_mut() }.ok_or(INVALID)? = value;
        Ok(())
    }
}

/// A negative number of milliseconds means for ever.
pub fn timeout(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}
