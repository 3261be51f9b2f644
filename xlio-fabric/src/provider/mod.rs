//! The boundary between the protocol and what carries it.
//!
//! A provider supplies ordered, reliable byte streams between endpoints, and may supply a way to
//! reach a peer's memory directly. Matching, credit, keys and completions are the engine's, so
//! they are the same everywhere.

mod listener;
pub mod ofi;
pub mod shm;
pub mod tcp;
pub mod verbs;

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use crate::address::Address;
use crate::buffer::Buffer;
use crate::error::{Fault, Result, invalid};
pub(crate) use crate::memory::Registration;
use crate::memory::{Access, Exposed, Memory};
use crate::span::{Span, SpanMut};
use crate::statistics::Counters;
use crate::wire::HeaderWords;

/// The most parts in one [`Link::send`].
pub const MAX_PARTS: usize = 64;

/// An endpoint's address, and its ports in the order in which to try them.
pub type Listening = (Address, Vec<Box<dyn Port>>);

/// A provider, opened for one domain.
pub trait Transport: Send {
    fn listen(&mut self, service: Option<&str>) -> Result<Listening>;

    /// Makes memory known to the adapter, if there is one.
    fn register(&mut self, _memory: &Memory, _access: Access) -> Result<Option<Registration>> {
        Ok(None)
    }
}

/// Where an endpoint makes and takes links.
pub trait Port: Send {
    /// Starts a link without waiting. An error passes the turn to the next port.
    fn connect(&mut self, to: &Address) -> io::Result<Box<dyn Link>>;

    fn accept(&mut self) -> Option<Box<dyn Link>>;

    /// Called in place of `accept` while new links have to wait.
    fn defer(&mut self) {}

    /// A descriptor that is readable when `accept` is worth calling.
    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    /// Whether `drive` is needed in every round, and not only when descriptors are looked at.
    fn carries_links(&self) -> bool {
        false
    }

    /// Does the work that its links share. True if `accept` is worth calling.
    fn drive(&mut self) -> bool {
        false
    }

    /// Prepares to sleep. `descriptor` is watched anyway.
    fn arm(&mut self, _watch: &mut Watch) {}
}

/// An ordered, reliable byte stream to one peer. Nothing here blocks, unless it says so.
pub trait Link: Send {
    /// Takes as many bytes as fit now, perhaps none, of at most [`MAX_PARTS`] parts.
    fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize>;

    /// What [`send_zero_copy`](Self::send_zero_copy) takes, if anything.
    fn zero_copy(&self) -> Option<ZeroCopy> {
        None
    }

    /// Takes as many bytes as fit now without copying them. Once begun, they are all sent this way.
    /// `None` leaves these and all later ones to `send`.
    ///
    /// Also gives a number, from 1, if the link may read them even after the peer has answered.
    ///
    /// # Safety
    /// The bytes meet the link's [terms](Self::zero_copy). They stay valid until the peer has answered
    /// for them and `zero_copy_sends_ended` has reached that number, or until the link is dropped.
    unsafe fn send_zero_copy(&mut self, _bytes: Span<'_>) -> Option<io::Result<(usize, u64)>> {
        None
    }

    fn zero_copy_sends_ended(&self) -> u64 {
        0
    }

    /// Gives the bytes that are there now, perhaps none. The end of the stream is an error.
    fn receive(&mut self, into: SpanMut<'_>) -> io::Result<usize>;

    /// Lets it choose its path by its totals so far. True if that has changed its
    /// [terms](Self::zero_copy) or its descriptor, which may also appear in the next send.
    fn follow_traffic(&mut self, _total: Traffic) -> bool {
        false
    }

    /// What carries it, for the log.
    fn path(&self) -> &'static str {
        "libfabric"
    }

    /// The longest message that is best sent before it has matched.
    fn eager_limit(&self) -> usize {
        64 << 10
    }

    /// How many bytes of short messages are worth collecting for one `send`.
    fn batch_limit(&self) -> usize {
        64 << 10
    }

    /// Sends a whole frame with next to no work, or else nothing.
    ///
    /// # Safety
    /// `body` is readable.
    unsafe fn send_short(&mut self, _header: &HeaderWords, _body: *const [u8]) -> bool {
        false
    }

    /// The next bytes in place, perhaps none, which stay readable until the link's next call. The
    /// peer may be able to change them. `None` leaves it to `receive`.
    fn peek(&mut self) -> Option<*const [u8]> {
        None
    }

    /// Is done with that many of the bytes that `peek` gave.
    fn consume(&mut self, _len: usize) {}

    /// A descriptor that is readable when `on_readable` is worth calling.
    fn descriptor(&self) -> Option<RawFd> {
        None
    }

    fn on_readable(&mut self) {}

    /// A descriptor that is readable once the peer has died, when `on_peer_exit` must be called.
    fn exit_descriptor(&self) -> Option<RawFd> {
        None
    }

    fn on_peer_exit(&mut self) {}

    /// Whether `receive` is a system call that finds nothing unless the descriptor is readable.
    fn is_socket(&self) -> bool {
        false
    }

    /// Prepares to sleep until there are bytes, or room if `sending`. `descriptor` is watched for
    /// reading anyway.
    fn arm(&mut self, _sending: bool, _watch: &mut Watch) {}

    /// Whether what was sent would arrive even if the link were dropped now.
    fn is_flushed(&mut self) -> bool {
        true
    }

