//! A kernel socket, and the path that its data takes.

mod adopt;
mod close;
mod control;
mod express;
mod hand_back;
mod inherit;
mod path;
mod record;
mod transfer;

use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::{
    AtomicBool, AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed},
};
use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::{SmallVec, smallvec};
use xlio_host::{PrivateFd, Shadow};
use xlio_local::Offer;
use xlio_netstack::Readiness;
use xlio_ring::Transport;

pub use control::Blocking;
pub(crate) use control::Choices;
pub use express::AtOnce;
use path::Path;
pub use transfer::{KernelCall, Outcome};

use crate::holders::Holders;
use crate::{Caller, Place, Reason, Runtime, Socket, Watcher, Watchers, lock};

/// One of the program's TCP or UDP sockets.
pub struct Endpoint {
    runtime: &'static Runtime,
    transport: Transport,
    state: Mutex<State>,
    pub(crate) watchers: Watchers,
    /// Calls that the kernel is serving. It would not notice if we took the socket from under them.
    in_kernel: AtomicU32,
    /// What those calls have sent and received.
    kernel_bytes: AtomicU64,
    pinned: AtomicBool,
    closed: AtomicBool,
}

struct State {
    /// The program's descriptors for the shadow.
    descriptors: SmallVec<[RawFd; 2]>,
    /// Our own, once the program has closed its last.
    orphan: Option<PrivateFd>,
    path: Path,
    /// Data calls left before the next try at adoption, and how many to leave after a failure.
    countdown: u32,
    backoff: u32,
    /// Whether there has been a try.
    was_tried: bool,
    /// Calls that are blocked in user space. As in Linux, they outlive `close`.
    blocked: u32,
    /// Data calls left that wait in user space while it is on the kernel, to open a gap for adoption.
    yielding: u32,
    offer: Offer,
    holders: Option<Holders>,
    /// Whether this process has stopped counting itself among the holders.
    left: bool,
    blocking: Blocking,
    choices: Choices,
}

impl State {
    /// The shadow, borrowed apart from the path. The lock keeps the descriptor open.
    fn split(&mut self) -> Option<(Shadow<'_>, &mut Path, &Choices)> {
        let fd = match self.descriptors.first() {
            // SAFETY: `Endpoint::new` and `duplicated` have the caller report a close beforehand.
            Some(&fd) => unsafe { BorrowedFd::borrow_raw(fd) },
            None => self.orphan.as_ref()?.as_fd(),
        };
        Some((Shadow(fd), &mut self.path, &self.choices))
    }

    /// The user-space part.
    #[inline]
    fn readiness(&mut self) -> Readiness {
        match self.split() {
            Some((shadow, path, _)) if path.is_ours() => path.readiness(shadow.0),
            _ => Readiness::empty(),
        }
    }

    fn shadow(&mut self) -> Option<Shadow<'_>> {
        self.split().map(|(shadow, ..)| shadow)
    }
}

/// An endpoint whose path cannot change while this is held.
pub struct Locked<'a> {
    held: Held<'a>,
    /// Declared last: housekeeping is started with no lock held.
    _then: AfterUnlock<'a>,
}

/// The lock itself, which housekeeping takes too.
struct Held<'a> {
    endpoint: &'a Arc<Endpoint>,
    state: MutexGuard<'a, State>,
}

impl Deref for Held<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Held<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

struct AfterUnlock<'a>(&'static Runtime, &'a Caller);

impl Drop for AfterUnlock<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.ensure_housekeeping(self.1);
    }
}

impl Endpoint {
    /// Starts to follow a new IPv4 or IPv6 socket.
    ///
    /// # Safety
    /// Only this process holds the socket, and `fd` stays open until [`Locked::closing`] is told.
    pub unsafe fn new(
        runtime: &'static Runtime,
        _caller: &Caller,
        fd: RawFd,
        transport: Transport,
    ) -> Arc<Self> {
        runtime.introduce();
        let endpoint = Self::with(runtime, fd, transport, Choices::default());
        let mut held = endpoint.hold();
        held.apply_defaults();
        if transport == Transport::Udp && runtime.interfaces.is_empty() {
            held.stay(Reason::NOT_NAMED);
        }
        drop(held);
        endpoint
    }

