//! Setting up endpoints.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock};

use xlio_fabric::{AddressVector, Claim};
use xlio_fabric_abi::*;

use crate::domain::Domain;
use crate::info::{RX_FLAGS, TX_FLAGS};
use crate::object::{
    Class, Errno, INVALID, Result, UNSUPPORTED, copy_out, count, explain, status, unsupported,
};
use crate::queue::Queue;
use crate::transfer;
use crate::vector::Vector;

/// One direction's queue and default flags.
pub struct Direction {
    /// The queue, and whether only operations with `FI_COMPLETION` report success to it.
    pub queue: OnceLock<(Queue, bool)>,
    pub flags: AtomicU64,
}

impl Direction {
    fn new(flags: u64) -> Self {
        Self {
            queue: OnceLock::new(),
            flags: flags.into(),
        }
    }

    pub fn reports(&self, flags: u64) -> bool {
        self.queue
            .get()
            .is_some_and(|(_, is_selective)| !is_selective || flags & FI_COMPLETION != 0)
    }
}

pub struct Endpoint {
    enabled: OnceLock<xlio_fabric::Endpoint>,
    domain: xlio_fabric::Domain,
    port: AtomicU16,
    peers: OnceLock<AddressVector>,
    pub tx: Direction,
    pub rx: Direction,
    pub is_directed: bool,
    pub min_multi_receive: AtomicUsize,
    /// Claimed messages, by the context that claimed them.
    pub claims: Mutex<HashMap<usize, Claim>>,
}

impl Endpoint {
    pub fn enabled(&self) -> Result<&xlio_fabric::Endpoint> {
        self.enabled.get().ok_or(Errno(FI_EOPBADSTATE))
    }

    fn enable(&self) -> Result {
        if self.enabled.get().is_some() {
            return Ok(());
        }
        let (tx, rx) = (self.tx.queue.get(), self.rx.queue.get());
        let ((tx, _), (rx, _)) = tx.or(rx).zip(rx.or(tx)).ok_or(Errno(FI_ENOCQ))?;
        let (peers, port) = (
            self.peers.get().ok_or(Errno(FI_ENOAV))?,
            self.port.load(Relaxed).to_string(),
        );
        let endpoint = self
            .domain
            .endpoint(Some(&port), peers, tx.inner(), rx.inner())
            .map_err(explain)?;
        self.enabled
            .set(endpoint)
            .map_err(|_| Errno(FI_EOPBADSTATE))
    }
}

impl Class for Endpoint {
    type Header = Ep;
    const CLASS: usize = FI_CLASS_EP;

    unsafe fn bind(&self, other: *mut Fid, flags: u64) -> Result {
        if self.enabled.get().is_some() {
            return Err(Errno(FI_EOPBADSTATE));
        }
        // SAFETY: the class says what it is.
        unsafe {
            match other.as_ref().ok_or(INVALID)?.class {
                FI_CLASS_AV => self
                    .peers
                    .set(Vector::of(other).peers.clone())
                    .map_err(|_| INVALID),
                FI_CLASS_CQ if flags & (FI_SEND | FI_RECV) == 0 => Err(Errno(FI_EBADFLAGS)),
                FI_CLASS_CQ => [(FI_SEND, &self.tx), (FI_RECV, &self.rx)]
                    .iter()
                    .filter(|(flag, _)| flags & flag != 0)
                    .try_for_each(|(_, direction)| {
                        (direction.queue.set((
                            Queue::of(other).clone(),
                            flags & FI_SELECTIVE_COMPLETION != 0,
                        )))
                        .map_err(|_| INVALID)
                    }),
                FI_CLASS_EQ => Ok(()),
                _ => Err(UNSUPPORTED),
            }
        }
    }

    unsafe fn control(&self, command: c_int, argument: *mut c_void) -> Result {
        if command == FI_ENABLE {
            return self.enable();
        }
        if !matches!(command, FI_GETOPSFLAG | FI_SETOPSFLAG) {
            return Err(UNSUPPORTED);
        }
        // SAFETY: these commands take a pointer to flags.
        let flags = unsafe { argument.cast::<u64>().as_mut() }.ok_or(INVALID)?;
        let (direction, allowed) = match *flags & (FI_SEND | FI_RECV) {
            FI_SEND => (&self.tx, TX_FLAGS),
            FI_RECV => (&self.rx, RX_FLAGS),
            _ => return Err(INVALID),
        };
        match (command, *flags & !(FI_SEND | FI_RECV)) {
            (FI_GETOPSFLAG, _) => *flags = direction.flags.load(Relaxed),
            (_, wanted) if wanted & !allowed == 0 => direction.flags.store(wanted, Relaxed),
            _ => return Err(Errno(FI_EBADFLAGS)),
        }
        Ok(())
    }
}

