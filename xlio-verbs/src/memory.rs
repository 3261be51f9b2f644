//! Protection domains and registered memory.

use std::ffi::c_void;
use std::sync::{Arc, Once};

use crate::handle::Handle;
use crate::{Device, Result, sys};

bitflags::bitflags! {
    /// What a device may do with a [`MemoryRegion`], beyond reading it for local requests.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Write what it receives or reads. Remote writes need this too.
        const LOCAL_WRITE = sys::IBV_ACCESS_LOCAL_WRITE;
        /// Write for a peer.
        const REMOTE_WRITE = sys::IBV_ACCESS_REMOTE_WRITE;
        /// Read for a peer.
        const REMOTE_READ = sys::IBV_ACCESS_REMOTE_READ;
        /// Let its writes land in any order: only a completion shows that they are all there.
        /// A kernel or device that cannot do so ignores this.
        const RELAXED_ORDERING = sys::IBV_ACCESS_RELAXED_ORDERING;
    }
}

/// The memory and queues that may be used together. Clones share it.
#[derive(Clone, Debug)]
pub struct ProtectionDomain(Arc<(Handle<sys::ibv_pd>, Device)>);

impl ProtectionDomain {
    /// A new domain.
    pub fn new(device: &Device) -> Result<Self> {
        let verbs = sys::verbs()?;
        // SAFETY: the device is open, and is dropped after the handle.
        let handle = unsafe {
            let domain = (verbs.ibv_alloc_pd)(device.context());
            Handle::new("make a protection domain", domain, verbs.ibv_dealloc_pd)?
        };
        Ok(Self(Arc::new((handle, device.clone()))))
    }

    /// The device that it belongs to.
    pub fn device(&self) -> &Device {
        &self.0.1
    }

    /// The `struct ibv_pd *`, valid while a clone lives.
    pub fn as_ptr(&self) -> *mut c_void {
        self.ptr().cast()
    }

    pub(crate) fn ptr(&self) -> *mut sys::ibv_pd {
        self.0.0.ptr()
    }

    /// Pins `len` bytes at `start` and gives the device keys to them.
    ///
    /// A libibverbs that is too old for [`Access::RELAXED_ORDERING`] registers without it, and
    /// logs one warning.
    ///
    /// # Safety
    /// The memory stays mapped until the region is dropped. With remote access, a peer that has the
    /// key reads or writes it at any time, so no reference to it may be held meanwhile.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        mut access: Access,
    ) -> Result<MemoryRegion> {
        static TOO_OLD: Once = Once::new();
        let verbs = sys::verbs()?;
        if verbs.ibv_reg_mr_iova2.is_none() && access.contains(Access::RELAXED_ORDERING) {
            access -= Access::RELAXED_ORDERING;
            TOO_OLD.call_once(|| {
                tracing::warn!(
                    "the request for relaxed ordering could not be applied: libibverbs is older \
                     than rdma-core 28; continuing with regular ordering"
                );
            });
        }
        // SAFETY: the caller answers for the memory, and the domain is dropped after the handle.
        let (handle, local_key, remote_key) = unsafe {
            // Only this call is sure to drop optional flags that the kernel does not know.
            let region = match verbs.ibv_reg_mr_iova2 {
                Some(register) => {
                    register(self.ptr(), start.cast(), len, start as u64, access.bits())
                }
                None => (verbs.ibv_reg_mr)(self.ptr(), start.cast(), len, access.bits() as i32),
            };
            let handle = Handle::new("register memory", region, verbs.ibv_dereg_mr)?;
            (handle, (*region).lkey, (*region).rkey)
        };
        tracing::debug!(
            "{}: registered {len} bytes at {start:p}: lkey={local_key:#x} access={:#x} {access:?}",
            self.device().name(),
            access.bits()
        );
        Ok(MemoryRegion {
            _handle: handle,
            _domain: self.clone(),
            address: start as u64,
            len,
            local_key,
            remote_key,
            access,
        })
    }
}

/// Memory that a device can reach. Its addresses are the process's own.
#[derive(Debug)]
pub struct MemoryRegion {
    _handle: Handle<sys::ibv_mr>,
    _domain: ProtectionDomain,
    address: u64,
    len: usize,
    local_key: u32,
    remote_key: u32,
    access: Access,
}

impl MemoryRegion {
    /// Where it starts.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The key for this process's requests.
    pub fn local_key(&self) -> u32 {
        self.local_key
    }

    /// The key for a peer's reads and writes.
    pub fn remote_key(&self) -> u32 {
        self.remote_key
    }

    /// The flags that libibverbs was given.
    pub fn access(&self) -> Access {
        self.access
    }

    /// `len` bytes from `offset` on, if they lie inside.
    pub fn segment(&self, offset: usize, len: usize) -> Option<Segment> {
        let fits = offset.checked_add(len)? <= self.len;
        let len = u32::try_from(len).ok().filter(|_| fits)?;
        Some(Segment {
            address: self.address + offset as u64,
            len,
            key: self.local_key,
        })
    }
}

/// Local bytes in a request: `struct ibv_sge`. Leave empty ones out: some devices read 0 as 2 GiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Segment {
    /// Where they start.
    pub address: u64,
    /// How many there are.
    pub len: u32,
    /// The [local key](MemoryRegion::local_key) of a region that has them.
    pub key: u32,
}

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Segment>() == size_of::<sys::ibv_sge>());
    assert!(offset_of!(Segment, len) == offset_of!(sys::ibv_sge, length));
    assert!(offset_of!(Segment, key) == offset_of!(sys::ibv_sge, lkey));
};
