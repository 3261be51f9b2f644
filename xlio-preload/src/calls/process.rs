//! The end of the process.

use std::ffi::c_int;

use xlio_socket::Reason;

use crate::inside::Inside;
use crate::{real, table};

/// The kernel sends what is queued, and closes each connection as it would have.
pub(crate) extern "C" fn exiting() {
    let Some(inside) = Inside::enter_as_owner() else {
        return;
    };
    inside.runtime.write_report(&inside);
    crate::api::library::reset_connections();
    inside
        .runtime
        .suspend(&inside, &Reason::transient("the process is exiting"))
        .keep();
    table::sockets().for_each(|(_, endpoint)| endpoint.lock(&inside).leave());
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _exit(status: c_int) -> ! {
    exiting();
    real::_exit(status);
    std::process::abort()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _Exit(status: c_int) -> ! {
    _exit(status)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn quick_exit(status: c_int) -> ! {
    exiting();
    real::quick_exit(status);
    std::process::abort()
}
