//! `xlio-fabric` as the libfabric provider `xlio`: RDM endpoints with IP addresses, which use
//! shared memory for a peer on the same host and TCP for any other.
//!
//! Every `unsafe extern "C"` function here fills a slot of one of libfabric's tables. Its caller
//! promises what the manual page of that call demands, and that the object is ours.

mod domain;
mod endpoint;
mod fabric;
mod info;
mod object;
mod queue;
mod transfer;
mod vector;

use std::ffi::{CStr, c_char, c_int};

use xlio_fabric_abi::{FI_PARAM_BOOL, FI_PARAM_SIZE_T, Provider, version};

/// libfabric writes to its context.
static mut PROVIDER: Provider = Provider {
    version: version(0, 1),
    fi_version: version(2, 6),
    context: [0; 4],
    name: c"xlio".as_ptr(),
    getinfo: info::getinfo,
    fabric: fabric::open,
    cleanup: None,
};

const PARAMETERS: [(&CStr, c_int, &CStr); 9] = [
    (
        c"disable_osbypass",
        FI_PARAM_BOOL,
        c"Never read or write through a mapping (default: false)",
    ),
    (
        c"max_wr_osbypass_size",
        FI_PARAM_SIZE_T,
        c"Largest write that the CPU copies through a mapping (default: by region)",
    ),
    (
        c"max_rd_osbypass_size",
        FI_PARAM_SIZE_T,
        c"Largest read that the CPU copies through a mapping (default: by region)",
    ),
    (
        c"cq_overcommit",
        FI_PARAM_BOOL,
        c"Accept more operations than the completion queue has room for (default: false)",
    ),
    (
        c"domain_cleanup",
        FI_PARAM_BOOL,
        c"Closing a domain closes what is open in it (default: true)",
    ),
    (
        c"system_memcpy",
        FI_PARAM_BOOL,
        c"Always copy with libc's memcpy (default: false)",
    ),
    (
        c"peer_timeout_ms",
        FI_PARAM_SIZE_T,
        c"How long a peer that owes an answer may be silent (default: 10000)",
    ),
    (
        c"traffic_class",
        FI_PARAM_SIZE_T,
        c"IP traffic class, DSCP times four (default: the system's)",
    ),
    (
        c"same_host_shm",
        FI_PARAM_BOOL,
        c"Let peers on this host use shared memory (default: true)",
    ),
];

/// The entry point that libfabric looks for.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut Provider {
    use tracing_subscriber::filter::LevelFilter;
    let is_verbose =
        std::env::var("FI_LOG_LEVEL").is_ok_and(|level| level.eq_ignore_ascii_case("debug"));
    let level = if is_verbose {
        LevelFilter::DEBUG
    } else {
        LevelFilter::WARN
    };
    let _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .without_time()
        .try_init();

    type Define =
        unsafe extern "C" fn(*const Provider, *const c_char, c_int, *const c_char, ...) -> c_int;
    // SAFETY: the symbol has this type, and no help text holds a '%'. It is looked up and not
    // linked, so that one build serves every libfabric.
    unsafe {
        let library = libc::dlopen(
            c"libfabric.so.1".as_ptr(),
            libc::RTLD_NOW | libc::RTLD_NOLOAD,
        );
        let define: Option<Define> =
            std::mem::transmute(libc::dlsym(library, c"fi_param_define".as_ptr()));
        for (name, kind, help) in PARAMETERS {
            define.map(|define| define(&raw const PROVIDER, name.as_ptr(), kind, help.as_ptr()));
        }
        if !library.is_null() {
            libc::dlclose(library);
        }
    }
    &raw mut PROVIDER
}
