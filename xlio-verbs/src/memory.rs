//! Protection domains and registered memory.

use std::ffi::c_void;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex, Once, PoisonError};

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

    /// The one domain that this process keeps on a device for all who ask, so that their keys work together.
    ///
    /// It is never destroyed, and a forked child closes its descriptors. A device that has had a fatal
    /// error is opened again, as by [`Device::open_above`], and gets a new domain.
    pub fn shared(device: &str, min_fd: RawFd) -> Result<Self> {
        static SHARED: Mutex<Vec<ProtectionDomain>> = Mutex::new(Vec::new());
        static HANDLER: Once = Once::new();

        /// An open device would keep the parent's steering rules in force after its death.
        extern "C" fn close_in_child() {
            let Ok(mut shared) = SHARED.try_lock() else {
                return;
            };
            for domain in std::mem::take(&mut *shared).leak() {
                // SAFETY: the device owns them, and is never used or dropped in this process.
                (domain.device().descriptors().into_iter())
                    .for_each(|fd| unsafe { rustix::io::close(fd) });
            }
        }

        // SAFETY: the handler only closes descriptors.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(close_in_child)) });
        let mut shared = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
        let is_it = |it: &&Self| it.device().name() == device && !it.device().is_lost();
        if let Some(domain) = shared.iter().find(is_it) {
            return Ok(domain.clone());
        }
        let domain = Self::new(&Device::open_above(device, min_fd)?)?;
        shared.push(domain.clone());
        Ok(domain)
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
            domain: self.clone(),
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
    domain: ProtectionDomain,
    address: u64,
    len: usize,
    local_key: u32,
    remote_key: u32,
    access: Access,
}

impl MemoryRegion {
    /// The domain in which its keys hold.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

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
