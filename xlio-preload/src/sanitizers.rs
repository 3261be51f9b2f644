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
    let found = found.map(|(_, name)| name);
    let found = found.or_else(|| has_static_tsan().then_some("ThreadSanitizer"));
    // SAFETY: always safe. The program's own `dlerror` must not find our failed lookup.
    unsafe { libc::dlerror() };
    found
}

/// GCC's `-static-libtsan` exports only the C library's names that it replaces. Every sanitizer replaces
/// the first of these, and only this one the second.
fn has_static_tsan() -> bool {
    [c"__tls_get_addr", c"pthread_spin_lock"]
        .iter()
        .all(|name| {
            // SAFETY: the name is a C string.
            let find = |scope| unsafe { libc::dlsym(scope, name.as_ptr()) };
            find(libc::RTLD_DEFAULT) != find(libc::RTLD_NEXT)
        })
}
