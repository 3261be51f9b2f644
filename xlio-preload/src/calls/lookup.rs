//! `dlsym` on the C library's own handle, as .NET, Julia and Python's ctypes use it.
//!
//! That would give the C library's functions, which know nothing of an adopted socket. We answer
//! with ours. A process that asks `dlvsym` for one of them stays on the kernel.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use xlio_socket::Reason;

use super::{liburing, privileges};
use crate::arch::after_hook;
use crate::elf::{self, NextDefinition};
use crate::inline_calls;

static DLSYM: NextDefinition = NextDefinition::new(c"dlsym");
static DLVSYM: NextDefinition = NextDefinition::new(c"dlvsym");

const BY_VERSION: Reason = Reason::permanent(
    "the process finds one of the C library's calls with dlvsym, and could use a socket unseen; \
     if it does not, set XLIO_CHECK_INLINE_CALLS=0",
);

/// The handles of this library and of the C library.
static HANDLES: OnceLock<[usize; 2]> = OnceLock::new();

/// From now on, lookups in other handles can give our functions.
pub(crate) fn start() {
    // SAFETY: the names are C strings, and nothing is loaded.
    let handles = [c"libxlio.so.3", c"libc.so.6"].map(|name| unsafe {
        libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) as usize
    });
    if !handles.contains(&0) {
        let _ = HANDLES.set(handles);
    }
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlsym() {
    after_hook!(choose)
}

/// This is for an object without `_init`, since any other was checked as it was loaded.
fn check_new_objects() {
    if !inline_calls::is_list_being_read() {
        inline_calls::check_new_objects();
    }
}

/// The two pseudo-handles depend on who calls, so for them we jump on and leave no frame of ours.
extern "C" fn choose(handle: *mut c_void) -> *mut c_void {
    check_new_objects();
    if [libc::RTLD_NEXT, libc::RTLD_DEFAULT].contains(&handle) || HANDLES.get().is_none() {
        DLSYM.address()
    } else {
        in_library as *mut c_void
    }
}

unsafe extern "C" fn in_library(handle: *mut c_void, name: *const c_char) -> *mut c_void {
    type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;
    let find = |handle| std::mem::transmute::<*mut c_void, Dlsym>(DLSYM.address())(handle, name);
    let found = find(handle);
    let (false, Some(&[own, c_library])) = (found.is_null(), HANDLES.get()) else {
        return found;
    };
    liburing::looked_up(CStr::from_ptr(name));
    // A search of our handle goes on into the C library, so it differs only for a name that we define.
    let [ours, original] = [own, c_library].map(|handle| find(handle as *mut c_void));
    let is_replaced = found == original && ours != original;
    let is_next = is_replaced && find(libc::RTLD_NEXT) == original;
    // The caller's lookup succeeded, whatever became of ours.
    libc::dlerror();
    if is_next {
        return ours;
    }
    if is_replaced {
        // The caller may be the library between us and the C library, which must not get us again.
        privileges::give_up(Reason::permanent(
            "the process looks up the C library's calls past a second preloaded library; preload only one",
        ));
    }
    found
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlvsym() {
    after_hook!(before_dlvsym)
}

/// Our names have no version, so `dlvsym` passes them by in every handle.
unsafe extern "C" fn before_dlvsym(_handle: *mut c_void, name: *const c_char) -> *mut c_void {
    check_new_objects();
    let name = CStr::from_ptr(name);
    // Graphics drivers and tracers that replace `dlsym` find the C library's in this way.
    if !name.to_bytes().starts_with(b"dl")
        && elf::is_replaced(name)
        && let Some(reason) = inline_calls::refuse(BY_VERSION)
    {
        privileges::give_up(reason);
    }
    DLVSYM.address()
}
