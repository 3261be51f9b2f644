//! Memory regions.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use xlio_fabric::{Access, Buffer, Domain};
use xlio_fabric_abi::*;

use crate::counter::Counter;
use crate::object::{Class, Errno, INVALID, Result, UNSUPPORTED, status};

pub static OPS: MrOps = MrOps {
    size: size_of::<MrOps>(),
    reg: register,
    regv: register,
    regattr,
};

/// Its descriptor (`fi_mr_desc`) is its own address.
pub struct Region(Mutex<State>);

struct State {
    region: Option<xlio_fabric::Region>,
    /// Keeps a bound counter from being closed.
    counter: Option<Arc<()>>,
}

impl Region {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The bytes as a part of the region, which an RDMA adapter can reach, if they are inside it.
    pub fn buffer(&self, start: *mut c_void, len: usize) -> Option<Buffer> {
        let state = self.lock();
        let region = state.region.as_ref()?;
        let offset = start.addr().checked_sub(region.as_ptr().addr())?;
        region.slice(offset..offset.checked_add(len)?).ok()
    }
}

impl Class for Region {
    type Header = Mr;
    const CLASS: usize = FI_CLASS_MR;

    fn close(&mut self) -> Result {
        Ok(self
            .lock()
            .region
            .take()
            .map_or(Ok(()), xlio_fabric::Region::close)?)
    }

    unsafe fn bind(&self, other: *mut Fid, flags: u64) -> Result {
        // SAFETY: the caller's promise.
        match unsafe { other.as_ref() }.ok_or(INVALID)?.class {
            FI_CLASS_CNTR if flags != FI_REMOTE_WRITE => Err(Errno(FI_EBADFLAGS)),
            FI_CLASS_CNTR => {
                // SAFETY: the class says what it is.
                let (counter, mut state) = (unsafe { Counter::of(other) }, self.lock());
                state
                    .region
                    .as_mut()
                    .ok_or(INVALID)?
                    .count_writes(&counter.inner)?;
                state.counter = Some(counter.bindings.clone());
                Ok(())
            }
            // A region serves every endpoint of its domain.
            FI_CLASS_EP => Ok(()),
            _ => Err(INVALID),
        }
    }

    unsafe fn control(&self, command: c_int, _: *mut c_void) -> Result {
        (command == FI_ENABLE).then_some(()).ok_or(UNSUPPORTED)
    }
}

/// How a call names its memory: by a first byte and a length, or by a list of buffers.
trait Place {
    /// # Safety
    /// A list has `count` entries.
    unsafe fn range(self, count: usize) -> Result<(*mut c_void, usize)>;
}

impl Place for *mut c_void {
    unsafe fn range(self, len: usize) -> Result<(*mut c_void, usize)> {
        Ok((self, len))
    }
}

impl Place for *const libc::iovec {
    unsafe fn range(self, count: usize) -> Result<(*mut c_void, usize)> {
        // SAFETY: the caller's promise.
        let part = (count == 1).then(|| unsafe { *self }).ok_or(INVALID)?;
        Ok((part.iov_base, part.iov_len))
    }
}

/// `fi_mr_reg` and `fi_mr_regv`.
unsafe extern "C" fn register(
    fid: *mut Fid,
    place: impl Place,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    status(|| {
        if flags & !FI_RMA_EVENT != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        // SAFETY: the caller's promise.
        let (start, len) = unsafe { place.range(count) }?;
        if offset != 0 || (start.is_null() && len != 0) {
            return Err(INVALID);
        }
        let mut rights = Access::empty();
        rights.set(Access::REMOTE_READ, access & FI_REMOTE_READ != 0);
        rights.set(Access::REMOTE_WRITE, access & FI_REMOTE_WRITE != 0);
        // SAFETY: the caller keeps the memory until it closes the region.
        unsafe {
            // A key that no peer can use is ignored, so that local regions may all ask for 0.
            let region = Domain::of(fid).register(
                start.cast(),
                len,
                rights,
                (!rights.is_empty()).then_some(key),
            )?;
            let state = State {
                region: Some(region),
                counter: None,
            };
            Region(Mutex::new(state)).publish(context, out, |fid| Mr {
                fid,
                mem_desc: ptr::null_mut(),
                key,
            })?;
            (*(*out).cast::<Mr>()).mem_desc = (*out).cast();
            Ok(())
        }
    })
}

unsafe extern "C" fn regattr(
    fid: *mut Fid,
    attributes: *const MrAttr,
    flags: u64,
    out: *mut *mut Fid,
) -> c_int {
    // SAFETY: the caller's promise. Only the fields that every version has are read.
    unsafe {
        let a = attributes;
        if (*a).auth_key_size != 0 {
            return status(|| Err(UNSUPPORTED));
        }
        register(
            fid,
            (*a).mr_iov,
            (*a).iov_count,
            (*a).access,
            (*a).offset,
            (*a).requested_key,
            flags,
            out,
            (*a).context,
        )
    }
}
