//! Fabrics and event queues.

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use xlio_fabric_abi::{
    self as abi, EqOps, FI_CLASS_EQ, FI_CLASS_FABRIC, FabricAttr, FabricOps, Fid,
};

use crate::domain;
use crate::object::{Class, status, unsupported};

struct Fabric;

impl Class for Fabric {
    type Header = abi::Fabric;
    const CLASS: usize = FI_CLASS_FABRIC;
}

static OPS: FabricOps = FabricOps {
    size: size_of::<FabricOps>(),
    domain: domain::open,
    passive_ep: unsupported,
    eq_open,
    wait_open: unsupported,
    trywait,
    domain2: domain::open_with_flags,
};

pub unsafe extern "C" fn open(
    attributes: *mut FabricAttr,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        Fabric.publish(context, out, |fid| abi::Fabric {
            fid,
            ops: &OPS,
            api_version: (*attributes).api_version,
        })
    })
}

/// No queue has a wait object of the system's.
extern "C" fn trywait(_: *mut Fid, _: *mut *mut Fid, _: c_int) -> c_int {
    -libc::ENOSYS
}

/// Programs open and bind one even for RDM endpoints, which have no events. It stays empty.
struct EventQueue;

impl Class for EventQueue {
    type Header = abi::Eq;
    const CLASS: usize = FI_CLASS_EQ;
}

static EQ_OPS: EqOps = EqOps {
    size: size_of::<EqOps>(),
    read: empty,
    readerr: empty,
    write: unsupported,
    sread,
    strerror,
};

unsafe extern "C" fn eq_open(
    _: *mut Fid,
    _: *mut c_void,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe { EventQueue.publish(context, out, |fid| abi::Eq { fid, ops: &EQ_OPS }) })
}

extern "C" fn empty() -> isize {
    -libc::EAGAIN as isize
}

extern "C" fn sread(
    _: *mut Fid,
    _: *mut c_void,
    _: *mut c_void,
    _: usize,
    timeout: c_int,
    _: u64,
) -> isize {
    std::thread::sleep(Duration::from_millis(
        u64::try_from(timeout).unwrap_or(1000),
    ));
    empty()
}

extern "C" fn strerror(
    _: *mut Fid,
    _: c_int,
    _: *mut c_void,
    _: *mut c_char,
    _: usize,
) -> *const c_char {
    c"no event".as_ptr()
}
