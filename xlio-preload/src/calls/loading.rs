//! Objects that are loaded while the program runs, which may use its sockets without us.
//!
//! `dlopen` searches its caller's paths, so no frame of ours may be under it, and we cannot see it return.
//! But a new object runs only through its constructors or by way of `dlsym` or `dlvsym`, and we come before each.

use std::ffi::{c_char, c_int, c_void};

use xlio_socket::Reason;

use super::privileges;
use crate::arch::after_hook;
use crate::real::cells;
use crate::{elf, inline_calls};

const PAST_US: Reason = Reason::permanent(
    "the process loads a library with RTLD_DEEPBIND or dlmopen, whose calls go straight to the C library; \
     if it uses none of the program's sockets, set XLIO_CHECK_INLINE_CALLS=0",
);

/// The profiler's hook, which the `_init` of every object calls ahead of its constructors.
#[unsafe(no_mangle)]
extern "C" fn __gmon_start__() {
    inline_calls::check_new_objects();
}

/// It holds a lock that the search needs too, while the program's callback runs.
#[unsafe(no_mangle)]
unsafe extern "C" fn dl_iterate_phdr(visit: elf::Visit, data: *mut c_void) -> c_int {
    inline_calls::count_list_reader(|| elf::iterate(visit, data))
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlopen() {
    after_hook!(before_dlopen)
}

#[unsafe(naked)]
#[unsafe(no_mangle)]
unsafe extern "C" fn dlmopen() {
    after_hook!(before_dlmopen)
}

extern "C" fn before_dlopen(path: *const c_char, flags: c_int) -> *mut c_void {
    before_loading(libc::LM_ID_BASE, path, flags);
    cells::dlopen.address()
}

extern "C" fn before_dlmopen(list: libc::Lmid_t, path: *const c_char, flags: c_int) -> *mut c_void {
    before_loading(list, path, flags);
    cells::dlmopen.address()
}

fn before_loading(list: libc::Lmid_t, path: *const c_char, flags: c_int) {
    let loads = !path.is_null() && flags & libc::RTLD_NOLOAD == 0;
    if loads
        && (list != libc::LM_ID_BASE || flags & libc::RTLD_DEEPBIND != 0)
        && let Some(reason) = inline_calls::refuse(PAST_US)
    {
        privileges::give_up(reason);
    }
}
