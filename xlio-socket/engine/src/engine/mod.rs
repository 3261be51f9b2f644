//! The engine itself: polling, sleeping, and the health of its ring.
//!
//! Its methods are grouped by job: [`next_hops`], [`steering`], [`moves`] to and from the kernel,
//! handshakes of its own in [`open`], looking after a [`connection`], [`icmp`], and a [`pause`].

mod connection;
mod icmp;
mod moves;
mod next_hops;
mod open;
mod pause;
mod steering;

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasherDefault, DefaultHasher};
use std::io;
use std::net::IpAddr;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use xlio_host::clock::{self, NEVER};
use xlio_host::{Host, Link};
use xlio_netstack::{Instant, NetStack, Stack, StackOptions, TcpId};
use xlio_ring::Ring;

use connection::Connection;
pub use connection::{Opening, Removed};
pub use moves::{Adopted, Adoption, Exported};
pub use open::Listener;

use crate::{Capture, Reason, StackRing};

/// The longest sleep of a thread that nothing could wake.
pub const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// An [`Engine`]'s settings.
#[non_exhaustive]
pub struct EngineOptions {
    /// Keys initial sequence numbers, SYN cookies and hash tables. By default it is random.
    pub secret: [u8; 16],
    /// A ceiling on the packets that the ring is given to cut into segments. 0 turns that off.
    pub max_tso: usize,
    /// Most frames that one poll takes. Default 64.
    pub poll_batch: usize,
    /// Nagle's algorithm applies to shorter segments, even with `TCP_NODELAY`.
    pub nodelay_threshold: u32,
    /// As [`StackOptions::coalesces_acks`].
    pub coalesces_acks: bool,
    /// Gets a copy of every frame.
    pub capture: Option<Arc<dyn Capture>>,
    /// Woken when [steering updates](Engine::steering_updates) are due, or the engine [retires](Engine::retirement).
    pub waker: Waker,
}

impl Default for EngineOptions {
    fn default() -> Self {
        let mut secret = [0; 16];
        let _ = rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty());
        Self {
            secret,
            max_tso: usize::MAX,
            poll_batch: 64,
            nodelay_threshold: 0,
            coalesces_acks: false,
            capture: None,
            waker: Waker::noop().clone(),
        }
    }
}

/// What a thread that has nothing to do waits for.
#[derive(Clone, Copy, Debug)]
pub struct Sleep {
    /// Polls readable when a frame has come.
    pub descriptor: Option<RawFd>,
    /// When to poll in any case.
    pub until: Instant,
}

/// One interface's ring and stack, and what keeps their flows true to the host.
pub struct Engine<R: Ring, H: Host> {
    stack: NetStack<StackRing<R>>,
    host: H,
    link: Link,
    waker: Waker,
    /// What the stack does not know of each connection. The packet path never looks here.
    connections: HashMap<TcpId, Box<Connection<H>>, BuildHasherDefault<DefaultHasher>>,
    /// The next hops in use.
    neighbours: BTreeMap<IpAddr, [u8; 6]>,
    /// The number by which the keeper knows the ring, if it steers for it.
    keeper_ring: Option<u32>,
    /// The same number, if the keeper makes the rules of the ring's TCP connections.
    keeper_connections: Option<u32>,
    /// Whether a peer has acknowledged data that went through the ring.
    is_proven: bool,
    /// Whether UDP flows wait for the ring's first frame.
    awaits_first_frame: bool,
    /// Enough to empty the ring twice. A flood may never let it be empty.
    drain_polls: usize,
    retirement: Option<Reason>,
    pause: pause::Pause,
}

impl<R: Ring, H: Host> Engine<R, H> {
    /// An engine for a ring that is open on `link`.
    pub fn new(ring: R, host: H, link: Link, options: EngineOptions) -> Self {
        let drain_polls = (2 * ring.capabilities().rx_buffers / options.poll_batch.max(1)).max(64);
        let ring = StackRing::new(ring, options.max_tso, options.capture);
        let mut stack_options = StackOptions::new(options.secret);
        stack_options.holds_icmp = true;
        stack_options.batch = options.poll_batch;
        stack_options.nodelay_threshold = options.nodelay_threshold;
        stack_options.coalesces_acks = options.coalesces_acks;
        Self {
            stack: NetStack::new(ring, stack_options, host.now()),
            host,
            link,
            waker: options.waker,
            connections: HashMap::default(),
            neighbours: BTreeMap::new(),
            keeper_ring: None,
            keeper_connections: None,
            is_proven: false,
            awaits_first_frame: false,
            drain_polls,
            retirement: None,
            pause: Default::default(),
        }
    }

