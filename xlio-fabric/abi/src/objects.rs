//! Objects, and the tables that libfabric's inline functions jump through.
//!
//! Every object begins with a [`Fid`], and is passed as a pointer to that.

use std::ffi::{c_char, c_int, c_void};

use libc::iovec;

use crate::attributes::*;

/// A slot that we neither call nor implement. C callers clean up their own arguments.
pub type Unused = unsafe extern "C" fn() -> isize;

/// `fid`.
#[repr(C)]
pub struct Fid {
    pub class: usize,
    pub context: *mut c_void,
    pub ops: *const Ops,
}

/// `fid_fabric`.
#[repr(C)]
pub struct Fabric {
    pub fid: Fid,
    pub ops: *const FabricOps,
    pub api_version: u32,
}

/// `fid_domain`.
#[repr(C)]
pub struct Domain {
    pub fid: Fid,
    pub ops: *const DomainOps,
    pub mr: *const MrOps,
}

/// `fid_mr`.
#[repr(C)]
pub struct Mr {
    pub fid: Fid,
    pub mem_desc: *mut c_void,
    pub key: u64,
}

/// `fid_av`.
#[repr(C)]
pub struct Av {
    pub fid: Fid,
    pub ops: *const AvOps,
}

/// `fid_cq`.
#[repr(C)]
pub struct Cq {
    pub fid: Fid,
    pub ops: *const CqOps,
}

/// `fid_cntr`.
#[repr(C)]
pub struct Cntr {
    pub fid: Fid,
    pub ops: *const CntrOps,
}

/// `fid_eq`.
#[repr(C)]
pub struct Eq {
    pub fid: Fid,
    pub ops: *const EqOps,
}

/// `fid_ep`.
#[repr(C)]
pub struct Ep {
    pub fid: Fid,
    pub ops: *const EpOps,
    pub cm: *const CmOps,
    pub msg: *const MsgOps,
    pub rma: *const RmaOps,
    pub tagged: *const TaggedOps,
    pub atomic: *const AtomicOps,
    pub collective: *const UnusedOps,
}

/// `fi_provider`.
#[repr(C)]
pub struct Provider {
    pub version: u32,
    pub fi_version: u32,
    pub context: [usize; 4],
    pub name: *const c_char,
    pub getinfo: unsafe extern "C" fn(
        u32,
        *const c_char,
        *const c_char,
        u64,
        *const Info,
        *mut *mut Info,
    ) -> c_int,
    pub fabric: unsafe extern "C" fn(*mut FabricAttr, *mut *mut Fid, *mut c_void) -> c_int,
    pub cleanup: Option<unsafe extern "C" fn()>,
}

/// `fi_ops`.
#[repr(C)]
pub struct Ops {
    pub size: usize,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
    pub ops_open: Unused,
    pub tostr: Unused,
    pub ops_set: Unused,
}

/// `fi_ops_fabric`.
#[repr(C)]
pub struct FabricOps {
    pub size: usize,
    pub domain: unsafe extern "C" fn(*mut Fid, *mut Info, *mut *mut Fid, *mut c_void) -> c_int,
    pub passive_ep: Unused,
    pub eq_open: unsafe extern "C" fn(*mut Fid, *mut EqAttr, *mut *mut Fid, *mut c_void) -> c_int,
    pub wait_open: Unused,
    pub trywait: unsafe extern "C" fn(*mut Fid, *mut *mut Fid, c_int) -> c_int,
    pub domain2:
        unsafe extern "C" fn(*mut Fid, *mut Info, *mut *mut Fid, u64, *mut c_void) -> c_int,
}

/// `fi_ops_domain`.
#[repr(C)]
pub struct DomainOps {
    pub size: usize,
    pub av_open: unsafe extern "C" fn(*mut Fid, *mut AvAttr, *mut *mut Fid, *mut c_void) -> c_int,
    pub cq_open: unsafe extern "C" fn(*mut Fid, *mut CqAttr, *mut *mut Fid, *mut c_void) -> c_int,
    pub endpoint: unsafe extern "C" fn(*mut Fid, *mut Info, *mut *mut Fid, *mut c_void) -> c_int,
    pub scalable_ep: Unused,
    pub cntr_open:
        unsafe extern "C" fn(*mut Fid, *mut CntrAttr, *mut *mut Fid, *mut c_void) -> c_int,
    pub poll_open: Unused,
    pub stx_ctx: Unused,
    pub srx_ctx: Unused,
    pub query_atomic: unsafe extern "C" fn(*mut Fid, c_int, c_int, *mut AtomicAttr, u64) -> c_int,
    pub query_collective: Unused,
    pub endpoint2:
        unsafe extern "C" fn(*mut Fid, *mut Info, *mut *mut Fid, u64, *mut c_void) -> c_int,
}

/// `fi_ops_mr`.
#[repr(C)]
pub struct MrOps {
    pub size: usize,
    pub reg: unsafe extern "C" fn(
        *mut Fid,
        *mut c_void,
        usize,
        u64,
        u64,
        u64,
        u64,
        *mut *mut Fid,
        *mut c_void,
    ) -> c_int,
    pub regv: unsafe extern "C" fn(
        *mut Fid,
        *const iovec,
        usize,
        u64,
        u64,
        u64,
        u64,
        *mut *mut Fid,
        *mut c_void,
    ) -> c_int,
    pub regattr: unsafe extern "C" fn(*mut Fid, *const MrAttr, u64, *mut *mut Fid) -> c_int,
}

