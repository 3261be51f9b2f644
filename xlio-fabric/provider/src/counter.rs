//! Counters.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use xlio_fabric::{Count, Domain};
use xlio_fabric_abi::*;

use crate::object::{Class, Errno, INVALID, Result, UNSUPPORTED, status};
use crate::wait::{WaitObject, timeout};

pub struct Counter {
    pub inner: xlio_fabric::Counter,
    pub domain: Domain,
    wait: WaitObject,
    /// Endpoints and regions hold a clone for as long as they are bound to it.
    pub bindings: Arc<()>,
}

impl Class for Counter {
    type Header = Cntr;
    const CLASS: usize = FI_CLASS_CNTR;

    fn close(&mut self) -> Result {
        // What a closed domain held may be closed in any order.
        match Arc::strong_count(&self.bindings) > 1 && self.inner.update(|_| ()).is_ok() {
            true => Err(Errno(libc::EBUSY)),
            false => Ok(()),
        }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        // SAFETY: the caller's promise.
        unsafe { self.wait.control(command, argument) }
    }
}

static OPS: CntrOps = CntrOps {
    size: size_of::<CntrOps>(),
    read,
    readerr,
    add,
    set,
    wait,
    adderr,
    seterr,
};

pub unsafe extern "C" fn open(
    domain: *mut Fid,
    attributes: *mut CntrAttr,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let (domain, attributes) = (Domain::of(domain), attributes.as_ref().ok_or(INVALID)?);
        if attributes.flags != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        if attributes.events != FI_CNTR_EVENTS_COMP {
            return Err(UNSUPPORTED);
        }
        let inner = domain.counter()?;
        let counter = Counter {
            wait: WaitObject::new(attributes.wait_obj, || Ok(inner.descriptor()?))?,
            inner,
            domain: domain.clone(),
            bindings: Arc::default(),
        };
        counter.publish(context, out, |fid| Cntr { fid, ops: &OPS })
    })
}

unsafe extern "C" fn read(fid: *mut Fid) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { Counter::of(fid) }
        .inner
        .read()
        .unwrap_or_default()
        .successes
}

unsafe extern "C" fn readerr(fid: *mut Fid) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { Counter::of(fid) }
        .inner
        .read()
        .unwrap_or_default()
        .errors
}

/// Defines the calls that change a counter.
macro_rules! updates {
    ($($name:ident: |$count:ident, $value:ident| $change:expr;)*) => {
        $(unsafe extern "C" fn $name(fid: *mut Fid, $value: u64) -> c_int {
            // SAFETY: the caller's promise.
            let counter = unsafe { Counter::of(fid) };
            status(|| Ok(counter.inner.update(|$count: &mut Count| $change)?))
        })*
    };
}

updates! {
    add: |count, value| count.successes = count.successes.wrapping_add(value);
    set: |count, value| count.successes = value;
    adderr: |count, value| count.errors = count.errors.wrapping_add(value);
    seterr: |count, value| count.errors = value;
}

unsafe extern "C" fn wait(fid: *mut Fid, threshold: u64, milliseconds: c_int) -> c_int {
    // SAFETY: the caller's promise.
    let counter = &unsafe { Counter::of(fid) }.inner;
    status(|| match counter.wait(threshold, timeout(milliseconds))? {
        Some(count) if count.successes >= threshold => Ok(()),
        Some(_) => Err(Errno(FI_EAVAIL)),
        None => Err(Errno(libc::ETIMEDOUT)),
    })
}
