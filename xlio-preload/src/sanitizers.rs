//! Programs that were built with a sanitizer.

use std::ffi::{CStr, c_char};

/// AddressSanitizer would otherwise end any program in which a preloaded library comes before it. It
/// fears for its `malloc`, which we do not replace.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// The name of one that cannot follow our locks and system calls, and so would report errors that are none.
pub(crate) fn incompatible() -> Option<&'static str> {
    // SAFETY: the name is a C string.
    let has = |name: &CStr| !unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }.is_null();
    let all = [
        (c"__tsan_init", "ThreadSanitizer"),
        (c"__msan_init", "MemorySanitizer"),
    ];
    let found = all.into_iter().find(|(symbol, _)| has(symbol));
    // SAFETY: always safe. The program's own `dlerror` must not find our failed lookup.
    unsafe { libc::dlerror() };
    found.map(|(_, name)| name)
}