/// `fi_ops_av`.
#[repr(C)]
pub struct AvOps {
    pub size: usize,
    pub insert:
        unsafe extern "C" fn(*mut Fid, *mut c_void, usize, *mut u64, u64, *mut c_void) -> c_int,
    pub insertsvc: unsafe extern "C" fn(
        *mut Fid,
        *const c_char,
        *const c_char,
        *mut u64,
        u64,
        *mut c_void,
    ) -> c_int,
    pub insertsym: Unused,
    pub remove: unsafe extern "C" fn(*mut Fid, *mut u64, usize, u64) -> c_int,
    pub lookup: unsafe extern "C" fn(*mut Fid, u64, *mut c_void, *mut usize) -> c_int,
    pub straddr:
        unsafe extern "C" fn(*mut Fid, *mut c_void, *mut c_char, *mut usize) -> *const c_char,
    pub av_set: Unused,
}

/// `fi_ops_cq`.
#[repr(C)]
pub struct CqOps {
    pub size: usize,
    pub read: unsafe extern "C" fn(*mut Fid, *mut c_void, usize) -> isize,
    pub readfrom: unsafe extern "C" fn(*mut Fid, *mut c_void, usize, *mut u64) -> isize,
    pub readerr: unsafe extern "C" fn(*mut Fid, *mut CqErrEntry, u64) -> isize,
    pub sread: unsafe extern "C" fn(*mut Fid, *mut c_void, usize, *mut c_void, c_int) -> isize,
    pub sreadfrom:
        unsafe extern "C" fn(*mut Fid, *mut c_void, usize, *mut u64, *mut c_void, c_int) -> isize,
    pub signal: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub strerror:
        unsafe extern "C" fn(*mut Fid, c_int, *mut c_void, *mut c_char, usize) -> *const c_char,
}

/// `fi_ops_cntr`.
#[repr(C)]
pub struct CntrOps {
    pub size: usize,
    pub read: unsafe extern "C" fn(*mut Fid) -> u64,
    pub readerr: unsafe extern "C" fn(*mut Fid) -> u64,
    pub add: unsafe extern "C" fn(*mut Fid, u64) -> c_int,
    pub set: unsafe extern "C" fn(*mut Fid, u64) -> c_int,
    pub wait: unsafe extern "C" fn(*mut Fid, u64, c_int) -> c_int,
    pub adderr: unsafe extern "C" fn(*mut Fid, u64) -> c_int,
    pub seterr: unsafe extern "C" fn(*mut Fid, u64) -> c_int,
}

/// `fi_ops_eq`.
#[repr(C)]
pub struct EqOps {
    pub size: usize,
    pub read: Unused,
    pub readerr: Unused,
    pub write: Unused,
    pub sread: unsafe extern "C" fn(*mut Fid, *mut c_void, *mut c_void, usize, c_int, u64) -> isize,
    pub strerror:
        unsafe extern "C" fn(*mut Fid, c_int, *mut c_void, *mut c_char, usize) -> *const c_char,
}

/// `fi_ops_ep`.
#[repr(C)]
pub struct EpOps {
    pub size: usize,
    pub cancel: unsafe extern "C" fn(*mut Fid, *mut c_void) -> isize,
    pub getopt: unsafe extern "C" fn(*mut Fid, c_int, c_int, *mut c_void, *mut usize) -> c_int,
    pub setopt: unsafe extern "C" fn(*mut Fid, c_int, c_int, *mut c_void, usize) -> c_int,
    pub tx_ctx: Unused,
    pub rx_ctx: Unused,
    pub rx_size_left: Unused,
    pub tx_size_left: Unused,
}

/// `fi_ops_cm`.
#[repr(C)]
pub struct CmOps {
    pub size: usize,
    pub setname: unsafe extern "C" fn(*mut Fid, *mut c_void, usize) -> c_int,
    pub getname: unsafe extern "C" fn(*mut Fid, *mut c_void, *mut usize) -> c_int,
    pub getpeer: Unused,
    pub connect: Unused,
    pub listen: Unused,
    pub accept: Unused,
    pub reject: Unused,
    pub shutdown: Unused,
    pub join: Unused,
}

type Pointer = *mut c_void;

/// Defines a table of data calls. Each takes its endpoint first.
macro_rules! data_calls {
    (#[$doc:meta] $table:ident { $($slot:ident($($name:ident: $kind:ty),*);)* } $(queries { $($query:ident),* })?) => {
        #[$doc]
        #[repr(C)]
        pub struct $table {
            pub size: usize,
            $(pub $slot: unsafe extern "C" fn(endpoint: *mut Fid, $($name: $kind),*) -> isize,)*
            $($(pub $query: unsafe extern "C" fn(*mut Fid, c_int, c_int, *mut usize) -> c_int,)*)?
        }
    };
}

