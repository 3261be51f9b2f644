//! rdmacm: connecting reliable queue pairs by IP address and port.
//!
//! | Client | Server |
//! |---|---|
//! | [`Id::resolve_address`], [`EventKind::AddressResolved`] | [`Id::listen`] |
//! | [`Id::resolve_route`], [`EventKind::RouteResolved`] | |
//! | [`Id::queue_pair`], [`Id::connect`] | [`EventKind::ConnectRequest`] with a new [`Id`] |
//! | | [`Id::queue_pair`], [`Id::accept`] |
//! | [`EventKind::Established`] | [`EventKind::Established`] |

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{ptr, slice};

use rustix::net::SocketAddrAny;
use rustix::net::addr::SocketAddrStorage;

use crate::error::check;
use crate::handle::{Handle, set_nonblocking};
use crate::reliable::ConnectionId;
use crate::{CompletionQueue, Device, Error, Limits, ProtectionDomain, QueuePair, Result, sys};

/// Where the events of some [`Id`]s arrive. It polls readable when one waits. Clones share it.
#[derive(Clone, Debug)]
pub struct EventChannel(Arc<Channel>);

#[derive(Debug)]
struct Channel {
    handle: Handle<sys::rdma_event_channel>,
    /// Taking an event changes its id and queue pair, and librdmacm does not lock those.
    lock: Mutex<()>,
}

/// Something that happened to an [`Id`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The id's [token](Id::token). For a request, the listener's.
    pub token: u64,
    /// What happened.
    pub kind: EventKind,
    /// What the peer sent along, padded with zeros.
    pub private_data: Vec<u8>,
}

/// What happened to an [`Id`].
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// The id now has its [device](Id::device).
    AddressResolved,
    /// It can connect.
    RouteResolved,
    /// A peer wants to connect. Accept or reject this new id; dropping it rejects too.
    ConnectRequest(Id),
    /// The queue pair is ready to send.
    Established,
    /// Nobody listens there, or the listener refused.
    Rejected,
    /// The connection is over. [`Id::disconnect`] flushes its queue pair.
    Disconnected,
    /// It cannot go on: no address, route or answer, or its device is gone.
    Failed(Error),
    /// Nothing that needs handling, under librdmacm's name.
    Other(String),
}

impl EventChannel {
    /// A new channel. Its descriptor does not block. Fails where there is no RDMA device.
    pub fn new() -> Result<Self> {
        crate::device::loaded()?;
        let cm = sys::rdmacm()?;
        // SAFETY: that is its destructor.
        let handle = unsafe {
            let channel = (cm.rdma_create_event_channel)();
            let handle = Handle::plain(
                "open the RDMA connection manager",
                channel,
                cm.rdma_destroy_event_channel,
            )?;
            set_nonblocking((*channel).fd)?;
            handle
        };
        Ok(Self(Arc::new(Channel {
            handle,
            lock: Mutex::new(()),
        })))
    }

