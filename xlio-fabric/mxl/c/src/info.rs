//! Target info, and its text.

use std::ffi::{c_char, c_int};

use serde_json::{Map, Value};
use xlio_mxl::fabrics::TargetInfo;

use crate::handles::{self, Handle};
use crate::status::{Result, Status, run};
use crate::{input, output, text};

pub fn info_of(handle: Handle) -> Result<TargetInfo> {
    handles::with(handle, |info: &mut TargetInfo| Ok(info.clone()))
}

/// Copies `text` to a buffer of `size` bytes, or without a buffer stores the size that it needs.
pub unsafe fn copy_out(text: &str, buffer: *mut c_char, size: *mut usize) -> Result<()> {
    // SAFETY: the caller's promise, and the buffer is longer than the text.
    unsafe {
        if buffer.is_null() {
            output(size)?.write(text.len() + 1);
        } else if *input(size)? <= text.len() {
            return Err(Status::Strlen.into());
        } else {
            buffer.copy_from(text.as_ptr().cast(), text.len());
            buffer.add(text.len()).write(0);
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsTargetInfoToString(
    info: Handle,
    buffer: *mut c_char,
    size: *mut usize,
) -> c_int {
    // SAFETY: the caller's promise.
    run("mxlFabricsTargetInfoToString", || unsafe {
        copy_out(&info_of(info)?.to_json(), buffer, size)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mxlFabricsTargetInfoFromString(
    json: *const c_char,
    out: *mut Handle,
) -> c_int {
    run("mxlFabricsTargetInfoFromString", || {
        // SAFETY: the caller's promise.
        let (json, out) = unsafe { (text(json)?.ok_or(Status::InvalidArg)?, output(out)?) };
        let info = TargetInfo::parse(json).map_err(|error| {
            // The SDK has this status for an object whose members are wrong.
            match serde_json::from_str::<Map<String, Value>>(json) {
                Ok(_) => Status::Unknown.because(error),
                Err(_) => error.into(),
            }
        })?;
        out.write(handles::insert(None, info));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn mxlFabricsFreeTargetInfo(info: Handle) -> c_int {
    run("mxlFabricsFreeTargetInfo", || {
        handles::remove::<TargetInfo>(None, info)
    })
}
