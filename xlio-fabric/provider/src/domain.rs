//! Domains.

use std::ffi::{c_int, c_void};

use xlio_fabric::{Fabric, Provider, Query, interfaces};
use xlio_fabric_abi::{self as abi, *};

use crate::info::VERBS_PREFIX;
use crate::object::{Class, Errno, explain, status, text, unsupported};
use crate::{atomic, counter, endpoint_calls, queue, region, settings, vector};

static OPS: DomainOps = DomainOps {
    size: size_of::<DomainOps>(),
    av_open: vector::open,
    cq_open: queue::open,
    endpoint: endpoint_calls::open,
    scalable_ep: unsupported,
    cntr_open: counter::open,
    poll_open: unsupported,
    stx_ctx: unsupported,
    srx_ctx: unsupported,
    query_atomic: atomic::query,
    query_collective: unsupported,
    endpoint2: endpoint_calls::open_with_flags,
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
        let (source, class, fabric) = unsafe {
            let info = &*info;
            (
                read_socket_address(info.src_addr),
                info.domain_attr.as_ref().map_or(0, |domain| domain.tclass),
                info.fabric_attr
                    .as_ref()
                    .and_then(|fabric| text(fabric.name)),
            )
        };
        let provider = match fabric.is_some_and(|name| name.starts_with(VERBS_PREFIX)) {
            true => Provider::Verbs,
            false => Provider::Tcp,
        };
        let mut query = Query::new().provider(provider);
        if let Some(source) = source {
            query = query.node(&source.ip().to_string());
        }
        let interface = interfaces(&query)?
            .into_iter()
            .next()
            .ok_or(Errno(libc::EADDRNOTAVAIL))?;
        let options = settings::options((class & FI_TC_DSCP != 0).then_some((class as u8) << 2))
            .map_err(explain)?;
        settings::warn_of_idle_parameters(provider, &options);
        let domain = Fabric::open(&interface).domain(options).map_err(explain)?;
        // SAFETY: the caller's promise.
        unsafe {
            domain.publish(context, out, |fid| abi::Domain {
                fid,
                ops: &OPS,
                mr: &region::OPS,
            })
        }
    })
}