    fn lock(&self) -> MutexGuard<'_, ()> {
        self.0.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes the next event, if one waits.
    pub fn take_event(&self) -> Result<Option<Event>> {
        let cm = sys::rdmacm()?;
        let _locked = self.lock();
        let mut raw = ptr::null_mut();
        // SAFETY: the channel is open.
        match check("read a connection event", unsafe {
            (cm.rdma_get_cm_event)(self.0.handle.ptr(), &raw mut raw)
        }) {
            Err(error) if error.errno() == Some(libc::EAGAIN) => return Ok(None),
            other => other?,
        }
        // SAFETY: the event and its id are valid until it is acknowledged, when this handle drops.
        // All ids are of the connected kind, and a request's is new and ours to destroy.
        unsafe {
            let _acknowledge = Handle::new("read a connection event", raw, cm.rdma_ack_cm_event)?;
            let (event, peer) = (&*raw, (*raw).param.conn);
            let token = (*event.id).context as u64;
            let failed = |action, otherwise| {
                EventKind::Failed(Error::os(
                    action,
                    if event.status < 0 {
                        -event.status
                    } else {
                        otherwise
                    },
                ))
            };
            let kind = match event.event {
                sys::RDMA_CM_EVENT_ADDR_RESOLVED => EventKind::AddressResolved,
                sys::RDMA_CM_EVENT_ROUTE_RESOLVED => EventKind::RouteResolved,
                sys::RDMA_CM_EVENT_CONNECT_REQUEST => EventKind::ConnectRequest(Id::adopt(
                    self,
                    event.id,
                    [peer.responder_resources, peer.initiator_depth],
                )?),
                sys::RDMA_CM_EVENT_ESTABLISHED => EventKind::Established,
                sys::RDMA_CM_EVENT_REJECTED => EventKind::Rejected,
                sys::RDMA_CM_EVENT_DISCONNECTED => EventKind::Disconnected,
                sys::RDMA_CM_EVENT_ADDR_ERROR => failed("resolve the address", libc::EHOSTUNREACH),
                sys::RDMA_CM_EVENT_ROUTE_ERROR => failed("resolve the route", libc::ENETUNREACH),
                sys::RDMA_CM_EVENT_CONNECT_ERROR => failed("connect", libc::ECONNABORTED),
                sys::RDMA_CM_EVENT_UNREACHABLE => failed("reach the peer", libc::ETIMEDOUT),
                sys::RDMA_CM_EVENT_DEVICE_REMOVAL => failed("use the device", libc::ENODEV),
                other => EventKind::Other(sys::text((cm.rdma_event_str)(other))),
            };
            let private_data = match peer.private_data.is_null() {
                true => Vec::new(),
                false => {
                    slice::from_raw_parts(peer.private_data.cast(), peer.private_data_len.into())
                        .to_vec()
                }
            };
            Ok(Some(Event {
                token,
                kind,
                private_data,
            }))
        }
    }
}

impl AsFd for EventChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns the descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.0.handle.ptr()).fd) }
    }
}

/// A listener, or one end of a connection. Clones share it.
#[derive(Clone, Debug)]
pub struct Id(Arc<IdInner>);

#[derive(Debug)]
struct IdInner {
    handle: Handle<sys::rdma_cm_id>,
    channel: EventChannel,
    token: u64,
    /// Most reads under way, towards this end and from it.
    reads: [u8; 2],
}

impl Id {
    /// The most private data in a request. An answer can have 196 bytes, and a rejection 148.
    pub const MAX_REQUEST_DATA: usize = 56;

    /// A new id, whose events go to `channel`.
    pub fn new(channel: &EventChannel) -> Result<Self> {
        let mut id = ptr::null_mut();
        // SAFETY: the channel is open, and the id is new.
        unsafe {
            let create = sys::rdmacm()?.rdma_create_id;
            check(
                "make a connection id",
                create(
                    channel.0.handle.ptr(),
                    &raw mut id,
                    ptr::null_mut(),
                    sys::RDMA_PS_TCP,
                ),
            )?;
            Self::adopt(channel, id, [16; 2])
        }
    }

    /// # Safety
    /// `id` is on `channel`, and nobody else owns or uses it.
    unsafe fn adopt(
        channel: &EventChannel,
        id: *mut sys::rdma_cm_id,
        reads: [u8; 2],
    ) -> Result<Self> {
        static TOKENS: AtomicU64 = AtomicU64::new(1);
        let token = TOKENS.fetch_add(1, Relaxed);
        // SAFETY: passed on to the caller. The channel is dropped after the handle.
        let handle = unsafe {
            (*id).context = ptr::without_provenance_mut(token as usize);
            Handle::new("make a connection id", id, sys::rdmacm()?.rdma_destroy_id)?
        };
        Ok(Self(Arc::new(IdInner {
            handle,
            channel: channel.clone(),
            token,
            reads,
        })))
    }

    /// Names it in [`Event`]s. No other id of this process ever has the same.
    pub fn token(&self) -> u64 {
        self.0.token
    }

    fn call(
        &self,
        action: &'static str,
        call: impl FnOnce(&sys::Rdmacm, *mut sys::rdma_cm_id) -> i32,
    ) -> Result<()> {
        let _locked = self.0.channel.lock();
        check(action, call(sys::rdmacm()?, self.0.handle.ptr()))
    }

