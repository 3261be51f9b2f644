//! libfabric's endpoints, connected or not, and sleeping on their queues.

use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, ptr};

use rustix::event::{PollFd, PollFlags};
use xlio_fabric_abi::system::{Entry, Infos, Object, check, padded_name};
use xlio_fabric_abi::{self as abi, *};

use super::fabric::{Fabric, Memory, first};

/// How long to sleep when the provider cannot wake us, as `shm` cannot.
const POLL_INTERVAL: Duration = Duration::from_micros(250);
/// On `verbs`, each write with immediate data uses up a posted receive.
const RECEIVES: usize = 64;

/// The slots of libfabric's tables that only connected endpoints use.
type PassiveEp = unsafe extern "C" fn(*mut Fid, *mut Info, *mut *mut Fid, *mut c_void) -> c_int;
type Listen = unsafe extern "C" fn(*mut Fid) -> c_int;
type Connect = unsafe extern "C" fn(*mut Fid, *const c_void, *const c_void, usize) -> c_int;
type Accept = unsafe extern "C" fn(*mut Fid, *const c_void, usize) -> c_int;
type Reject = unsafe extern "C" fn(*mut Fid, *mut c_void, *const c_void, usize) -> c_int;
type Shutdown = unsafe extern "C" fn(*mut Fid, u64) -> c_int;
type EqRead = unsafe extern "C" fn(*mut Fid, *mut u32, *mut CmEntry, usize, u64) -> isize;
type EqReadErr = unsafe extern "C" fn(*mut Fid, *mut EqErrEntry, u64) -> isize;

/// `fi_eq_cm_entry`, with room for any provider's private data.
#[repr(C)]
struct CmEntry {
    fid: *mut Fid,
    info: *mut Info,
    data: [u8; 256],
}

/// `fi_eq_err_entry`.
#[repr(C)]
struct EqErrEntry {
    fid: *mut Fid,
    context: *mut c_void,
    data: u64,
    err: c_int,
    prov_errno: c_int,
    err_data: *mut c_void,
    err_data_size: usize,
}

/// A sleep on several queues.
pub struct Sleep {
    descriptors: Vec<RawFd>,
    limit: Duration,
}

impl Sleep {
    pub fn new(limit: Duration) -> Self {
        Self {
            descriptors: Vec::new(),
            limit,
        }
    }

    /// For work that no descriptor announces.
    pub fn shorten(&mut self) {
        self.limit = self.limit.min(POLL_INTERVAL);
    }

    fn add<T>(
        &mut self,
        fabric: &Object<abi::Fabric>,
        queue: &Object<T>,
        descriptor: Option<RawFd>,
    ) {
        let Some(descriptor) = descriptor else {
            return self.shorten();
        };
        // SAFETY: this is `fi_trywait` on one queue.
        match -unsafe { ((*fabric.ops).trywait)(fabric.fid(), &mut queue.fid(), 1) } {
            0 => self.descriptors.push(descriptor),
            libc::EAGAIN => self.limit = Duration::ZERO,
            _ => self.shorten(),
        }
    }

    /// False if a signal handler has run.
    pub fn run(self) -> bool {
        // SAFETY: a descriptor whose queue has closed meanwhile would only end the sleep.
        let borrow = |&descriptor: &RawFd| unsafe { BorrowedFd::borrow_raw(descriptor) };
        let mut watched: Vec<_> = (self.descriptors.iter().map(borrow))
            .map(|descriptor| PollFd::from_borrowed_fd(descriptor, PollFlags::IN))
            .collect();
        rustix::event::poll(&mut watched, self.limit.try_into().ok().as_ref()).is_ok()
    }
}

pub enum CmEvent {
    Request(Request),
    Connected,
    Ended(io::Error),
}

/// A connection request.
pub struct Request(Infos);

impl Request {
    pub fn peer(&self) -> Option<SocketAddr> {
        // SAFETY: on `tcp` and `verbs` this is a socket address, if there is one.
        unsafe { read_socket_address(first(&self.0).ok()?.info().dest_addr) }
    }
}

struct EventQueue {
    queue: Object<abi::Eq>,
    descriptor: Option<RawFd>,
}

impl EventQueue {
    fn open(fabric: &Fabric) -> io::Result<Self> {
        let fabric = &fabric.domain.fabric;
        // SAFETY: this is `fi_eq_open`, and zeroes are valid attributes.
        let queue: Object<abi::Eq> = unsafe {
            let mut attributes = EqAttr {
                size: 64,
                wait_obj: FI_WAIT_FD,
                ..mem::zeroed()
            };
            Object::open(Some(fabric.clone()), |out| {
                ((*fabric.ops).eq_open)(fabric.fid(), &mut attributes, out, ptr::null_mut())
            })?
        };
        let descriptor = queue.descriptor();
        Ok(Self { queue, descriptor })
    }