data_calls! {
    /// `fi_ops_msg`.
    MsgOps {
        recv(start: Pointer, len: usize, desc: Pointer, peer: u64, context: Pointer);
        recvv(parts: *const iovec, desc: Pointer, count: usize, peer: u64, context: Pointer);
        recvmsg(message: *const Msg, flags: u64);
        send(start: Pointer, len: usize, desc: Pointer, peer: u64, context: Pointer);
        sendv(parts: *const iovec, desc: Pointer, count: usize, peer: u64, context: Pointer);
        sendmsg(message: *const Msg, flags: u64);
        inject(start: Pointer, len: usize, peer: u64);
        senddata(start: Pointer, len: usize, desc: Pointer, data: u64, peer: u64, context: Pointer);
        injectdata(start: Pointer, len: usize, data: u64, peer: u64);
    }
}

data_calls! {
    /// `fi_ops_tagged`.
    TaggedOps {
        recv(start: Pointer, len: usize, desc: Pointer, peer: u64, tag: u64, ignore: u64,
            context: Pointer);
        recvv(parts: *const iovec, desc: Pointer, count: usize, peer: u64, tag: u64, ignore: u64,
            context: Pointer);
        recvmsg(message: *const MsgTagged, flags: u64);
        send(start: Pointer, len: usize, desc: Pointer, peer: u64, tag: u64, context: Pointer);
        sendv(parts: *const iovec, desc: Pointer, count: usize, peer: u64, tag: u64,
            context: Pointer);
        sendmsg(message: *const MsgTagged, flags: u64);
        inject(start: Pointer, len: usize, peer: u64, tag: u64);
        senddata(start: Pointer, len: usize, desc: Pointer, data: u64, peer: u64, tag: u64,
            context: Pointer);
        injectdata(start: Pointer, len: usize, data: u64, peer: u64, tag: u64);
    }
}

data_calls! {
    /// `fi_ops_rma`.
    RmaOps {
        read(start: Pointer, len: usize, desc: Pointer, peer: u64, offset: u64, key: u64,
            context: Pointer);
        readv(parts: *const iovec, desc: Pointer, count: usize, peer: u64, offset: u64, key: u64,
            context: Pointer);
        readmsg(message: *const MsgRma, flags: u64);
        write(start: Pointer, len: usize, desc: Pointer, peer: u64, offset: u64, key: u64,
            context: Pointer);
        writev(parts: *const iovec, desc: Pointer, count: usize, peer: u64, offset: u64, key: u64,
            context: Pointer);
        writemsg(message: *const MsgRma, flags: u64);
        inject(start: Pointer, len: usize, peer: u64, offset: u64, key: u64);
        writedata(start: Pointer, len: usize, desc: Pointer, data: u64, peer: u64, offset: u64,
            key: u64, context: Pointer);
        injectdata(start: Pointer, len: usize, data: u64, peer: u64, offset: u64, key: u64);
    }
}

data_calls! {
    /// `fi_ops_atomic`.
    AtomicOps {
        write(values: Pointer, count: usize, desc: Pointer, peer: u64, offset: u64, key: u64,
            datatype: c_int, op: c_int, context: Pointer);
        writev(values: *const Ioc, desc: Pointer, count: usize, peer: u64, offset: u64, key: u64,
            datatype: c_int, op: c_int, context: Pointer);
        writemsg(message: *const MsgAtomic, flags: u64);
        inject(values: Pointer, count: usize, peer: u64, offset: u64, key: u64, datatype: c_int,
            op: c_int);
        readwrite(values: Pointer, count: usize, desc: Pointer, result: Pointer,
            result_desc: Pointer, peer: u64, offset: u64, key: u64, datatype: c_int, op: c_int,
            context: Pointer);
        readwritev(values: *const Ioc, desc: Pointer, count: usize, result: *const Ioc,
            result_desc: Pointer, results: usize, peer: u64, offset: u64, key: u64, datatype: c_int,
            op: c_int, context: Pointer);
        readwritemsg(message: *const MsgAtomic, result: *const Ioc, result_desc: Pointer,
            results: usize, flags: u64);
        compwrite(values: Pointer, count: usize, desc: Pointer, compare: Pointer,
            compare_desc: Pointer, result: Pointer, result_desc: Pointer, peer: u64, offset: u64,
            key: u64, datatype: c_int, op: c_int, context: Pointer);
        compwritev(values: *const Ioc, desc: Pointer, count: usize, compare: *const Ioc,
            compare_desc: Pointer, compares: usize, result: *const Ioc, result_desc: Pointer,
            results: usize, peer: u64, offset: u64, key: u64, datatype: c_int, op: c_int,
            context: Pointer);
        compwritemsg(message: *const MsgAtomic, compare: *const Ioc, compare_desc: Pointer,
            compares: usize, result: *const Ioc, result_desc: Pointer, results: usize, flags: u64);
    }
    queries { writevalid, readwritevalid, compwritevalid }
}

/// Stands for `fi_ops_collective`, and is longer than that.
#[repr(C)]
pub struct UnusedOps {
    pub size: usize,
    pub slots: [Unused; 24],
}
