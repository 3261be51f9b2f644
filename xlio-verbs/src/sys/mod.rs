//! The C libraries, loaded at first use. Symbol versions are pinned: older ones have other layouts.

#[rustfmt::skip]
#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks, reason = "generated")]
mod bindings;

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

pub use bindings::*;

use crate::{Error, Result};

macro_rules! library {
    (
        $table:ident, $load:ident, $file:literal,
        needs { $($name:ident @ $version:literal ($($argument:ty),*) $(-> $result:ty)?;)* }
        wants { $($extra:ident @ $since:literal ($($extra_argument:ty),*) -> $extra_result:ty;)* }
    ) => {
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $extra: Option<unsafe extern "C" fn($($extra_argument),*) -> $extra_result>,)*
        }

        // Checks the signatures against the headers'. A constant that is never used links nothing.
        const _: $table = $table { $($name: bindings::$name,)* $($extra: Some(bindings::$extra),)* };

        pub fn $load() -> Result<&'static $table> {
            static TABLE: OnceLock<std::result::Result<$table, String>> = OnceLock::new();
            let load = || {
                let library = open($file)?;
                // SAFETY: each symbol has the signature of its field, as checked above.
                Ok(unsafe {
                    $table {
                        $($name: symbol(library, concat!(stringify!($name), "\0"), $version).ok_or_else(|| {
                            format!("{} is too old: it lacks {}", $file.to_string_lossy(), stringify!($name))
                        })?,)*
                        $($extra: symbol(library, concat!(stringify!($extra), "\0"), $since),)*
                    }
                })
            };
            TABLE.get_or_init(load).as_ref().map_err(|why| Error::library(why))
        }
    };
}

