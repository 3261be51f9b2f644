//! `libmxl-fabrics.so.1`: the MXL SDK's Fabrics API, for applications that were built against it.
//!
//! `include/mxl/fabrics.h` documents the functions. Each is unsafe for the same reason: pointers to
//! structures, strings and results must be null or valid. Our own handles may be anything.

#![allow(non_snake_case, reason = "these are the SDK's names")]
#![allow(
    missing_docs,
    clippy::missing_safety_doc,
    reason = "the header has both"
)]

mod handles;
mod info;
mod initiator;
mod interfaces;
mod libmxl;
mod status;
mod target;

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Once;

use tracing_subscriber::filter::LevelFilter;

use crate::handles::Handle;
use crate::status::{Result, Status, run};

struct Instance;

/// Where a result goes.
unsafe fn output<'a, T>(pointer: *mut T) -> Result<&'a mut std::mem::MaybeUninit<T>> {
    // SAFETY: the caller's pointer is null or valid.
    let output = unsafe { pointer.cast::<std::mem::MaybeUninit<T>>().as_mut() };
    output.ok_or_else(|| Status::InvalidArg.because("a pointer for a result is null"))
}

unsafe fn input<'a, T>(pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's pointer is null or valid.
    unsafe { pointer.as_ref() }.ok_or_else(|| Status::InvalidArg.because("an argument is null"))
}

unsafe fn text<'a>(pointer: *const c_char) -> Result<Option<&'a str>> {
    // SAFETY: the caller's pointer is null or a C string.
    let text = (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) });
    (text.map(CStr::to_str).transpose())
        .map_err(|_| Status::InvalidArg.because("a string is not UTF-8"))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsCreateInstance(
    mxl: *mut c_void,
    _options: *const c_char,
    out: *mut Handle,
) -> c_int {
    static PREPARE: Once = Once::new();
    PREPARE.call_once(|| {
        let level = std::env::var("MXL_LOG_LEVEL")
            .ok()
            .and_then(|level| level.parse().ok());
        let log = tracing_subscriber::fmt().with_max_level(level.unwrap_or(LevelFilter::WARN));
        let _ = log.with_writer(std::io::stderr).try_init();
        // SAFETY: the SDK sets this variable in this call too, so applications allow for it.
        unsafe { xlio_mxl::fabrics::disable_registration_cache() };
    });
    run("mxlFabricsCreateInstance", || {
        if mxl.is_null() {
            return Err(Status::InvalidArg.because("the mxlInstance is null"));
        }
        // SAFETY: the caller's promise.
        unsafe { output(out) }?.write(handles::insert(None, Instance));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsDestroyInstance(instance: Handle) -> c_int {
    run("mxlFabricsDestroyInstance", || {
        handles::remove::<Instance>(None, instance)
    })
}

/// Makes a target or an initiator that is not set up yet.
unsafe fn create<T: Send + 'static>(instance: Handle, out: *mut Handle) -> Result<()> {
    handles::with(instance, |_: &mut Instance| Ok(()))?;
    // SAFETY: the caller's promise.
    unsafe { output(out) }?.write(handles::insert(Some(instance), None::<T>));
    Ok(())
}

/// Runs `job` on a target or an initiator that has been set up.
fn with_ready<T: Send + 'static, R>(
    handle: Handle,
    job: impl FnOnce(&mut T) -> Result<R>,
) -> Result<R> {
    handles::with(handle, |object: &mut Option<T>| {
        job(object
            .as_mut()
            .ok_or_else(|| Status::InvalidState.because("it is not set up"))?)
    })
}