static OPS: EpOps = EpOps {
    size: size_of::<EpOps>(),
    cancel,
    getopt,
    setopt,
    tx_ctx: unsupported,
    rx_ctx: unsupported,
    rx_size_left: unsupported,
    tx_size_left: unsupported,
};

static CM_OPS: CmOps = CmOps {
    size: size_of::<CmOps>(),
    setname,
    getname,
    getpeer: unsupported,
    connect: unsupported,
    listen: unsupported,
    accept: unsupported,
    reject: unsupported,
    shutdown: unsupported,
    join: unsupported,
};

static NO_OPS: UnusedOps = UnusedOps {
    size: size_of::<UnusedOps>(),
    slots: [unsupported; _],
};

pub unsafe extern "C" fn open(
    domain: *mut Fid,
    info: *mut Info,
    out: *mut *mut Fid,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { open_with_flags(domain, info, out, 0, context) }
}

pub unsafe extern "C" fn open_with_flags(
    domain: *mut Fid,
    info: *mut Info,
    out: *mut *mut Fid,
    flags: u64,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let info = info.as_ref().ok_or(INVALID)?;
        if flags != 0
            || info
                .ep_attr
                .as_ref()
                .is_some_and(|ep| !matches!(ep.kind, 0 | FI_EP_RDM))
        {
            return Err(UNSUPPORTED);
        }
        let endpoint = Endpoint {
            enabled: OnceLock::new(),
            domain: Domain::of(domain).0.clone(),
            port: read_socket_address(info.src_addr)
                .map_or(0, |source| source.port())
                .into(),
            peers: OnceLock::new(),
            tx: Direction::new(info.tx_attr.as_ref().map_or(0, |tx| tx.op_flags & TX_FLAGS)),
            rx: Direction::new(info.rx_attr.as_ref().map_or(0, |rx| rx.op_flags & RX_FLAGS)),
            is_directed: info.caps & FI_DIRECTED_RECV != 0,
            min_multi_receive: 64.into(),
            claims: Mutex::default(),
        };
        endpoint.publish(context, out, |fid| Ep {
            fid,
            ops: &OPS,
            cm: &CM_OPS,
            msg: &transfer::MSG_OPS,
            rma: &transfer::RMA_OPS,
            tagged: &transfer::TAGGED_OPS,
            atomic: &NO_OPS,
            collective: &NO_OPS,
        })
    })
}

unsafe extern "C" fn cancel(fid: *mut Fid, context: *mut c_void) -> isize {
    // SAFETY: the caller's promise.
    let endpoint = unsafe { Endpoint::of(fid) };
    count(|| {
        Ok(endpoint
            .enabled()?
            .cancel(context.addr() as u64)
            .map(|_| 0)?)
    })
}

fn known_option(level: c_int, name: c_int) -> Result {
    ((level, name) == (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV))
        .then_some(())
        .ok_or(Errno(libc::ENOPROTOOPT))
}

unsafe extern "C" fn getopt(
    fid: *mut Fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        known_option(level, name)?;
        copy_out(
            &Endpoint::of(fid)
                .min_multi_receive
                .load(Relaxed)
                .to_ne_bytes(),
            value,
            len,
        )
    })
}

unsafe extern "C" fn setopt(
    fid: *mut Fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        known_option(level, name)?;
        let value = (len == size_of::<usize>()).then(|| value.cast::<usize>().read_unaligned());
        Endpoint::of(fid)
            .min_multi_receive
            .store(value.ok_or(INVALID)?, Relaxed);
        Ok(())
    })
}

unsafe extern "C" fn setname(fid: *mut Fid, name: *mut c_void, len: usize) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let endpoint = Endpoint::of(fid);
        let name = (len >= size_of::<libc::sockaddr_in>())
            .then(|| read_socket_address(name))
            .flatten()
            .ok_or(INVALID)?;
        if endpoint.enabled.get().is_some() {
            return Err(Errno(FI_EOPBADSTATE));
        }
        if name.ip().to_string() != endpoint.domain.interface().node {
            return Err(Errno(libc::EADDRNOTAVAIL));
        }
        endpoint.port.store(name.port(), Relaxed);
        Ok(())
    })
}

unsafe extern "C" fn getname(fid: *mut Fid, into: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the caller's promise.
    status(|| unsafe {
        let name = Endpoint::of(fid)
            .enabled()?
            .address()
            .socket_address()
            .ok_or(INVALID)?;
        copy_out(&socket_address_bytes(name), into, len)
    })
}