    fn read(&self) -> Option<CmEvent> {
        // SAFETY: these are `fi_eq_read` and `fi_eq_readerr`. Zeroes are valid entries, and a
        // request's description is ours to free.
        unsafe {
            let (ops, fid) = (&*self.queue.ops, self.queue.fid());
            let (mut event, mut entry) = (0, mem::zeroed::<CmEntry>());
            let read = mem::transmute::<Unused, EqRead>(ops.read);
            let result = read(fid, &mut event, &mut entry, size_of::<CmEntry>(), 0) as c_int;
            match event {
                _ if result == -FI_EAVAIL => {
                    let mut entry = mem::zeroed::<EqErrEntry>();
                    mem::transmute::<Unused, EqReadErr>(ops.readerr)(fid, &mut entry, 0);
                    Some(CmEvent::Ended(error_of(entry.err)))
                }
                _ if result < 0 => None,
                FI_CONNREQ => Some(CmEvent::Request(Request(Infos::from_raw(entry.info)))),
                FI_CONNECTED => Some(CmEvent::Connected),
                FI_SHUTDOWN => Some(CmEvent::Ended(io::Error::other("the peer has closed"))),
                _ => None,
            }
        }
    }
}

/// The error that an entry of a queue reports.
pub fn error_of(number: c_int) -> io::Error {
    let error = check(-number.saturating_abs()).err();
    error.unwrap_or(io::ErrorKind::Other.into())
}

/// `fid_pep`.
#[repr(C)]
struct Pep {
    fid: Fid,
    ops: *const EpOps,
    cm: *const CmOps,
}

/// A passive endpoint.
pub struct Passive {
    endpoint: Object<Pep>,
    events: EventQueue,
    fabric: Arc<Object<abi::Fabric>>,
}

impl Passive {
    pub fn listen(on: &Fabric) -> io::Result<Self> {
        let (events, fabric, entry) = (EventQueue::open(on)?, &on.domain.fabric, on.entry()?);
        // SAFETY: these are `fi_passive_ep`, `fi_pep_bind` and `fi_listen`. The order of the
        // fields closes the endpoint before its queue.
        unsafe {
            let open = mem::transmute::<Unused, PassiveEp>((*fabric.ops).passive_ep);
            let endpoint = Object::<Pep>::open(Some(fabric.clone()), |out| {
                open(fabric.fid(), entry.as_ptr(), out, ptr::null_mut())
            })?;
            check((endpoint.base().bind)(
                endpoint.fid(),
                events.queue.fid(),
                0,
            ))?;
            check(mem::transmute::<Unused, Listen>((*endpoint.cm).listen)(
                endpoint.fid(),
            ))?;
            Ok(Self {
                endpoint,
                events,
                fabric: fabric.clone(),
            })
        }
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        let mut name = [0u64; 16];
        let (start, mut len) = (name.as_mut_ptr().cast(), size_of_val(&name));
        // SAFETY: this is `fi_getname`, and the buffer is long enough for any socket address.
        unsafe {
            check(((*self.endpoint.cm).getname)(
                self.endpoint.fid(),
                start,
                &mut len,
            ))?;
            read_socket_address(start).ok_or(io::ErrorKind::AddrNotAvailable.into())
        }
    }

    pub fn next_request(&self) -> Option<Request> {
        match self.events.read()? {
            CmEvent::Request(request) => Some(request),
            _ => None,
        }
    }

    pub fn reject(&self, request: Request) {
        let Ok(entry) = first(&request.0) else { return };
        // SAFETY: this is `fi_reject`, once for the request.
        unsafe {
            let reject = mem::transmute::<Unused, Reject>((*self.endpoint.cm).reject);
            reject(self.endpoint.fid(), entry.info().handle, ptr::null(), 0);
        }
    }

    pub fn arm(&self, sleep: &mut Sleep) {
        sleep.add(&self.fabric, &self.events.queue, self.events.descriptor);
    }
}

enum Peers {
    One(EventQueue),
    Any(Object<abi::Av>),
}

/// An endpoint with queues of its own, so that closing it leaves no completion behind. The fields
/// are in the order in which they must be closed.
pub struct Endpoint {
    endpoint: Object<abi::Ep>,
    peers: Peers,
    queue: Object<abi::Cq>,
    descriptor: Option<RawFd>,
    fabric: Arc<Object<abi::Fabric>>,
    peer: u64,
    needs_receives: bool,
    is_connected: bool,
    pub max_write: usize,
}

