//! Lookups that pass this library by: `dlsym` on the C library's own handle, as .NET, Julia and Python's
//! ctypes use it, and with `RTLD_NEXT` from a library that comes after this one.
//!
//! Those would give the C library's functions, which know nothing of an adopted socket. We answer
//! with ours. Where we cannot, as for `dlvsym`, the process stays on the kernel.

use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;

use xlio_socket::Reason;

use super::{liburing, privileges};
use crate::arch::after_hook;
use crate::elf::{self, NextDefinition, Place};
use crate::{inline_calls, real};

static DLSYM: NextDefinition = NextDefinition::new(c"dlsym");
static DLVSYM: NextDefinition = NextDefinition::new(c"dlvsym");

const BY_VERSION: Reason = Reason::permanent(
    "the process finds one of the C library's calls with dlvsym, and could use a socket unseen; \
     if it does not, set XLIO_CHECK_INLINE_CALLS=0",
);

const PAST_WRAPPER: Reason = Reason::permanent(
    "a library finds one of the C library's calls with RTLD_NEXT, past another that replaces such calls, \
     and could use a socket unseen; if it does not, set XLIO_CHECK_INLINE_CALLS=0",
);

/// Whether a call that passes our function of this name by could harm a socket.
fn matters(name: &CStr) -> bool {
    // Graphics drivers and tracers look for the dynamic linker's functions, and allocators for these.
    !name.to_bytes().starts_with(b"dl")
        && ![
            c"pthread_create",
            c"thrd_create",
            c"pthread_sigmask",
            c"sigprocmask",
        ]
        .contains(&name)
        && elf::own_definition(name).is_some()
}

fn refuse(reason: Reason) {
    if let Some(reason) = inline_calls::refuse(reason) {
        privileges::give_up(reason);
    }
}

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
unsafe extern "C" fn choose(
    handle: *mut c_void,
    name: *const c_char,
    _: usize,
    caller: usize,
) -> *mut c_void {
    check_new_objects();
    if handle == libc::RTLD_NEXT && is_next_ours(CStr::from_ptr(name), caller) {
        own_function as *mut c_void
    } else if [libc::RTLD_NEXT, libc::RTLD_DEFAULT].contains(&handle) || HANDLES.get().is_none() {
        DLSYM.address()
    } else {
        in_library as *mut c_void
    }
}

/// Whether to answer `RTLD_NEXT` with our function, which the dynamic linker would pass by.
fn is_next_ours(name: &CStr, caller: usize) -> bool {
    if !matters(name) {
        return false;
    }
    let is_wrapper = match elf::place_of(caller) {
        Place::Earlier => return false,
        // Our function calls its, which must not get ours again.
        Place::Between(object) if object.defines(name) == Some(true) => return false,
        // Nor may it under another name, as `fcntl64` for `fcntl`.
        Place::Between(object) => real::names().any(|it| object.defines(it) != Some(false)),
        Place::Later => false,
    };
    let can_count = !is_wrapper && !inline_calls::is_list_being_read();
    match can_count.then(|| elf::count_later_definitions(name)) {
        Some(0) => false,
        Some(1) if elf::is_next_in_c_library(name) => true,
        // The caller may mean any of them.
        _ => {
            refuse(PAST_WRAPPER);
            false
        }
    }
}

unsafe extern "C" fn own_function(_handle: *mut c_void, name: *const c_char) -> *mut c_void {
    // A lookup that succeeds clears the last one's error.
    libc::dlerror();
    elf::own_definition(CStr::from_ptr(name)).unwrap_or_default()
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
    if is_replaced && matters(CStr::from_ptr(name)) {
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
    if matters(CStr::from_ptr(name)) {
        refuse(BY_VERSION);
    }
    DLVSYM.address()
}
