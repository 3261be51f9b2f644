//! Domains and memory regions.

use std::ffi::{c_int, c_void};
use std::ptr;

use xlio_fabric::{Access, Fabric, Options, Query, interfaces};
use xlio_fabric_abi::{self as abi, *};

use crate::object::{Class, Errno, INVALID, Result, UNSUPPORTED, explain, status, unsupported};
use crate::{endpoint, queue, vector};

pub struct Domain(pub xlio_fabric::Domain);

impl Class for Domain {
    type Header = abi::Domain;
    const CLASS: usize = FI_CLASS_DOMAIN;

    fn close(&mut self) -> Result {
        Ok(self.0.close()?)
    }
}

static OPS: DomainOps = DomainOps {
    size: size_of::<DomainOps>(),
    av_open: vector::open,
    cq_open: queue::open,
    endpoint: endpoint::open,
    scalable_ep: unsupported,
    cntr_open: unsupported,
    poll_open: unsupported,
    stx_ctx: unsupported,
    srx_ctx: unsupported,
    query_atomic: unsupported,
    query_collective: unsupported,
    endpoint2: endpoint::open_with_flags,
};

static MR_OPS: MrOps = MrOps {
    size: size_of::<MrOps>(),
    reg: register,
    regv: register,
    regattr,
};

pub unsafe extern "C" fn open(
    fabric: *mut Fid,
    info: *mut Info,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { open_with_flags(fabric, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    _: *mut Fid,
    info: *mut Info,
    out: *mut *mut Fid,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    status(|| {
        if flags != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        // SAFETY: the caller's promise.
        let (source, class) = unsafe {
            (
                read_socket_address((*info).src_addr),
                (*info)
                    .domain_attr
                    .as_ref()
                    .map_or(0, |domain| domain.tclass),
            )
        };
        let mut query = Query::new().provider(xlio_fabric::Provider::Tcp);
        if let Some(source) = source {
            query = query.node(&source.ip().to_string());
        }
        let interface = interfaces(&query)?
            .into_iter()
            .next()
            .ok_or(Errno(libc::EADDRNOTAVAIL))?;
        let mut options = Options::default();
        options.same_host_shm = true;
        options.traffic_class = (class & FI_TC_DSCP != 0).then_some((class as u8) << 2);
        let domain = options
            .with_env()
            .and_then(|options| Fabric::open(&interface).domain(options))
            .map_err(explain)?;
        // SAFETY: the caller's promise.
        unsafe {
            Domain(domain).publish(context, out, |fid| abi::Domain {
                fid,
                ops: &OPS,
                mr: &MR_OPS,
            })
        }
    })
}

struct Region(Option<xlio_fabric::Region>);

impl Class for Region {
    type Header = Mr;
    const CLASS: usize = FI_CLASS_MR;

    fn close(&mut self) -> Result {
        Ok(self.0.take().map_or(Ok(()), xlio_fabric::Region::close)?)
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
        if flags != 0 {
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
            let region = Domain::of(fid).0.register(
                start.cast(),
                len,
                rights,
                (!rights.is_empty()).then_some(key),
            )?;
            Region(Some(region)).publish(context, out, |fid| Mr {
                fid,
                mem_desc: ptr::null_mut(),
                key,
            })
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