    /// Whether the peer is there, if the provider can tell without the peer making progress.
    fn is_alive(&mut self) -> Option<bool> {
        None
    }

    /// Whether the peer may well be at the address it claims, so that we can answer on this link.
    fn comes_from(&self, _address: &Address) -> bool {
        true
    }

    /// The way to the peer's memory.
    fn direct(&mut self) -> Option<&mut dyn Direct> {
        None
    }
}

/// The frames with data that a link has begun to send or receive, and the bytes of that data.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    pub frames: u64,
    pub bytes: u64,
}

impl Traffic {
    #[inline(always)]
    pub fn count(&mut self, len: usize) {
        self.frames += 1;
        self.bytes = self.bytes.wrapping_add(len as u64);
    }

    pub fn since(self, earlier: Self) -> Self {
        Self {
            frames: self.frames - earlier.frames,
            bytes: self.bytes.wrapping_sub(earlier.bytes),
        }
    }
}

/// What a link can send without a copy, from the length at which that costs less than copying.
#[derive(Clone, Copy)]
pub enum ZeroCopy {
    /// The kernel keeps the pages, and may send from them even after the link has failed. So they
    /// must be of our own mappings, and not ones that the program will use again.
    MappedPages { from: usize },
    /// The link reads the bytes as a slice, so nobody else may be able to change them.
    UnsharedBytes { from: usize },
}

impl ZeroCopy {
    pub fn takes(self, buffer: &Buffer, len: usize) -> bool {
        match self {
            Self::MappedPages { from } => {
                len >= from
                    && buffer
                        .memory()
                        .is_some_and(|memory| memory.mapping.is_some())
            }
            Self::UnsharedBytes { from } => len >= from && !buffer.is_shared(),
        }
    }
}

/// A peer's permission to reach some of its memory.
#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub address: u64,
    /// The provider's key or lease.
    pub token: u64,
    pub mappable: bool,
}

/// One read or write, already checked against the region.
pub struct Transfer<'a> {
    pub write: bool,
    pub local: &'a Buffer,
    pub window: Window,
    pub offset: u64,
    pub prefer: Mechanism,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    /// The mapping, or else frames.
    Mapping,
    /// The bulk mechanism, or else the mapping, or else frames.
    Bulk,
    /// The bulk mechanism, or else frames.
    BulkOnly,
    /// The mapping, or else the bulk mechanism, or else frames.
    Any,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Started {
    Done,
    /// `finished` will report it.
    Pending,
    /// Try again when something has finished.
    Busy,
    /// The window has been withdrawn: ask again.
    Stale,
    /// Use frames.
    Unable,
}

/// Reads and writes that do not involve the peer's engine.
pub trait Direct {
    /// Opens a region to the peer.
    fn grant(&mut self, region: &Exposed) -> Option<Window> {
        let registration = region.registration.as_ref()?;
        Some(Window {
            address: registration.base,
            token: registration.remote,
            mappable: false,
        })
    }

    /// Takes up the peer's grant of `size` bytes.
    fn admit(&mut self, _window: Window, _size: u64, _access: Access) {}

    /// Lets go of a window that was admitted.
    fn release(&mut self, _window: Window) {}

    /// Closes a granted window, or all of them, and waits for a copy that the peer's CPU has
    /// begun. False if that did not end in time.
    fn revoke(&mut self, _window: Option<Window>) -> bool {
        true
    }

    /// Whether the peer can reach unregistered memory, through a window with token 0.
    fn reaches_any_memory(&mut self) -> bool {
        false
    }

    fn start(&mut self, transfer: Transfer<'_>, counters: &mut Counters) -> io::Result<Started>;

    /// The end of the oldest pending transfer.
    fn finished(&mut self) -> Option<std::result::Result<(), Fault>> {
        None
    }
}

/// The descriptors to look at or sleep on, and for how long.
pub struct Watch {
    pub descriptors: Vec<libc::pollfd>,
    limit: Duration,
}

impl Watch {
    pub fn new(limit: Duration) -> Self {
        Self {
            descriptors: Vec::new(),
            limit,
        }
    }

    pub fn read(&mut self, fd: RawFd) {
        self.descriptors.push(libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        });
    }

    pub fn write(&mut self, fd: RawFd) {
        self.descriptors.push(libc::pollfd {
            fd,
            events: libc::POLLOUT,
            revents: 0,
        });
    }

    pub fn at_most(&mut self, limit: Duration) {
        self.limit = self.limit.min(limit);
    }

    /// False if a signal handler ran. Another thread may close a descriptor meanwhile, which
    /// costs at most a needless wake-up; that is why they are not borrowed, as rustix would need.
    pub fn wait(&mut self) -> bool {
        let limit = libc::timespec {
            tv_sec: self.limit.as_secs().min(3600) as _,
            tv_nsec: self.limit.subsec_nanos() as _,
        };
        let (list, len) = (self.descriptors.as_mut_ptr(), self.descriptors.len());
        // SAFETY: the list has `len` entries.
        unsafe { libc::ppoll(list, len as _, &limit, std::ptr::null()) >= 0 }
    }
}

pub fn random() -> u64 {
    let mut bytes = [0; 8];
    while rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())
        == Err(rustix::io::Errno::INTR)
    {}
    u64::from_ne_bytes(bytes)
}

fn port_number(service: Option<&str>) -> Result<u16> {
    service.map_or(Ok(0), |service| {
        (service.parse())
            .map_err(|_| invalid(format!("the service {service:?} is not a port number")))
    })
}