    /// The stack, for a socket's state.
    #[inline]
    pub fn stack(&self) -> &NetStack<StackRing<R>> {
        &self.stack
    }

    /// The stack, to poll, send and receive. Connections come and go through the engine.
    #[inline]
    pub fn stack_mut(&mut self) -> &mut NetStack<StackRing<R>> {
        &mut self.stack
    }

    /// The ring that it was made with.
    #[inline]
    pub fn ring(&self) -> &R {
        self.stack.ring().inner()
    }

    /// The same, for its memory.
    #[inline]
    pub fn ring_mut(&mut self) -> &mut R {
        self.stack.ring_mut().inner_mut()
    }

    /// Its interface, as last seen.
    #[inline]
    pub fn link(&self) -> &Link {
        &self.link
    }

    /// Takes in what the ring has now, within a bound, unless it [is paused](Self::is_paused).
    pub fn drain(&mut self) {
        if !self.pause.is_on() {
            self.drain_even_if_paused();
        }
    }

    /// Lets the next [drain](Self::drain) reach every frame that is in the ring now.
    pub fn wait_for_frames(&mut self) {
        self.ring_mut().wait_for_frames();
    }

    /// For a socket that is about to leave, and would otherwise lose what waits in the ring.
    pub fn drain_even_if_paused(&mut self) {
        let now = self.host.now();
        for _ in 0..self.drain_polls {
            if self.stack.poll(now) == 0 {
                break;
            }
        }
    }

    /// Prepares to sleep. It may poll the stack, so look for events afterwards.
    pub fn arm(&mut self, now: Instant) -> Sleep {
        if self.pause.is_on() {
            let until = clock::after(now, POLL_INTERVAL);
            return Sleep {
                descriptor: None,
                until,
            };
        }
        let due = self.stack.next_deadline().unwrap_or(NEVER);
        let descriptor = self.ring_mut().arm();
        let until = match descriptor {
            Some(_) => due,
            None if self.stack.poll(now) > 0 => now,
            None => due.min(clock::after(now, POLL_INTERVAL)),
        };
        Sleep { descriptor, until }
    }

    /// Does the ring's periodic work, and [checks](Self::check_ring) it. Call it about twice a second.
    pub fn maintain(&mut self) -> Option<io::Error> {
        self.judge_icmp();
        self.ring_mut().maintain();
        self.check_ring()
    }

    /// Why the ring does not work now, if it does not. Unless it waits for its link, the engine retires.
    pub fn check_ring(&mut self) -> Option<io::Error> {
        let error = self.ring_mut().failure()?;
        let reason = Reason::RingFailed(error.to_string());
        match error.raw_os_error() {
            Some(libc::ENETDOWN) if self.ring().capabilities().outlasts_link_down => {}
            // An error without a number says that the interface has changed, which a new ring mends.
            None | Some(libc::ENETDOWN | libc::ENODEV | libc::ENXIO) => {
                self.retire(reason.into_transient())
            }
            Some(_) => self.retire(reason),
        }
        Some(error)
    }

    /// Looks at the interface again, after the host has announced a change.
    pub fn follow_link(&mut self, name: &str) {
        let link = self.host.link(name).ok();
        let Some(link) = link.filter(|link| link.index == self.link.index) else {
            return self.retire(Reason::LinkGone);
        };
        if !link.running && !self.ring().capabilities().outlasts_link_down {
            self.retire(Reason::LinkGone);
        } else if link.mtu > self.link.mtu {
            // A ring's buffers are sized by the MTU that it found.
            self.retire(Reason::MtuGrew);
        }
        self.link = link;
        self.ring_mut().maintain();
    }

    /// Why it should take no more sockets, and give back those that it has.
    #[inline]
    pub fn retirement(&self) -> Option<&Reason> {
        self.retirement.as_ref()
    }

    fn retire(&mut self, reason: Reason) {
        if self.retirement.is_none() {
            self.retirement = Some(reason);
            self.waker.wake_by_ref();
        }
    }
}