/// The library is never unloaded.
fn open(file: &CStr) -> std::result::Result<*mut c_void, String> {
    // SAFETY: the name is terminated, and so is the message, if there is one.
    unsafe {
        let library = libc::dlopen(file.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if library.is_null() {
            Err(text(libc::dlerror()))
        } else {
            Ok(library)
        }
    }
}

/// # Safety
/// `F` is the symbol's function pointer type, and `name` ends in a zero.
unsafe fn symbol<F: Copy>(library: *mut c_void, name: &str, version: &CStr) -> Option<F> {
    // SAFETY: passed on to the caller.
    unsafe {
        let address = libc::dlvsym(library, name.as_ptr().cast(), version.as_ptr());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}

/// # Safety
/// `string` is null or terminated.
pub unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: passed on to the caller.
    unsafe { CStr::from_ptr(string) }
        .to_string_lossy()
        .into_owned()
}

/// A slot of the context's extended table, which grows at its front, if the provider has it.
macro_rules! operation {
    ($context:expr, $name:ident) => {{
        use std::mem::offset_of;
        use $crate::sys::{ibv_context, verbs_context};
        let context: *mut ibv_context = $context;
        let whole = context
            .wrapping_byte_sub(offset_of!(verbs_context, context))
            .cast::<verbs_context>();
        let needed = size_of::<verbs_context>() - offset_of!(verbs_context, $name);
        let is_there = (*context).abi_compat as usize == usize::MAX && (*whole).sz >= needed;
        (if is_there { (*whole).$name } else { None })
            .ok_or_else(|| $crate::Error::os(concat!("call ", stringify!($name)), libc::EOPNOTSUPP))
    }};
}
pub(crate) use operation;

library! {
    Verbs, verbs, c"libibverbs.so.1",
    needs {
        ibv_fork_init @ c"IBVERBS_1.1" () -> c_int;
        ibv_get_device_list @ c"IBVERBS_1.1" (*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list @ c"IBVERBS_1.1" (*mut *mut ibv_device);
        ibv_get_device_name @ c"IBVERBS_1.1" (*mut ibv_device) -> *const c_char;
        ibv_open_device @ c"IBVERBS_1.1" (*mut ibv_device) -> *mut ibv_context;
        ibv_close_device @ c"IBVERBS_1.1" (*mut ibv_context) -> c_int;
        ibv_query_device @ c"IBVERBS_1.1" (*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port @ c"IBVERBS_1.1" (*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
        ibv_query_gid @ c"IBVERBS_1.1" (*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_get_async_event @ c"IBVERBS_1.1" (*mut ibv_context, *mut ibv_async_event) -> c_int;
        ibv_ack_async_event @ c"IBVERBS_1.1" (*mut ibv_async_event);
        ibv_alloc_pd @ c"IBVERBS_1.1" (*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd @ c"IBVERBS_1.1" (*mut ibv_pd) -> c_int;
        ibv_reg_mr @ c"IBVERBS_1.1" (*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_dereg_mr @ c"IBVERBS_1.1" (*mut ibv_mr) -> c_int;
        ibv_create_comp_channel @ c"IBVERBS_1.0" (*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel @ c"IBVERBS_1.0" (*mut ibv_comp_channel) -> c_int;
        ibv_create_cq @ c"IBVERBS_1.1" (*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq @ c"IBVERBS_1.1" (*mut ibv_cq) -> c_int;
        ibv_get_cq_event @ c"IBVERBS_1.1" (*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events @ c"IBVERBS_1.1" (*mut ibv_cq, c_uint);
        ibv_wc_status_str @ c"IBVERBS_1.1" (ibv_wc_status) -> *const c_char;
        ibv_create_qp @ c"IBVERBS_1.1" (*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp @ c"IBVERBS_1.1" (*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_query_qp @ c"IBVERBS_1.1" (*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
        ibv_destroy_qp @ c"IBVERBS_1.1" (*mut ibv_qp) -> c_int;
    }
    wants {
        ibv_reg_mr_iova2 @ c"IBVERBS_1.8" (*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_is_fork_initialized @ c"IBVERBS_1.13" () -> ibv_fork_status;
    }
}

library! {
    Mlx5, mlx5, c"libmlx5.so.1",
    needs {
        mlx5dv_query_device @ c"MLX5_1.0" (*mut ibv_context, *mut mlx5dv_context) -> c_int;
        mlx5dv_create_cq @ c"MLX5_1.1" (*mut ibv_context, *mut ibv_cq_init_attr_ex, *mut mlx5dv_cq_init_attr) -> *mut ibv_cq_ex;
        mlx5dv_init_obj @ c"MLX5_1.2" (*mut mlx5dv_obj, u64) -> c_int;
        mlx5dv_create_wq @ c"MLX5_1.3" (*mut ibv_context, *mut ibv_wq_init_attr, *mut mlx5dv_wq_init_attr) -> *mut ibv_wq;
        mlx5dv_is_supported @ c"MLX5_1.8" (*mut ibv_device) -> bool;
    }
    wants {}
}

library! {
    Rdmacm, rdmacm, c"librdmacm.so.1",
    needs {
        rdma_create_event_channel @ c"RDMACM_1.0" () -> *mut rdma_event_channel;
        rdma_destroy_event_channel @ c"RDMACM_1.0" (*mut rdma_event_channel);
        rdma_get_cm_event @ c"RDMACM_1.0" (*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
        rdma_ack_cm_event @ c"RDMACM_1.0" (*mut rdma_cm_event) -> c_int;
        rdma_event_str @ c"RDMACM_1.0" (rdma_cm_event_type) -> *const c_char;
        rdma_get_devices @ c"RDMACM_1.0" (*mut c_int) -> *mut *mut ibv_context;
        rdma_create_id @ c"RDMACM_1.0" (*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, rdma_port_space) -> c_int;
        rdma_destroy_id @ c"RDMACM_1.0" (*mut rdma_cm_id) -> c_int;
        rdma_bind_addr @ c"RDMACM_1.0" (*mut rdma_cm_id, *mut libc::sockaddr) -> c_int;
        rdma_set_option @ c"RDMACM_1.0" (*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
        rdma_listen @ c"RDMACM_1.0" (*mut rdma_cm_id, c_int) -> c_int;
        rdma_resolve_addr @ c"RDMACM_1.0" (*mut rdma_cm_id, *mut libc::sockaddr, *mut libc::sockaddr, c_int) -> c_int;
        rdma_resolve_route @ c"RDMACM_1.0" (*mut rdma_cm_id, c_int) -> c_int;
        rdma_create_qp @ c"RDMACM_1.0" (*mut rdma_cm_id, *mut ibv_pd, *mut ibv_qp_init_attr) -> c_int;
        rdma_destroy_qp @ c"RDMACM_1.0" (*mut rdma_cm_id);
        rdma_connect @ c"RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_accept @ c"RDMACM_1.0" (*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
        rdma_reject @ c"RDMACM_1.0" (*mut rdma_cm_id, *const c_void, u8) -> c_int;
        rdma_disconnect @ c"RDMACM_1.0" (*mut rdma_cm_id) -> c_int;
    }
    wants {}
}
