//! The stack: its sockets, and the loop that drives them.
//!
//! A poll takes one batch from the ring, runs the timers that are due, lets each scheduled connection
//! send, and flushes. Nothing scans the sockets, so idle ones cost nothing.

mod control;
mod icmp;
mod input;
mod open;
mod tcp;
mod udp;

use arrayvec::ArrayVec;
use xlio_ring::{Ring, RxPiece, Span};

use crate::env::{Env, RingFull, Source};
use crate::fragments::Fragments;
use crate::tcp::{Connection, Listeners, Owner, Table};
use crate::time::{MICROSECOND, NEVER};
use crate::udp::{Receivers, Sender};
use crate::{Counters, Event, Instant, Readiness, Stack};
pub use control::{TcpControl, UdpControl};
pub use icmp::IcmpError;

/// How soon a full ring is tried again.
const RING_RETRY: u64 = 100 * MICROSECOND;

/// The settings of a [`NetStack`].
#[derive(Clone)]
#[non_exhaustive]
pub struct StackOptions {
    /// Keys hashes, initial sequence numbers and SYN cookies. It must be random and stay private.
    pub secret: [u8; 16],
    /// ICMP errors wait for [`NetStack::take_icmp`], so that a firewall can judge them. Those about
    /// connections that the caller does not hold are dropped.
    pub holds_icmp: bool,
    /// Pieces that one poll takes from the ring, besides room for one frame of the most pieces. Default 64.
    pub batch: usize,
    /// Nagle's algorithm applies to segments shorter than this, even with [`TcpOptions::nodelay`](crate::TcpOptions::nodelay).
    pub nodelay_threshold: u32,
    /// A one-way flood of small segments gets one acknowledgment in 32 µs, and the last waits up to 130 µs.
    pub coalesces_acks: bool,
}

impl StackOptions {
    /// The default settings.
    pub const fn new(secret: [u8; 16]) -> Self {
        Self {
            secret,
            holds_icmp: false,
            batch: 64,
            nodelay_threshold: 0,
            coalesces_acks: false,
        }
    }
}

/// Ethernet, IPv4, IPv6, UDP and TCP on one ring. Its calls are those of [`Stack`].
pub struct NetStack<R: Ring> {
    env: Env<R>,
    connections: Table,
    listeners: Listeners,
    receivers: Receivers,
    sender: Sender,
    fragments: Fragments,
    batch: Vec<RxPiece>,
    /// The payload of the packet in hand.
    spans: Vec<Span>,
    /// When to tell UDP senders to try again.
    udp_retry_at: u64,
    held_icmp: Option<Box<ArrayVec<IcmpError, { icmp::MAX_HELD }>>>,
}

impl<R: Ring> NetStack<R> {
    /// A stack without sockets.
    pub fn new(ring: R, options: StackOptions, now: Instant) -> Self {
        let pieces = options.batch + ring.capabilities().max_rx_pieces;
        Self {
            env: Env {
                nodelay_threshold: options.nodelay_threshold,
                coalesces_acks: options.coalesces_acks,
                ..Env::new(ring, &options.secret, now)
            },
            connections: Table::default(),
            listeners: Listeners::default(),
            receivers: Receivers::default(),
            sender: Sender::new(),
            fragments: Fragments::new(),
            batch: Vec::with_capacity(pieces),
            spans: Vec::with_capacity(pieces),
            udp_retry_at: NEVER,
            held_icmp: options.holds_icmp.then(Box::default),
        }
    }

    /// The ring.
    pub fn ring(&self) -> &R {
        &self.env.ring
    }

    /// The ring, to steer flows, to sleep, or to use its pool.
    pub fn ring_mut(&mut self) -> &mut R {
        &mut self.env.ring
    }

    /// What the stack has seen and done.
    pub fn counters(&self) -> Counters {
        self.env.counters
    }

    /// How many TCP connections it holds, counting half-open, waiting and released ones.
    pub fn connections(&self) -> usize {
        self.connections.slab.len()
    }

    #[cfg(test)]
    pub(crate) fn set_fast_paths(&mut self, fast_paths: bool) {
        self.env.fast_paths = fast_paths;
    }

