//! An endpoint's bindings and defaults.

use std::collections::HashMap;
use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU16, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use xlio_fabric::{
    AddressVector, Claim, CompletionQueue, Counted, Domain, EndpointOptions, Envelope, Level,
    QUEUE_DEPTH, Transmit,
};
use xlio_fabric_abi::*;

use crate::calls::{Flags, Pointer, RX_FLAGS, TX_FLAGS};
use crate::counter::Counter;
use crate::object::{Class, Errno, INVALID, Result, UNSUPPORTED, explain};
use crate::queue::Queue;
use crate::vector::Vector;

/// The flag that binds a counter to each kind of operation.
const COUNTED: [(u64, Counted); 6] = [
    (FI_SEND, Counted::Sends),
    (FI_RECV, Counted::Receives),
    (FI_WRITE, Counted::Writes),
    (FI_READ, Counted::Reads),
    (FI_REMOTE_WRITE, Counted::RemoteWrites),
    (FI_REMOTE_READ, Counted::RemoteReads),
];

/// One direction's queue and default flags.
pub struct Direction {
    /// The queue, and whether only operations with `FI_COMPLETION` report success to it.
    pub queue: OnceLock<(CompletionQueue, bool)>,
    depth: usize,
    pub flags: AtomicU64,
}

impl Direction {
    fn new(flags: u64, size: usize) -> Self {
        Self {
            depth: if size == 0 { QUEUE_DEPTH } else { size },
            queue: OnceLock::new(),
            flags: flags.into(),
        }
    }

    #[inline(always)]
    pub fn reports(&self, flags: u64) -> bool {
        self.queue
            .get()
            .is_some_and(|(_, is_selective)| !is_selective || flags & FI_COMPLETION != 0)
    }
}

pub struct Endpoint {
    enabled: OnceLock<xlio_fabric::Endpoint>,
    pub domain: Domain,
    /// In the order of [`COUNTED`], each with what keeps it from being closed.
    counters: [OnceLock<(xlio_fabric::Counter, Arc<()>)>; 6],
    pub port: AtomicU16,
    peers: OnceLock<AddressVector>,
    pub tx: Direction,
    pub rx: Direction,
    pub is_directed: bool,
    pub min_multi_receive: AtomicUsize,
    /// Claimed messages, by the context that claimed them.
    pub claims: Mutex<HashMap<usize, (Claim, Envelope)>>,
}

impl Endpoint {
    /// # Safety
    /// What `info` points to is valid.
    pub unsafe fn new(domain: &Domain, info: &Info) -> Self {
        // SAFETY: the caller's promise.
        let (source, tx, rx) = unsafe {
            (
                read_socket_address(info.src_addr),
                info.tx_attr.as_ref(),
                info.rx_attr.as_ref(),
            )
        };
        Self {
            enabled: OnceLock::new(),
            domain: domain.clone(),
            counters: Default::default(),
            port: source.map_or(0, |source| source.port()).into(),
            peers: OnceLock::new(),
            tx: Direction::new(
                tx.map_or(0, |tx| tx.op_flags & TX_FLAGS),
                tx.map_or(0, |tx| tx.size),
            ),
            rx: Direction::new(
                rx.map_or(0, |rx| rx.op_flags & RX_FLAGS),
                rx.map_or(0, |rx| rx.size),
            ),
            is_directed: info.caps & FI_DIRECTED_RECV != 0,
            min_multi_receive: 64.into(),
            claims: Mutex::default(),
        }
    }

    /// The particulars of a transmit operation, and whether it is injected.
    #[inline(always)]
    pub fn describe_transmit(
        &self,
        context: Pointer,
        data: Option<u64>,
        from: Flags,
    ) -> Result<(Transmit, bool)> {
        let flags = match from {
            Flags::Default => self.tx.flags.load(Relaxed),
            Flags::Given(flags) => flags,
            Flags::Inject => FI_INJECT,
        };
        if flags & !(TX_FLAGS | FI_MORE | FI_REMOTE_CQ_DATA) != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        let level = match flags {
            _ if flags & (FI_DELIVERY_COMPLETE | FI_MATCH_COMPLETE) != 0 => Level::Delivery,
            _ if flags & FI_TRANSMIT_COMPLETE != 0 => Level::Transmit,
            _ => Level::Inject,
        };
        let how = Transmit::new(context.addr() as u64)
            .level(level)
            .report(!matches!(from, Flags::Inject) && self.tx.reports(flags));
        Ok((
            data.map_or(how, |data| how.data(data)),
            flags & FI_INJECT != 0,
        ))
    }

    #[inline(always)]
    pub fn enabled(&self) -> Result<&xlio_fabric::Endpoint> {
        self.enabled.get().ok_or(Errno(FI_EOPBADSTATE))
    }

    fn enable(&self) -> Result {
        if self.enabled.get().is_some() {
            return Ok(());
        }
        let mut options = EndpointOptions::default().depths(self.tx.depth, self.rx.depth);
        for ((_, counted), counter) in COUNTED.into_iter().zip(&self.counters) {
            if let Some((counter, _)) = counter.get() {
                options = options.count(counted, counter);
            }
        }
        let [tx, rx] =
            [&self.tx, &self.rx].map(|direction| direction.queue.get().map(|(queue, _)| queue));
        let has_counter = self.counters.iter().any(|counter| counter.get().is_some());
        let either = match tx.or(rx) {
            Some(queue) => queue.clone(),
            // Only errors go there, and the counters show those.
            None if has_counter => self.domain.completion_queue(1)?,
            None => return Err(Errno(FI_ENOCQ)),
        };
        let (peers, port) = (
            self.peers.get().ok_or(Errno(FI_ENOAV))?,
            self.port.load(Relaxed).to_string(),
        );
        let endpoint = self
            .domain
            .endpoint_with(
                Some(&port),
                peers,
                tx.unwrap_or(&either),
                rx.unwrap_or(&either),
                options,
            )
            .map_err(explain)?;
        let device = self
            .domain
            .interface()
            .device
            .as_deref()
            .unwrap_or("every interface");
        tracing::info!("opened the endpoint {} on {device}", endpoint.address());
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
                            Queue::of(other).inner.clone(),
                            flags & FI_SELECTIVE_COMPLETION != 0,
                        )))
                        .map_err(|_| INVALID)
                    }),
                FI_CLASS_CNTR
                    if COUNTED.iter().fold(flags, |rest, (flag, _)| rest & !flag) != 0 =>
                {
                    Err(Errno(FI_EBADFLAGS))
                }
                FI_CLASS_CNTR => (COUNTED.iter().zip(&self.counters))
                    .filter(|((flag, _), _)| flags & flag != 0)
                    .try_for_each(|(_, place)| {
                        let counter = Counter::of(other);
                        place
                            .set((counter.inner.clone(), counter.bindings.clone()))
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
