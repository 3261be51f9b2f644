//! A kernel socket, and the state machine that chooses the path of its data.
//!
//! [`state`] has the states. [`adopt`] has the moves out of the kernel and [`hand_back`] those back,
//! and both end in [`Locked::enter`]. A move starts with a call of the program's, in [`transfer`],
//! [`control`] or [`close`], or with one of housekeeping's [`notices`].

mod adopt;
mod attempts;
mod close;
mod control;
mod direct;
mod hand_back;
mod notices;
mod record;
mod state;
mod transfer;

use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};

use smallvec::{SmallVec, smallvec};
use xlio_host::sync::lock;
use xlio_host::{PrivateFd, Shadow};
use xlio_netstack::Readiness;
use xlio_ring::Transport;

use attempts::Attempts;
pub use control::Blocking;
pub use direct::call_directly;
use state::State;
pub use transfer::{KernelCall, Outcome};

use crate::config::SocketConfig;
use crate::data_path::DataPath;
use crate::{Caller, Holders, Place, Reason, Runtime, Stopped, Watcher, Watchers};

/// One of the program's TCP or UDP sockets.
pub struct Endpoint {
    runtime: &'static Runtime,
    transport: Transport,
    inner: Mutex<Inner>,
    watchers: Watchers,
    /// Calls that the kernel is serving. It would not notice if we took the socket from under them.
    in_kernel: AtomicU32,
    /// What those calls have sent and received.
    kernel_bytes: AtomicU64,
    /// It is on the kernel for a permanent reason. A copy of the state, to read without the lock.
    kernel_only: AtomicBool,
    /// No descriptor and no call of the program's is left. Also read without the lock.
    closed: AtomicBool,
}

struct Inner {
    state: State,
    /// The program's descriptors for the shadow.
    descriptors: SmallVec<[RawFd; 2]>,
    /// Our own, once the program has closed its last.
    orphan: Option<PrivateFd>,
    /// Calls that are blocked in user space, or between two steps. As in Linux, they outlive `close`.
    blocked_calls: u32,
    /// While it has the process's grant of [`direct`] calls, how many that was for.
    direct_calls: Option<u32>,
    holders: Option<Box<dyn Holders>>,
    /// The other holders have been [told](Locked::leave) not to count on this process.
    has_left: bool,
    blocking: Blocking,
    config: SocketConfig,
}

impl Inner {
    /// The shadow, borrowed apart from the state. The lock keeps the descriptor open.
    #[inline]
    fn split(&mut self) -> Option<(Shadow<'_>, &mut State, &SocketConfig)> {
        let fd = match self.descriptors.first() {
            // SAFETY: `Endpoint::new` and `duplicated` have the caller report a close beforehand.
            Some(&fd) => unsafe { BorrowedFd::borrow_raw(fd) },
            None => self.orphan.as_ref()?.as_fd(),
        };
        Some((Shadow(fd), &mut self.state, &self.config))
    }

    /// Runs `task` on what it knows of other holders, if anything, and its shadow.
    fn with_holders<T>(
        &mut self,
        task: impl FnOnce(&mut dyn Holders, Option<BorrowedFd<'_>>) -> T,
    ) -> Option<T> {
        let mut holders = self.holders.take()?;
        let result = task(&mut *holders, self.shadow().map(|shadow| shadow.0));
        self.holders = Some(holders);
        Some(result)
    }

    fn shadow(&mut self) -> Option<Shadow<'_>> {
        self.split().map(|(shadow, ..)| shadow)
    }

    /// The user-space part.
    #[inline]
    fn readiness(&mut self) -> Readiness {
        match self.split() {
            Some((shadow, state, _)) if state.is_adopted() => state.readiness(shadow),
            _ => Readiness::empty(),
        }
    }
}

/// An endpoint whose state cannot change while this is held.
pub struct Locked<'a> {
    endpoint: &'a Arc<Endpoint>,
    inner: MutexGuard<'a, Inner>,
    /// Declared last: housekeeping is started with no lock held.
    _then: Option<StartHousekeeping<'a>>,
}

struct StartHousekeeping<'a>(&'static Runtime, &'a Caller);