    #[inline]
    fn next_timer(&self) -> u64 {
        self.env
            .wheel
            .earliest()
            .min(self.fragments.deadline)
            .min(self.udp_retry_at)
    }

    #[inline(never)]
    fn run_timers(&mut self) {
        let env = &mut self.env;
        while let Some(index) = env.wheel.pop(env.now) {
            self.connections
                .slab
                .prefetch(env.wheel.peek(), size_of::<Connection>());
            let Some(connection) = self.connections.slab.at_mut(index) else {
                continue;
            };
            connection.on_deadline(env);
            if connection.owner != Owner::Caller {
                let key = connection.key;
                self.listeners.review(env, &mut self.connections, key);
            }
        }
        if self.fragments.deadline <= env.now {
            self.fragments.expire(env);
        }
        if self.udp_retry_at <= env.now {
            self.udp_retry_at = NEVER;
            self.receivers.raise_all(env, Readiness::WRITABLE);
        }
    }

    #[inline]
    fn has_work(&self) -> bool {
        !self.env.work.is_empty() || !self.env.postponed.is_empty()
    }

    #[inline(never)]
    fn run_work(&mut self) -> Result<(), RingFull> {
        let env = &mut self.env;
        if !env.postponed.is_empty() {
            env.transmit_postponed()?;
        }
        while let Some(key) = env.work.pop_front() {
            let Some(connection) = self.connections.slab.get_mut(key) else {
                continue;
            };
            if let Err(full) = connection.transmit(env) {
                // To the back, so that one busy connection cannot keep a slow ring to itself.
                env.work.push_back(key);
                return Err(full);
            }
            connection.is_scheduled = false;
        }
        Ok(())
    }

    #[inline]
    fn send_queued(&mut self) {
        if self.has_work() {
            // What does not fit stays listed, and `next_deadline` asks for another try.
            let _ = self.run_work();
        }
        self.env.ring.flush();
    }

    /// Keeps the event list bounded for a caller that removes sockets and never reads it.
    fn forget_stale_events(&mut self) {
        if self.env.events.len()
            > 64 + 2 * (self.connections() + self.listeners.len() + self.receivers.len())
        {
            self.env.events.retain(|source| match *source {
                Source::Connection(key) => self.connections.slab.get(key).is_some(),
                Source::Listener(key) => self.listeners.waiting(key).is_some(),
                Source::Udp(key) => self.receivers.contains(key),
            });
        }
    }
}

impl<R: Ring> crate::api::sealed::Sealed for NetStack<R> {}

impl<R: Ring> Stack for NetStack<R> {
    #[inline]
    fn poll(&mut self, now: Instant) -> usize {
        self.env.advance(now);
        self.env.ring.receive(&mut self.batch);
        let frames = if self.batch.is_empty() {
            0
        } else {
            self.receive_batch()
        };
        let now = self.env.now;
        if self.env.wheel.earliest() <= now
            || self.fragments.deadline <= now
            || self.udp_retry_at <= now
        {
            self.run_timers();
        }
        self.send_queued();
        frames
    }

    #[inline]
    fn flush(&mut self, now: Instant) {
        self.env.advance(now);
        self.send_queued();
    }

    #[inline]
    fn next_deadline(&self) -> Option<Instant> {
        let retry = if self.has_work() {
            self.env.now + RING_RETRY
        } else {
            NEVER
        };
        Some(self.next_timer().min(retry))
            .filter(|&at| at != NEVER)
            .map(Instant::from_nanos)
    }

    #[inline]
    fn next_event(&mut self) -> Option<Event> {
        loop {
            let event = match self.env.events.pop_front()? {
                Source::Connection(key) => {
                    tcp::held_mut(&mut self.connections, key).map(|connection| Event {
                        token: connection.token,
                        what: std::mem::take(&mut connection.events),
                    })
                }
                Source::Listener(key) => self.listeners.take_event(key),
                Source::Udp(key) => self.receivers.take_event(key),
            };
            if event.is_some() {
                return event;
            }
        }
    }
}
