//! `xlio-fabric` as the libfabric provider `xlio`: RDM endpoints with IP addresses, which use
//! shared memory for a peer on the same host and TCP or verbs for any other.
//!
//! Every `unsafe extern "C"` function here fills a slot of one of libfabric's tables. Its caller
//! promises what the manual page of that call demands, and that the object is ours.

mod atomic;
mod calls;
mod counter;
mod domain;
mod endpoint;
mod endpoint_calls;
mod fabric;
mod info;
mod object;
mod queue;
mod region;
mod settings;
mod transfer;
mod vector;
mod wait;

use std::ffi::{c_char, c_int};

use xlio_fabric_abi::{Provider, version};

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

/// The entry point that libfabric looks for.
#[unsafe(no_mangle)]
pub extern "C" fn fi_prov_ini() -> *mut Provider {
    use tracing_subscriber::filter::LevelFilter;
    let asked =
        settings::variable("FI_XLIO_LOG_LEVEL").or_else(|| settings::variable("FI_LOG_LEVEL"));
    let level = match asked.unwrap_or_default().to_ascii_lowercase().as_str() {
        "debug" => LevelFilter::DEBUG,
        "info" => LevelFilter::INFO,
        _ => LevelFilter::WARN,
    };
    let _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_writer(std::io::stderr)
        .without_time()
        .with_ansi(false)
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
        for (name, kind, help) in settings::PARAMETERS {
            define.map(|define| define(&raw const PROVIDER, name.as_ptr(), kind, help.as_ptr()));
        }
        if !library.is_null() {
            libc::dlclose(library);
        }
    }
    &raw mut PROVIDER
}
