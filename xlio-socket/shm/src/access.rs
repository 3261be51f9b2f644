//! Finding out whether a program's buffer can be read or written, without a system call.
//!
//! Linux answers a bad pointer with `EFAULT`. To do the same, these functions touch each page of a buffer
//! before it is copied. As in Linux's exception table, each instruction that may fault is listed with the
//! place at which to go on, which a handler of `SIGSEGV` and `SIGBUS` gets from [`recovery`]. In a process
//! without such a handler a bad buffer is fatal here, as its copy would have been.

use std::arch::asm;
use std::io::{IoSlice, IoSliceMut};

/// The smallest page of any architecture.
const PAGE: usize = 4096;

/// An entry of the table. Each field is the distance from itself to an instruction.
#[repr(C)]
struct Entry {
    fault: i32,
    recovery: i32,
}

/// Assembly for `$instruction` and its entry, which leads to the label `{fault}`.
macro_rules! listed {
    ($instruction:literal) => {
        concat!(
            "2: ",
            $instruction,
            "\n.pushsection xlio_faults, \"aR\", %progbits",
            "\n.balign 4\n.long 2b - .\n.long {fault} - .\n.popsection"
        )
    };
}

/// Where to go on after a fault at this `instruction`, if it is one of this module's.
#[inline]
pub fn recovery(instruction: usize) -> Option<usize> {
    unsafe extern "C" {
        // The linker defines these around the section.
        static __start_xlio_faults: Entry;
        static __stop_xlio_faults: Entry;
    }
    // SAFETY: this is no instruction. It keeps the two names out of a shared library's exports.
    unsafe { asm!(".hidden __start_xlio_faults", ".hidden __stop_xlio_faults") };
    let (start, stop) = (
        &raw const __start_xlio_faults,
        &raw const __stop_xlio_faults,
    );
    let count = (stop.addr() - start.addr()) / size_of::<Entry>();
    // SAFETY: the section holds nothing but entries.
    let table = unsafe { std::slice::from_raw_parts(start, count) };
    let target = |field: &i32| {
        (&raw const *field)
            .addr()
            .wrapping_add_signed(*field as isize)
    };
    let entry = table.iter().find(|it| target(&it.fault) == instruction)?;
    Some(target(&entry.recovery))
}

#[inline(always)]
fn can_load(address: usize) -> bool {
    // SAFETY: it changes nothing, and its result does not depend on the byte.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => {
                asm!(listed!("cmp byte ptr [{0}], 0"), in(reg) address,
                    fault = label { return false }, options(nostack));
            }
            _ => {
                asm!(listed!("ldrb wzr, [{0}]"), in(reg) address,
                    fault = label { return false }, options(nostack));
            }
        }
    }
    true
}

/// # Safety
/// No other thread writes that byte.
#[inline(always)]
unsafe fn can_store(address: usize) -> bool {
    // SAFETY: it puts back the byte that was there.
    unsafe {
        cfg_select! {
            target_arch = "x86_64" => {
                asm!(listed!("or byte ptr [{0}], 0"), in(reg) address,
                    fault = label { return false }, options(nostack));
            }
            _ => {
                asm!(listed!("ldrb w16, [{0}]"), listed!("strb w16, [{0}]"), in(reg) address,
                    out("x16") _, fault = label { return false }, options(nostack));
            }
        }
    }
    true
}

/// Whether `test` holds for one byte in each page of a range.
#[inline(always)]
fn each_page(start: *const u8, len: usize, test: impl Fn(usize) -> bool) -> bool {
    let start = start.expose_provenance();
    let mut address = start;
    while address.wrapping_sub(start) < len {
        if !test(address) {
            return false;
        }
        address = (address | (PAGE - 1)).wrapping_add(1);
    }
    true
}

/// Whether `len` bytes can be read.
#[inline(always)]
pub fn is_readable(start: *const u8, len: usize) -> bool {
    each_page(start, len, can_load)
}

/// Whether `len` bytes can be written. They keep their values.
///
/// # Safety
/// No other thread writes them meanwhile.
#[inline(always)]
pub unsafe fn is_writable(start: *mut u8, len: usize) -> bool {
    // SAFETY: the caller's promise.
    each_page(start, len, |address| unsafe { can_store(address) })
}

/// Whether `test` holds for the part of each slice that lies within `len` bytes from `skip` on.
#[inline(always)]
fn each_slice<S: std::ops::Deref<Target = [u8]>>(
    slices: &[S],
    mut skip: usize,
    mut len: usize,
    test: impl Fn(*const u8, usize) -> bool,
) -> bool {
    if let ([slice], 0) = (slices, skip) {
        return test(slice.as_ptr(), len.min(slice.len()));
    }
    slices.iter().all(|slice| {
        let start = skip.min(slice.len());
        let count = (slice.len() - start).min(len);
        (skip, len) = (skip - start, len - count);
        test(slice.as_ptr().wrapping_add(start), count)
    })
}

/// Whether up to `len` bytes can be copied from `data`, after its first `skip`.
#[inline(always)]
pub fn can_gather(data: &[IoSlice<'_>], skip: usize, len: usize) -> bool {
    each_slice(data, skip, len, is_readable)
}

/// Whether up to `len` bytes can be copied to `into`, after its first `skip`.
#[inline(always)]
pub fn can_scatter(into: &mut [IoSliceMut<'_>], skip: usize, len: usize) -> bool {
    // SAFETY: the slices are borrowed exclusively.
    each_slice(into, skip, len, |start, len| unsafe {
        is_writable(start.cast_mut(), len)
    })
}
