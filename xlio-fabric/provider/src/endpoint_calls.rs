//! Opening endpoints, and the calls on their names and options.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use xlio_fabric::Domain;
use xlio_fabric_abi::*;

use crate::endpoint::Endpoint;
use crate::object::{
    Class, Errno, INVALID, Result, UNSUPPORTED, copy_out, count, status, unsupported,
};
use crate::{atomic, transfer};

static OPS: EpOps = EpOps {
    size: size_of::<EpOps>(),
    cancel,
    getopt,
    setopt,
    tx_ctx: unsupported,
    rx_ctx: unsupported,
    rx_size_left: unsupported,
    tx_size_left: unsupported,
};

static CM_OPS: CmOps = CmOps {
    size: size_of::<CmOps>(),
    setname,
    getname,
    getpeer: unsupported,
    connect: unsupported,
    listen: unsupported,
    accept: unsupported,
    reject: unsupported,
    shutdown: unsupported,
    join: unsupported,
};

static NO_OPS: UnusedOps = UnusedOps {
    size: size_of::<UnusedOps>(),
    slots: [unsupported; _],
};

pub unsafe extern "C" fn open(
    domain: *mut Fid,
    info: *mut Info,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { open_with_flags(domain, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    domain: *mut Fid,
    info: *mut Info,
    out: *mut *mut Fid,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let info = info.as_ref().ok_or(INVALID)?;
        if flags != 0
            || info
                .ep_attr
                .as_ref()
                .is_some_and(|ep| !matches!(ep.kind, 0 | FI_EP_RDM))
        {
            return Err(UNSUPPORTED);
        }
        let endpoint = Endpoint::new(Domain::of(domain), info);
        endpoint.publish(context, out, |fid| Ep {
            fid,
            ops: &OPS,
            cm: &CM_OPS,
            msg: &transfer::MSG_OPS,
            rma: &transfer::RMA_OPS,
            tagged: &transfer::TAGGED_OPS,
            atomic: &atomic::OPS,
            collective: &NO_OPS,
        })
    })
}

unsafe extern "C" fn cancel(fid: *mut Fid, context: *mut c_void) -> isize {
    // SAFETY: the caller's promise.
    let endpoint = unsafe { Endpoint::of(fid) };
    count(|| {
        Ok(endpoint
            .enabled()?
            .cancel(context.addr() as u64)
            .map(|_| 0)?)
    })
}

fn known_option(level: c_int, name: c_int) -> Result {
    ((level, name) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV))
        .then_some(())
        .ok_or(Errno(libc::ENOPROTOOPT))
}

unsafe extern "C" fn getopt(
    fid: *mut Fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        known_option(level, name)?;
        copy_out(
            &Endpoint::of(fid)
                .min_multi_receive
                .load(Relaxed)
                .to_ne_bytes(),
            value,
            len,
        )
    })
}

unsafe extern "C" fn setopt(
    fid: *mut Fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        known_option(level, name)?;
        let value = (len == size_of::<usize>()).then(|| value.cast::<usize>().read_unaligned());
        Endpoint::of(fid)
            .min_multi_receive
            .store(value.ok_or(INVALID)?, Relaxed);
        Ok(())
    })
}

unsafe extern "C" fn setname(fid: *mut Fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let endpoint = Endpoint::of(fid);
        let name = (len >= size_of::<libc::sockaddr_in>())
            .then(|| read_socket_address(name))
            .flatten()
            .ok_or(INVALID)?;
        if endpoint.enabled().is_ok() {
            return Err(Errno(FI_EOPBADSTATE));
        }
        if name.ip().to_string() != endpoint.domain.interface().node {
            return Err(Errno(libc::EADDRNOTAVAIL));
        }
        endpoint.port.store(name.port(), Relaxed);
        Ok(())
    })
}

unsafe extern "C" fn getname(fid: *mut Fid, into: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let name = Endpoint::of(fid)
            .enabled()?
            .address()
            .socket_address()
            .ok_or(INVALID)?;
        copy_out(&socket_address_bytes(name), into, len)
    })
}