impl Drop for StartHousekeeping<'_> {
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
        runtime.warn_at_first_socket();
        let endpoint = Self::with(runtime, fd, transport, SocketConfig::default());
        let mut locked = endpoint.hold();
        locked.apply_defaults();
        if transport == Transport::Udp && runtime.interfaces.is_empty() {
            locked.set_kernel_reason(Reason::InterfaceNotNamed);
        }
        drop(locked);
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
        runtime.lifetimes.count_accepted();
        let inherited = listener.map(|listener| listener.hold().inner.config.clone());
        let endpoint = Self::with(
            runtime,
            fd,
            Transport::Tcp,
            SocketConfig {
                accepted: true,
                is_from_parent: false,
                polled: false,
                ..inherited.unwrap_or_default()
            },
        );
        let mut locked = endpoint.hold();
        if listener.is_none() {
            locked.apply_defaults();
        }
        if let Some(option) = locked.inner.config.unsupported {
            runtime.open_board();
            locked.set_kernel_reason(Reason::UnsupportedOption(option));
        }
        drop(locked);
        endpoint
    }

    /// Starts to follow a TCP or UDP socket that another process made, and may still hold.
    ///
    /// # Safety
    /// There is at least one of `descriptors`, and each stays open until [`Locked::closing`] is told.
    pub unsafe fn received(
        runtime: &'static Runtime,
        _caller: &Caller,
        descriptors: &[RawFd],
        transport: Transport,
        holders: Box<dyn Holders>,
    ) -> Arc<Self> {
        // SAFETY: it is open.
        let shadow = Shadow(unsafe { BorrowedFd::borrow_raw(descriptors[0]) });
        let config = SocketConfig::of_unknown_origin(shadow, transport);
        let endpoint = Self::with(runtime, descriptors[0], transport, config);
        let mut locked = endpoint.hold();
        locked.inner.descriptors = descriptors.into();
        locked.inner.holders = Some(holders);
        // It may yet listen, and pass the defaults on.
        if transport == Transport::Tcp && shadow.remote().is_err() {
            locked.apply_defaults();
        }
        drop(locked);
        endpoint
    }

    fn with(
        runtime: &'static Runtime,
        fd: RawFd,
        transport: Transport,
        config: SocketConfig,
    ) -> Arc<Self> {
        let attempts = Attempts::first(runtime.options().adopt_after);
        let inner = Inner {
            state: State::kernel(Reason::TooFewCalls, attempts),
            descriptors: smallvec![fd],
            orphan: None,
            blocked_calls: 0,
            direct_calls: None,
            holders: None,
            has_left: false,
            blocking: Blocking::default(),
            config,
        };
        Arc::new(Self {
            runtime,
            transport,
            inner: Mutex::new(inner),
            watchers: Watchers::default(),
            in_kernel: AtomicU32::new(0),
            kernel_bytes: AtomicU64::new(0),
            kernel_only: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        })
    }

    /// Locks it. This alone does not count as using the socket.
    #[inline]
    pub fn lock<'a>(self: &'a Arc<Self>, caller: &'a Caller) -> Locked<'a> {
        let mut locked = self.hold();
        locked._then = Some(StartHousekeeping(self.runtime, caller));
        locked
    }

    /// Locks it for a [single try](Locked::try_send), unless `fd` is no longer one of its descriptors.
    #[inline(always)]
    pub fn lock_descriptor<'a>(
        self: &'a Arc<Self>,
        _caller: &Caller,
        fd: RawFd,
    ) -> Option<Locked<'a>> {
        // `contains` is made for long slices, and nearly every socket has one descriptor.
        let has_it = |all: &[RawFd]| all == [fd] || all.contains(&fd);
        Some(self.hold()).filter(|locked| has_it(&locked.inner.descriptors))
    }

    /// Locks it while the other threads are stopped, when none may be started.
    pub fn lock_alone<'a>(self: &'a Arc<Self>, _stopped: &'a Stopped) -> Locked<'a> {
        self.hold()
    }

    /// Locks it for a caller that adopts nothing.
    #[inline]
    fn hold(self: &Arc<Self>) -> Locked<'_> {
        Locked {
            endpoint: self,
            inner: lock(&self.inner),
            _then: None,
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
    pub fn is_kernel_only(&self) -> bool {
        self.kernel_only.load(Acquire)
    }

    /// Its calls since it was first due for adoption, of which the present path has had `present`.
    fn calls_since_due(&self, config: &SocketConfig, present: u32) -> u32 {
        let calls = config.earlier_calls.saturating_add(present);
        calls.saturating_sub(self.runtime.options().adopt_after)
    }

    fn has_calls_in_kernel(&self) -> bool {
        self.in_kernel.load(SeqCst) != 0
    }

    fn end_kernel_call(&self) {
        // A `fork` from a signal handler has reset the count.
        let _ = (self.in_kernel).fetch_update(SeqCst, SeqCst, |calls| calls.checked_sub(1));
    }

    fn is_closed(&self) -> bool {
        self.closed.load(Relaxed)
    }
}

