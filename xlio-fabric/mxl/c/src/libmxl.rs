//! From a handle of the application's `libmxl` to its flow's files.
//!
//! `libmxl` has no call that tells a flow's path. But its public calls give a pointer into the
//! flow's media, and `/proc/self/maps` says which file is mapped there.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{mem, ptr};

use xlio_mxl::{Domain, Uuid};

use crate::status::{Result, Status};

/// The distance from a grain's index to its payload.
const INDEX_TO_PAYLOAD: usize = 8192 - 8;
const TOO_LATE: c_int = 3;

/// Room for `mxlGrainInfo`, whose second word is the index, or for `mxlFlowRuntimeInfo`, whose
/// first is the head.
type Info = [u64; 512];
/// `mxlWrappedMultiBufferSlice`, whose third word points to the start of the ring.
type Slices = [usize; 6];
type Flow = *mut c_void;

/// # Safety
/// `F` is the function's type.
unsafe fn function<F>(name: &CStr) -> Result<F> {
    // SAFETY: these only look at what is loaded. A plug-in's libraries are not in the global scope.
    unsafe {
        let mut address = libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr());
        if address.is_null() {
            let library =
                libc::dlopen(c"libmxl.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
            if !library.is_null() {
                address = libc::dlsym(library, name.as_ptr());
                libc::dlclose(library);
            }
        }
        match address.is_null() {
            true => {
                Err(Status::Unknown
                    .because(format!("libmxl.so.1 is not loaded, or lacks {name:?}")))
            }
            false => Ok(mem::transmute_copy(&address)),
        }
    }
}

/// # Safety
/// `reader` is null or an `mxlFlowReader`.
pub unsafe fn flow_of_reader(reader: Flow) -> Result<(Domain, Uuid)> {
    type GetRuntimeInfo = unsafe extern "C" fn(Flow, *mut Info) -> c_int;
    type GetGrain = unsafe extern "C" fn(Flow, u64, u16, *mut Info, *mut *mut u8) -> c_int;
    type GetSamples = unsafe extern "C" fn(Flow, u64, usize, *mut Slices) -> c_int;
    if reader.is_null() {
        return Err(Status::InvalidArg.because("the mxlFlowReader is null"));
    }
    let (mut info, mut slices, mut payload) = ([0; 512], [0; 6], ptr::null_mut());
    // SAFETY: these are the types in the SDK's `flow.h`.
    unsafe {
        let runtime_info: GetRuntimeInfo = function(c"mxlFlowReaderGetRuntimeInfo")?;
        let grain: GetGrain = function(c"mxlFlowReaderGetGrainSliceNonBlocking")?;
        let samples: GetSamples = function(c"mxlFlowReaderGetSamplesNonBlocking")?;
        // Asking for nothing at the head fails only if the writer comes round meanwhile.
        while runtime_info(reader, &mut info) == 0 {
            let head = info[0];
            match (
                grain(reader, head, 0, &mut info, &mut payload),
                samples(reader, head, 0, &mut slices),
            ) {
                (0, _) => return flow_at(payload.addr()),
                (_, 0) => return flow_at(slices[2]),
                (TOO_LATE, _) | (_, TOO_LATE) => {}
                _ => break,
            }
        }
    }
    Err(Status::InvalidFlowReader.because("libmxl gives no media for the reader"))
}

/// # Safety
/// `writer` is null or an `mxlFlowWriter`.
pub unsafe fn flow_of_writer(writer: Flow) -> Result<(Domain, Uuid)> {
    type GetGrainInfo = unsafe extern "C" fn(Flow, u64, *mut Info) -> c_int;
    type OpenGrain = unsafe extern "C" fn(Flow, u64, *mut Info, *mut *mut u8) -> c_int;
    type OpenSamples = unsafe extern "C" fn(Flow, u64, usize, *mut Slices) -> c_int;
    type Cancel = unsafe extern "C" fn(Flow) -> c_int;
    if writer.is_null() {
        return Err(Status::InvalidArg.because("the mxlFlowWriter is null"));
    }
    let (mut info, mut slices, mut payload) = ([0; 512], [0; 6], ptr::null_mut());
    // SAFETY: these are the types in the SDK's `flow.h`, and a payload follows its grain's header.
    unsafe {
        if function::<GetGrainInfo>(c"mxlFlowWriterGetGrainInfo")?(writer, 0, &mut info) == 0 {
            let (index, open) = (info[1], function::<OpenGrain>(c"mxlFlowWriterOpenGrain")?);
            if open(writer, 0, &mut info, &mut payload) == 0 {
                // Opening has overwritten the slot's index.
                payload
                    .sub(INDEX_TO_PAYLOAD)
                    .cast::<u64>()
                    .write_volatile(index);
                function::<Cancel>(c"mxlFlowWriterCancelGrain")?(writer);
                return flow_at(payload.addr());
            }
        } else if function::<OpenSamples>(c"mxlFlowWriterOpenSamples")?(writer, 1, 1, &mut slices)
            == 0
        {
            function::<Cancel>(c"mxlFlowWriterCancelSamples")?(writer);
            return flow_at(slices[2]);
        }
    }
    Err(Status::InvalidFlowWriter.because("libmxl gives no media for the writer"))
}

/// The path in a line of `/proc/self/maps`, if its range holds `address`.
fn path_at(line: &[u8], address: usize) -> Option<&Path> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let number = |digits| usize::from_str_radix(digits, 16).ok();
    let path = Path::new(OsStr::from_bytes(fields.nth(4)?.trim_ascii_start()));
    (number(start)?..number(end)?)
        .contains(&address)
        .then_some(path)
}

fn flow_at(address: usize) -> Result<(Domain, Uuid)> {
    let maps = std::fs::read("/proc/self/maps").map_err(|error| {
        Status::Unknown.because(format!("cannot read /proc/self/maps: {error}"))
    })?;
    let file = maps
        .split(|&byte| byte == b'\n')
        .find_map(|line| path_at(line, address));
    // The path of a file that has been removed ends in " (deleted)".
    let found = file.filter(|file| file.exists()).and_then(|file| {
        file.ancestors().find_map(|directory| {
            let id = directory.file_name()?.to_str()?.strip_suffix(".mxl-flow")?;
            Some((directory.parent()?, id.parse().ok()?))
        })
    });
    let (domain, id) = found
        .ok_or_else(|| Status::FlowInvalid.because("the flow has been removed from its domain"))?;
    Ok((Domain::open(domain)?, id))
}