    /// Takes a local address. Port 0 picks a free one; a specific address also picks the device.
    pub fn bind(&self, address: SocketAddr) -> Result<()> {
        let mut address = SocketAddrAny::from(address);
        // SAFETY: the id is alive, and the call only reads the address.
        self.call("bind the address", |cm, id| unsafe {
            (cm.rdma_bind_addr)(id, address.as_mut_ptr().cast())
        })
    }

    /// Sets the IP traffic class of its connections on RoCEv2. Call it before connecting or
    /// listening.
    pub fn set_traffic_class(&self, mut class: u8) -> Result<()> {
        const RDMA_OPTION_ID: i32 = 0;
        const RDMA_OPTION_ID_TOS: i32 = 0;
        // SAFETY: the id is alive, and this option is one byte.
        self.call("set the traffic class", |cm, id| unsafe {
            (cm.rdma_set_option)(
                id,
                RDMA_OPTION_ID,
                RDMA_OPTION_ID_TOS,
                (&raw mut class).cast(),
                1,
            )
        })
    }

    /// Starts to take requests, after [`Self::bind`].
    pub fn listen(&self, backlog: u16) -> Result<()> {
        // SAFETY: the id is alive.
        self.call("listen", |cm, id| unsafe {
            (cm.rdma_listen)(id, backlog.into())
        })
    }

    /// Starts to look for the device that leads to `peer`.
    pub fn resolve_address(&self, peer: SocketAddr, limit: Duration) -> Result<()> {
        let mut peer = SocketAddrAny::from(peer);
        // SAFETY: the id is alive, and the call only reads the address.
        self.call("resolve the address", |cm, id| unsafe {
            (cm.rdma_resolve_addr)(id, ptr::null_mut(), peer.as_mut_ptr().cast(), millis(limit))
        })
    }

    /// Starts to look for a path, once the address is resolved.
    pub fn resolve_route(&self, limit: Duration) -> Result<()> {
        // SAFETY: the id is alive.
        self.call("resolve the route", |cm, id| unsafe {
            (cm.rdma_resolve_route)(id, millis(limit))
        })
    }

    /// The device that it is bound to. All ids on one device give [equal](Device::eq) ones, which
    /// differ from what [`Device::open`] gives.
    pub fn device(&self) -> Result<Device> {
        let _locked = self.0.channel.lock();
        // SAFETY: the id is alive. librdmacm closes a device once it is unplugged and no id uses
        // it, which `keep_open` prevents.
        unsafe {
            let context = (*self.0.handle.ptr()).verbs;
            if context.is_null() {
                return Err(Error::os("find the connection's device", libc::ENODEV));
            }
            keep_open(context)?;
            Device::from_context(Handle::borrowed("find the connection's device", context)?)
        }
    }

    /// Its own address.
    pub fn local_address(&self) -> Option<SocketAddr> {
        let _locked = self.0.channel.lock();
        // SAFETY: the id is alive, and the union is a `sockaddr_storage`.
        unsafe { decode((&raw const (*self.0.handle.ptr()).route.addr.__bindgen_anon_1).cast()) }
    }

    /// The other end's address.
    pub fn peer_address(&self) -> Option<SocketAddr> {
        let _locked = self.0.channel.lock();
        // SAFETY: as above.
        unsafe { decode((&raw const (*self.0.handle.ptr()).route.addr.__bindgen_anon_2).cast()) }
    }

    /// Makes the connection's one queue pair, from objects of its [device](Self::device). It takes
    /// receives at once.
    pub fn queue_pair(
        &self,
        domain: &ProtectionDomain,
        sends: &CompletionQueue,
        receives: &CompletionQueue,
        limits: Limits,
    ) -> Result<QueuePair> {
        QueuePair::create(
            domain,
            Some(Arc::new(self.clone())),
            [sends, receives],
            limits,
        )
    }

