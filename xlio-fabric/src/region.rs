//! Memory regions, their keys and their access rights.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use crate::buffer::Buffer;
use crate::counter::Counter;
use crate::error::{Error, Result, invalid};
use crate::memory::Memory;
use crate::progress::Inner;

/// Registered memory. Peers address it by its key and an offset from its start.
///
/// Peers and unfinished operations change the bytes behind the compiler's back, so they are
/// copied in and out, never lent. Dropping the region withdraws its key.
pub struct Region {
    pub(crate) domain: Arc<Inner>,
    pub(crate) memory: Arc<Memory>,
    pub(crate) key: u64,
    pub(crate) counter: Option<Counter>,
}

impl Region {
    /// The key that peers need. It is random unless one was requested.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.memory.len
    }

    /// The first byte, for callers that know when no peer or operation uses the bytes.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.memory.address)
    }

    /// A range to send from or receive into.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Buffer> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.size(),
        };
        if start > end || end > self.size() {
            return Err(invalid(format!(
                "{start}..{end} is outside a region of {} bytes",
                self.size()
            )));
        }
        Ok(Buffer::whole(&self.memory).part(start, end - start))
    }

    /// Copies out the bytes at `offset`.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        let source = self.slice(offset..offset.saturating_add(into.len()))?;
        let _state = self.domain.lock();
        source.copy_to(into);
        Ok(())
    }

    /// Copies out a range.
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<u8>> {
        let source = self.slice(range)?;
        let _state = self.domain.lock();
        Ok(source.to_vec())
    }

    /// Copies `bytes` in at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        if !self.memory.writable {
            return Err(invalid("the region is read-only"));
        }
        let target = self.slice(offset..offset.saturating_add(bytes.len()))?;
        let _state = self.domain.lock();
        target.copy_from(bytes);
        Ok(())
    }

    /// Counts peers' writes and atomics that change it. They then go in frames, so call this
    /// before any peer has the key.
    pub fn count_writes(&mut self, counter: &Counter) -> Result<()> {
        if counter.0.domain.id != self.domain.id {
            return Err(invalid("the counter belongs to another domain"));
        }
        if let Some(region) = self.domain.open()?.shared.regions.get_mut(&self.key) {
            region.counter = Some(counter.0.index);
        }
        self.counter = Some(counter.clone());
        Ok(())
    }

    /// Withdraws the key, as dropping does. [`Error::Busy`] means that a peer on this host was
    /// stopped in the middle of a copy and may yet finish it: memory that the library mapped is
    /// then never unmapped, and memory that the caller registered must not be reused.
    pub fn close(self) -> Result<()> {
        self.withdraw()
    }

    fn withdraw(&self) -> Result<()> {
        match self.domain.lock().withdraw(self.key, &self.memory) {
            true => Ok(()),
            false => Err(Error::Busy),
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        let _ = self.withdraw();
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({} bytes)", self.size())
    }
}
