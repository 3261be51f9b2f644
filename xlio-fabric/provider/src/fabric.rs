//! Fabrics and event queues.

use std::ffi::{c_char, c_int, c_void};
use std::sync::Arc;
use std::time::Duration;

use xlio_fabric_abi::{
    self as abi, EqAttr, EqOps, FI_CLASS_CNTR, FI_CLASS_CQ, FI_CLASS_EQ, FI_CLASS_FABRIC,
    FabricAttr, FabricOps, Fid,
};

use crate::counter::Counter;
use crate::domain;
use crate::object::{AGAIN, Class, Errno, INVALID, Result, status, unsupported};
use crate::queue::Queue;
use crate::wait::WaitObject;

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

unsafe extern "C" fn trywait(_: *mut Fid, objects: *mut *mut Fid, count: c_int) -> c_int {
    // SAFETY: the caller gives `count` open objects, whose classes say what they are.
    status(|| unsafe {
        for object in (0..count).map(|index| *objects.offset(index as isize)) {
            let (is_ready, domain) = match (*object).class {
                FI_CLASS_CQ => (Queue::of(object).inner.peek()?, &Queue::of(object).domain),
                FI_CLASS_CNTR => (
                    Counter::of(object).inner.has_changed()?,
                    &Counter::of(object).domain,
                ),
                FI_CLASS_EQ => continue,
                _ => return Err(INVALID),
            };
            if is_ready {
                return Err(AGAIN);
            }
            domain.prepare_to_sleep();
        }
        Ok(())
    })
}

/// Programs open and bind one even for RDM endpoints, which have no events. It stays empty.
struct EventQueue(WaitObject);

impl Class for EventQueue {
    type Header = abi::Eq;
    const CLASS: usize = FI_CLASS_EQ;

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.0.control(command, argument) }
    }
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
    attributes: *mut EqAttr,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let wait = WaitObject::new(attributes.as_ref().ok_or(INVALID)?.wait_obj, || {
            let never_readable = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC);
            never_readable
                .map(Arc::new)
                .map_err(|errno| Errno(errno.raw_os_error()))
        })?;
        EventQueue(wait).publish(context, out, |fid| abi::Eq { fid, ops: &EQ_OPS })
    })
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