impl Locked<'_> {
    /// Completes a move: tells the other processes, those who wait, and the log.
    fn enter(&mut self, state: State) {
        let Inner {
            config, state: old, ..
        } = &mut *self.inner;
        config.earlier_calls = config.earlier_calls.saturating_add(old.calls());
        let was_adopted = std::mem::replace(&mut self.inner.state, state).is_adopted();
        let is_adopted = self.inner.state.is_adopted();
        self.endpoint
            .watchers
            .set_engines(self.inner.state.engines());
        self.endpoint.watchers.moved(self.place());
        self.publish_state();
        if let Some(holders) = self
            .inner
            .holders
            .as_ref()
            .filter(|_| was_adopted != is_adopted)
        {
            holders.set_adopted(is_adopted);
        }
    }

    /// Records another reason for a socket that is on the kernel.
    fn set_kernel_reason(&mut self, reason: Reason) {
        if reason.is_permanent() && !self.endpoint.is_kernel_only() {
            self.abandon_direct_calls();
            (self.inner)
                .with_holders(|holders, socket| socket.map(|it| holders.keep_on_kernel(it)));
        }
        if let State::Kernel(on_kernel) = &mut self.inner.state
            && on_kernel.reason != reason
            && !self.endpoint.is_kernel_only()
        {
            if reason.is_permanent() {
                on_kernel.offer = Default::default();
                self.endpoint.watchers.moved(Place::Kernel);
            }
            // Many short connections end so, and their state shows it.
            let is_news = reason != Reason::ShutDown;
            on_kernel.reason = reason;
            if is_news {
                return self.publish_state();
            }
            self.endpoint.kernel_only.store(true, Release);
            self.log_path();
        }
    }

    fn publish_state(&mut self) {
        let endpoint = self.endpoint;
        if let Some((shadow, State::Kernel(on_kernel), _)) = self.inner.split() {
            endpoint.runtime.note_reason(shadow.0, &on_kernel.reason);
        }
        // After the watchers, since other threads then go to the kernel without taking the lock.
        endpoint
            .kernel_only
            .store(self.reason().is_some_and(Reason::is_permanent), Release);
        self.log_path();
    }

    /// Where its readiness is to be found.
    #[inline]
    pub fn place(&self) -> Place {
        self.inner.state.place()
    }

    /// Whether this process carries its data.
    pub fn is_adopted(&self) -> bool {
        self.inner.state.is_adopted()
    }

    /// Why it is on the kernel, if it is.
    pub fn reason(&self) -> Option<&Reason> {
        match &self.inner.state {
            State::Kernel(on_kernel) => Some(&on_kernel.reason),
            _ => None,
        }
    }

    /// What it knows of other processes that hold it. It is `None` until the frontend sets it.
    pub fn holders(&mut self) -> &mut Option<Box<dyn Holders>> {
        &mut self.inner.holders
    }

    /// Whether a process that is related to this one by `fork` holds it too.
    pub fn is_shared(&self) -> bool {
        self.inner.holders.as_ref().is_some_and(|it| it.is_shared())
    }

    /// The user-space part of what `poll` would report. Urgent data changes its [`place`](Self::place).
    #[inline]
    pub fn readiness(&mut self) -> Readiness {
        match self.inner.readiness() {
            readiness if readiness.contains(Readiness::URGENT) => {
                self.begin_hand_back(Reason::PeerSentUrgentData);
                Readiness::empty()
            }
            readiness => readiness,
        }
    }

    /// Adds a watcher, which has set itself up for the present [`place`](Self::place).
    pub fn watch(&mut self, watcher: Arc<dyn Watcher>) {
        self.note_polled();
        self.endpoint.watchers.add(watcher);
    }

    /// Removes a watcher.
    pub fn unwatch(&mut self, watcher: &dyn Watcher) {
        (self.endpoint.watchers).remove(|other| std::ptr::addr_eq(other, watcher));
    }

    /// The program waits for it through the frontend, so it will hear of readiness in user space.
    pub fn note_polled(&mut self) {
        self.inner.config.polled = true;
    }
}