    fn parameters(&self, private_data: &[u8]) -> Result<sys::rdma_conn_param> {
        let most = self.device()?.attributes().max_reads;
        Ok(sys::rdma_conn_param {
            private_data: private_data.as_ptr().cast(),
            private_data_len: length(private_data)?,
            responder_resources: self.0.reads[0].min(most),
            initiator_depth: self.0.reads[1].min(most),
            retry_count: 7,
            // No limit.
            rnr_retry_count: 7,
            ..Default::default()
        })
    }

    /// Asks the peer to connect, once the route is resolved and the queue pair made.
    pub fn connect(&self, private_data: &[u8]) -> Result<()> {
        let mut parameters = self.parameters(private_data)?;
        // SAFETY: the id is alive, and the call copies the data.
        self.call("connect", |cm, id| unsafe {
            (cm.rdma_connect)(id, &raw mut parameters)
        })
    }

    /// Accepts a request, once the queue pair is made.
    pub fn accept(&self, private_data: &[u8]) -> Result<()> {
        let mut parameters = self.parameters(private_data)?;
        // SAFETY: as above.
        self.call("accept", |cm, id| unsafe {
            (cm.rdma_accept)(id, &raw mut parameters)
        })
    }

    /// Refuses a request.
    pub fn reject(&self, private_data: &[u8]) -> Result<()> {
        let len = length(private_data)?;
        // SAFETY: as above.
        self.call("reject", |cm, id| unsafe {
            (cm.rdma_reject)(id, private_data.as_ptr().cast(), len)
        })
    }

    /// Ends the connection and flushes its queue pair. Both ends get [`EventKind::Disconnected`].
    pub fn disconnect(&self) -> Result<()> {
        // SAFETY: the id is alive, and the call dereferences its device.
        self.call("disconnect", |cm, id| unsafe {
            if (*id).verbs.is_null() {
                libc::ENOTCONN
            } else {
                (cm.rdma_disconnect)(id)
            }
        })
    }
}

impl ConnectionId for Id {
    unsafe fn attach(
        &self,
        domain: &ProtectionDomain,
        wanted: &mut sys::ibv_qp_init_attr,
    ) -> Result<*mut sys::ibv_qp> {
        let mut pair = ptr::null_mut();
        // SAFETY: the id is alive, and the caller answers for the rest.
        self.call("make a reliable queue pair", |cm, id| unsafe {
            if !(*id).qp.is_null() || (*id).verbs != domain.device().context() {
                return libc::EINVAL;
            }
            let status = (cm.rdma_create_qp)(id, domain.ptr(), wanted);
            pair = (*id).qp;
            status
        })?;
        Ok(pair)
    }

    unsafe fn detach(&self) {
        // SAFETY: passed on to the caller.
        let _ = self.call("destroy the queue pair", |cm, id| unsafe {
            (cm.rdma_destroy_qp)(id);
            0
        });
    }
}

/// Takes a reference to each of librdmacm's devices for good, once for each new one.
fn keep_open(context: *mut sys::ibv_context) -> Result<()> {
    static KEPT: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let mut kept = KEPT.lock().unwrap_or_else(PoisonError::into_inner);
    if !kept.contains(&context.addr()) {
        // SAFETY: the count is optional.
        if unsafe { (sys::rdmacm()?.rdma_get_devices)(ptr::null_mut()) }.is_null() {
            return Err(Error::last("list the connection manager's devices"));
        }
        kept.push(context.addr());
    }
    Ok(())
}

fn length(private_data: &[u8]) -> Result<u8> {
    u8::try_from(private_data.len())
        .map_err(|_| Error::os("send that much private data", libc::EINVAL))
}

fn millis(limit: Duration) -> i32 {
    limit.as_millis().try_into().unwrap_or(i32::MAX)
}

/// # Safety
/// `storage` is a `sockaddr_storage`.
unsafe fn decode(storage: *const SocketAddrStorage) -> Option<SocketAddr> {
    // SAFETY: passed on to the caller.
    let address = unsafe { SocketAddrAny::read(storage, size_of::<SocketAddrStorage>() as u32) };
    address.try_into().ok()
}