    /// Starts to follow what `accept` returned. It need not be TCP: that is checked later.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn accepted(
        runtime: &'static Runtime,
        _caller: &Caller,
        fd: RawFd,
        listener: Option<&Arc<Self>>,
    ) -> Arc<Self> {
        let inherited = listener.map(|listener| listener.hold().choices.clone());
        let endpoint = Self::with(
            runtime,
            fd,
            Transport::Tcp,
            Choices {
                accepted: true,
                polled: false,
                ..inherited.unwrap_or_default()
            },
        );
        let mut held = endpoint.hold();
        if listener.is_none() {
            held.apply_defaults();
        }
        if held.choices.unsupported {
            held.stay(Reason::UNSUPPORTED);
        }
        drop(held);
        endpoint
    }

    fn with(
        runtime: &'static Runtime,
        fd: RawFd,
        transport: Transport,
        choices: Choices,
    ) -> Arc<Self> {
        let state = State {
            descriptors: smallvec![fd],
            orphan: None,
            path: Path::Kernel(Reason::YOUNG),
            countdown: runtime.options.adopt_after,
            backoff: 0,
            was_tried: false,
            blocked: 0,
            yielding: 0,
            offer: Offer::default(),
            holders: None,
            left: false,
            blocking: Blocking::default(),
            choices,
        };
        Arc::new(Self {
            runtime,
            transport,
            state: Mutex::new(state),
            watchers: Watchers::default(),
            in_kernel: AtomicU32::new(0),
            kernel_bytes: AtomicU64::new(0),
            pinned: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        })
    }

    /// Locks it. This alone does not count as using the socket.
    #[inline]
    pub fn lock<'a>(self: &'a Arc<Self>, caller: &'a Caller) -> Locked<'a> {
        Locked {
            held: self.hold(),
            _then: AfterUnlock(self.runtime, caller),
        }
    }

    #[inline]
    fn hold<'a>(self: &'a Arc<Self>) -> Held<'a> {
        Held {
            endpoint: self,
            state: lock(&self.state),
        }
    }

    /// TCP or UDP.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// Those who wait for it.
    pub fn watchers(&self) -> &Watchers {
        &self.watchers
    }

    /// Whether it is on the kernel for good, so that data calls need not come here.
    pub fn is_pinned(&self) -> bool {
        self.pinned.load(Acquire)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }
}

impl Locked<'_> {
    /// Where its readiness is to be found.
    pub fn place(&self) -> Place {
        self.held.path.place()
    }

    /// Why it is on the kernel, if it is.
    pub fn reason(&self) -> Option<&Reason> {
        match &self.held.path {
            Path::Kernel(reason) => Some(reason),
            _ => None,
        }
    }

    /// The user-space part of what `poll` would report. Urgent data changes its [`place`](Self::place).
    #[inline]
    pub fn readiness(&mut self) -> Readiness {
        match self.held.readiness() {
            readiness if readiness.contains(Readiness::URGENT) => {
                self.withdraw(hand_back::URGENT);
                Readiness::empty()
            }
            readiness => readiness,
        }
    }

    /// Adds a watcher, which has set itself up for the present [`place`](Self::place).
    pub fn watch(&mut self, watcher: Arc<dyn Watcher>) {
        self.note_polled();
        self.held.endpoint.watchers.add(watcher);
    }

    /// The program waits for it through the frontend, so it will hear of readiness in user space.
    pub fn note_polled(&mut self) {
        self.held.choices.polled = true;
    }

    /// Removes a watcher.
    pub fn unwatch(&mut self, watcher: &dyn Watcher) {
        self.held
            .endpoint
            .watchers
            .remove(|other| std::ptr::addr_eq(other, watcher));
    }
}
