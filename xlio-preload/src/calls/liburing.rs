//! liburing's functions that make an io_uring.
//!
//! Since version 2.2 it makes its system calls inline, so these are the only sign of a new ring.

use std::ffi::{CStr, c_int, c_void};

use super::privileges;
use crate::{elf, unseen};

macro_rules! constructors {
    ($($name:ident $text:literal)*) => {
        const NAMES: &[&CStr] = &[$($text),*];

        $(
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name() {
                crate::arch::after_hook!($name::hook)
            }

            mod $name {
                pub(super) extern "C" fn hook() -> *mut libc::c_void {
                    super::before_new_ring($text)
                }
            }
        )*
    };
}

constructors! {
    io_uring_queue_init c"io_uring_queue_init"
    io_uring_queue_init_mem c"io_uring_queue_init_mem"
    io_uring_queue_init_params c"io_uring_queue_init_params"
    io_uring_setup c"io_uring_setup"
}

/// Hands every socket back, and gives the function to go on in.
fn before_new_ring(name: &CStr) -> *mut c_void {
    /// For a program that has only a weak reference to liburing, and now finds ours.
    extern "C" fn absent() -> c_int {
        -libc::ENOSYS
    }
    // A plug-in's liburing is outside the scope that `RTLD_NEXT` searches.
    let Some(function) = elf::next_definition_in_any_scope(name) else {
        return absent as *mut c_void;
    };
    privileges::give_up(unseen::IO_URING);
    function
}

/// After the program has found `name` with `dlsym`, and so will call it without us.
pub(super) fn looked_up(name: &CStr) {
    if NAMES.contains(&name) {
        privileges::give_up(unseen::IO_URING);
    }
}
