//! The memory keys (lkeys) of one port: for the pool's regions, and for memory that the caller registers.

use std::collections::BTreeMap;
use std::io;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use xlio_verbs::fork::Permit;
use xlio_verbs::{Access, MemoryRegion, ProtectionDomain};

use crate::Pool;

/// Callers' memory, which any ring in the same domain may deregister.
static CALLERS: Mutex<Vec<Registration>> = Mutex::new(Vec::new());

struct Registration {
    /// It ends with these [`Keys`] at the latest.
    owner: u64,
    key: u32,
    region: MemoryRegion,
}

fn callers() -> MutexGuard<'static, Vec<Registration>> {
    CALLERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Keys {
    /// The lkey of each of the pool's regions, big-endian as in a data segment.
    pub regions: Vec<[u8; 4]>,
    own: Vec<MemoryRegion>,
    /// Names it in [`CALLERS`].
    id: u64,
    /// The lkeys of the caller's memory, by the key that the caller was given.
    callers: BTreeMap<u32, u32>,
    /// With several adapters the caller's key is only the first one's.
    translates: bool,
    ordering: Access,
    /// RLIMIT_MEMLOCK has refused a region, so asking again would only cost a system call.
    is_at_limit: bool,
    pub domain: ProtectionDomain,
}

pub fn permit() -> io::Result<Permit> {
    Permit::take()
        .ok_or_else(|| io::Error::new(io::ErrorKind::WouldBlock, "another thread is forking"))
}

impl Keys {
    pub fn new(domain: ProtectionDomain, relaxed: bool, translates: bool) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        let ordering = if relaxed {
            Access::RELAXED_ORDERING
        } else {
            Access::empty()
        };
        Self {
            regions: Vec::new(),
            own: Vec::new(),
            id: IDS.fetch_add(1, Relaxed),
            callers: BTreeMap::new(),
            translates,
            ordering,
            is_at_limit: false,
            domain,
        }
    }

    /// Registers the regions that the pool has gained. The adapter writes only to the first.
    #[cold]
    pub fn register_pool(&mut self, pool: &Pool) -> xlio_verbs::Result<()> {
        for (index, memory) in pool
            .regions()
            .enumerate()
            .take(u16::MAX.into())
            .skip(self.own.len())
        {
            let writes = if index == 0 {
                Access::LOCAL_WRITE
            } else {
                Access::empty()
            };
            // SAFETY: the ring drops its ports before its pool, and a peer has no access.
            let region = unsafe {
                self.domain
                    .register(memory.cast(), memory.len(), writes | self.ordering)?
            };
            self.regions.push(region.local_key().to_be_bytes());
            self.own.push(region);
        }
        Ok(())
    }

    #[cold]
    pub fn of_new_region(&mut self, region: u16, pool: &Pool) -> io::Result<[u8; 4]> {
        if self.is_at_limit {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        let _permit = permit()?;
        (self.register_pool(pool))
            .inspect_err(|error| self.is_at_limit = error.errno() == Some(libc::ENOMEM))?;
        self.regions
            .get(usize::from(region))
            .copied()
            .ok_or(io::ErrorKind::OutOfMemory.into())
    }

    /// # Safety
    /// As for [`Ring::register`](crate::Ring::register).
    pub unsafe fn register(
        &mut self,
        memory: NonNull<[u8]>,
        known_as: Option<u32>,
    ) -> io::Result<u32> {
        // SAFETY: passed on to the caller. The adapter only reads it.
        let region = unsafe {
            self.domain
                .register(memory.as_ptr().cast(), memory.len(), Access::empty())?
        };
        let key = known_as.unwrap_or(region.local_key());
        if self.translates {
            self.callers.insert(key, region.local_key());
        }
        let owner = self.id;
        callers().push(Registration { owner, key, region });
        Ok(key)
    }

    pub fn deregister(&mut self, key: u32) {
        self.callers.remove(&key);
        callers().retain(|it| it.key != key || it.region.domain().as_ptr() != self.domain.as_ptr());
    }

    /// This adapter's key for borrowed bytes. The caller may have registered them itself.
    #[inline]
    pub fn borrowed(&self, key: u32) -> [u8; 4] {
        let own = self.translates.then(|| self.callers.get(&key)).flatten();
        own.unwrap_or(&key).to_be_bytes()
    }
}

impl Drop for Keys {
    fn drop(&mut self) {
        callers().retain(|it| it.owner != self.id);
    }
}