impl Endpoint {
    pub fn open(fabric: &Fabric, entry: Entry<'_>, depth: usize) -> io::Result<Self> {
        let domain = &fabric.domain;
        let (queue, descriptor) = domain.completion_queue(depth.max(256), FI_CQ_FORMAT_DATA)?;
        let peers = match fabric.has_connections() {
            true => Peers::One(EventQueue::open(fabric)?),
            false => Peers::Any(domain.address_vector(entry)?),
        };
        // SAFETY: the order of the fields closes it first. Every entry has receive attributes.
        let (endpoint, mode) = unsafe {
            let endpoint = match &peers {
                Peers::One(events) => domain.endpoint(entry, &events.queue, &queue),
                Peers::Any(vector) => domain.endpoint(entry, vector, &queue),
            };
            (endpoint?, entry.info().mode | (*entry.info().rx_attr).mode)
        };
        Ok(Self {
            endpoint,
            peers,
            queue,
            descriptor,
            fabric: domain.fabric.clone(),
            peer: FI_ADDR_UNSPEC,
            needs_receives: mode & FI_RX_CQ_DATA != 0,
            is_connected: false,
            max_write: entry.attributes().2.max_msg_size.max(1),
        })
    }

    pub fn accept(fabric: &Fabric, request: Request, depth: usize) -> io::Result<Self> {
        let accepted = Self::open(fabric, first(&request.0)?, depth)?;
        (0..RECEIVES).for_each(|_| accepted.post_receive());
        let endpoint = &accepted.endpoint;
        // SAFETY: this is `fi_accept`, with the one byte of private data that the SDK sends.
        check(unsafe {
            let accept = mem::transmute::<Unused, Accept>((*endpoint.cm).accept);
            accept(endpoint.fid(), [0u8].as_ptr().cast(), 1)
        })?;
        Ok(accepted)
    }

    /// Starts to connect, or without connections names the peer of later writes.
    pub fn connect(&mut self, name: &[u8]) -> io::Result<()> {
        if let Peers::Any(vector) = &self.peers {
            self.peer = vector.insert(name)?;
            return Ok(());
        }
        let (name, endpoint) = (padded_name(name)?, &self.endpoint);
        // SAFETY: this is `fi_connect`, and the name is as long as any socket address.
        check(unsafe {
            let connect = mem::transmute::<Unused, Connect>((*endpoint.cm).connect);
            connect(endpoint.fid(), name.as_ptr().cast(), ptr::null(), 0)
        })
        .map(drop)
    }

    pub fn name(&self) -> io::Result<Vec<u8>> {
        self.endpoint.name()
    }

    fn post_receive(&self) {
        let (endpoint, none) = (&self.endpoint, ptr::null_mut());
        if self.needs_receives {
            // SAFETY: this is `fi_recv` of no bytes.
            unsafe { ((*endpoint.msg).recv)(endpoint.fid(), none, 0, none, FI_ADDR_UNSPEC, none) };
        }
    }

    pub fn next_event(&mut self) -> Option<CmEvent> {
        let Peers::One(events) = &self.peers else {
            return None;
        };
        let event = events.read()?;
        self.is_connected = matches!(event, CmEvent::Connected);
        Some(event)
    }

    /// Drives the provider, and takes one completion.
    pub fn next_completion(&self) -> io::Result<Option<CqEntry>> {
        match self.queue.read() {
            Some(done) if done.err != 0 => Err(error_of(done.err)),
            Some(done) if done.entry.flags & FI_WRITE == 0 => {
                self.post_receive();
                Ok(Some(done.entry))
            }
            done => Ok(done.map(|done| done.entry)),
        }
    }

    /// Starts to write a range of `memory`. False means "not now".
    ///
    /// # Safety
    /// `memory` must live until the completion, or until the endpoint is dropped.
    pub unsafe fn write(
        &self,
        memory: &Memory,
        bytes: Range<usize>,
        to: RmaIov,
        data: Option<u32>,
        context: usize,
    ) -> io::Result<bool> {
        let (mut descriptor, len) = (memory.descriptor(), bytes.len());
        let here = libc::iovec {
            iov_base: memory.range(bytes.start, len).cast(),
            iov_len: len,
        };
        let message = MsgRma {
            msg_iov: &here,
            desc: (&raw mut descriptor).cast(),
            iov_count: 1,
            addr: self.peer,
            rma_iov: &to,
            rma_iov_count: 1,
            context: ptr::without_provenance_mut(context),
            data: data.unwrap_or(0).into(),
        };
        let flags = FI_COMPLETION | FI_DELIVERY_COMPLETE | data.map_or(0, |_| FI_REMOTE_CQ_DATA);
        // SAFETY: this is `fi_writemsg`; the rest is the caller's promise.
        match unsafe { ((*self.endpoint.rma).writemsg)(self.endpoint.fid(), &message, flags) }
            as c_int
        {
            again if again == -libc::EAGAIN => Ok(false),
            result => check(result).map(|_| true),
        }
    }

    pub fn arm(&self, sleep: &mut Sleep) {
        sleep.add(&self.fabric, &self.queue, self.descriptor);
        if let Peers::One(events) = &self.peers {
            sleep.add(&self.fabric, &events.queue, events.descriptor);
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if self.is_connected {
            // SAFETY: this is `fi_shutdown` of a connected endpoint.
            unsafe {
                mem::transmute::<Unused, Shutdown>((*self.endpoint.cm).shutdown)(
                    self.endpoint.fid(),
                    0,
                )
            };
        }
    }
}
