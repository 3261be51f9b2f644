//! libuv's own use of io_uring: one ring for batching `epoll_ctl`, and one for files.
//!
//! libuv does without them when refused, as it must in most containers. Granting them would send all
//! the sockets of a program on Node or uvloop to the kernel.

use std::ffi::{c_int, c_void};

use libc::{PF_R, PF_W, PT_LOAD, dl_phdr_info};

/// The variable that libuv reads. A copy that is linked into another library exports no symbol.
const SIGNATURE: &[u8] = b"UV_USE_IO_URING";

/// Whether the code at `caller` asks `io_uring_setup` for one of those rings.
///
/// # Safety
/// `parameters` is null, or points at a `struct io_uring_params`.
pub(crate) unsafe fn asks_for_ring(
    caller: usize,
    entries: u32,
    parameters: *const [u32; 3],
) -> bool {
    const SQPOLL: u32 = 1 << 1;
    const NO_SQARRAY: u32 = 1 << 16;
    if parameters.is_null() {
        return false;
    }
    // SAFETY: the structure starts with two counts and its flags. The callback takes any address.
    unsafe {
        let [_, _, flags] = parameters.read_unaligned();
        matches!((entries, flags & !NO_SQARRAY), (256, 0) | (64, SQPOLL))
            && libc::dl_iterate_phdr(Some(has_libuv), caller as *mut c_void) != 0
    }
}

/// Whether this object has the address `caller`, and the signature among its constants.
unsafe extern "C" fn has_libuv(object: *mut dl_phdr_info, _: usize, caller: *mut c_void) -> c_int {
    // SAFETY: the dynamic linker describes an object that stays loaded, with its readable segments.
    unsafe {
        let object = &*object;
        let headers = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
        let constant =
            |it: &&libc::Elf64_Phdr| it.p_type == PT_LOAD && it.p_flags & (PF_R | PF_W) == PF_R;
        let segments = headers.iter().filter(constant).map(|it| {
            let start = (object.dlpi_addr + it.p_vaddr) as usize;
            start..start + it.p_filesz as usize
        });
        let has_signature = |segment: std::ops::Range<usize>| {
            let (start, signature) = (segment.start as *const c_void, SIGNATURE.as_ptr().cast());
            !libc::memmem(start, segment.len(), signature, SIGNATURE.len()).is_null()
        };
        let is_caller = segments.clone().any(|it| it.contains(&caller.addr()));
        // Constants follow the code.
        (is_caller && segments.rev().any(has_signature)).into()
    }
}
