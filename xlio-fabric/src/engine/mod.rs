//! The protocol: one engine for each endpoint, and one connection for each link.

mod access;
mod connection;
mod express;
mod inbound;
mod matching;
mod outbound;
mod posting;
mod state;

use std::time::Duration;

use slab::Slab;

use self::connection::Connection;
use self::matching::Mailbox;
pub use self::outbound::{Action, Request};
use self::state::Shared;
pub use self::state::State;
use crate::provider::{Link, Port, Watch};
use crate::{Address, Fault, Peer};

/// The most links that an endpoint accepts.
const MAX_LINKS: usize = 4096;
/// With this many bytes of unexpected messages in its domain, an endpoint accepts no new link.
/// Credit bounds each link, but messages outlive their links.
const MAX_UNEXPECTED: u64 = 256 << 20;
/// Up to this many sockets are read blindly; more are polled together first.
const BLIND_SOCKETS: usize = 2;
/// How often silence is measured.
const TICK: Duration = Duration::from_millis(100);

/// What a connection works on besides itself.
struct Context<'a> {
    shared: &'a mut Shared,
    mailbox: &'a mut Mailbox,
}

pub struct Engine {
    /// These go before the ports that made them.
    connections: Slab<Connection>,
    ports: Vec<Box<dyn Port>>,
    mailbox: Mailbox,
    /// For each peer, the connection that we send on.
    routes: Vec<Option<usize>>,
    /// Peers that went without saying goodbye, and have not been dialled since.
    lost: std::collections::HashSet<Peer>,
    greeting: String,
    serial: u64,
    sockets: usize,
    watch: Watch,
    /// When descriptors were last looked at; `None` if that is due.
    swept: Option<Duration>,
    ticked: Duration,
    accepting: bool,
    must_drive: bool,
}

/// A clock that costs almost nothing, and steps every few milliseconds.
fn coarse_now() -> Duration {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it stores one `timespec`. (rustix's own way to the vDSO crashes under Valgrind.)
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

impl Engine {
    pub fn new(
        address: &Address,
        ports: Vec<Box<dyn Port>>,
        vector: usize,
        transmit: usize,
        receive: usize,
    ) -> Self {
        Self {
            connections: Slab::new(),
            must_drive: ports.iter().any(|port| port.carries_links()),
            ports,
            mailbox: Mailbox::new(vector, transmit, receive),
            routes: Vec::new(),
            lost: Default::default(),
            greeting: address.to_string(),
            serial: 0,
            sockets: 0,
            watch: Watch::new(Duration::ZERO),
            swept: None,
            ticked: coarse_now(),
            accepting: true,
        }
    }

    pub fn vector(&self) -> usize {
        self.mailbox.vector
    }

    /// Says whether anything moved.
    #[inline]
    pub fn progress(&mut self, shared: &mut Shared) -> bool {
        let (now, is_blind) = (coarse_now(), self.sockets <= BLIND_SOCKETS);
        let is_due = self.swept != Some(now) || !is_blind;
        let mut moved = (is_due || self.must_drive) && self.drive_ports();
        if is_due {
            self.swept = Some(now);
            moved |= self.sweep(shared);
        }
        let mut context = Context {
            shared,
            mailbox: &mut self.mailbox,
        };
        let mut any_failed = false;
        for (_, connection) in &mut self.connections {
            moved |= connection.progress(is_blind, &mut context);
            any_failed |= connection.fault.is_some();
        }
        if is_due && now - self.ticked >= TICK {
            // Time in which we made no progress ourselves is not the peer's silence.
            let elapsed = (now - std::mem::replace(&mut self.ticked, now)).min(TICK * 5);
            for (_, connection) in &mut self.connections {
                connection.tick(elapsed, &mut context);
                any_failed |= connection.fault.is_some();
            }
        }
        if any_failed {
            self.reap(shared);
        }
        moved | any_failed
    }

    #[inline(never)]
    fn drive_ports(&mut self) -> bool {
        (0..self.ports.len()).fold(false, |moved, port| {
            (self.ports[port].drive() && self.accept(port)) | moved
        })
    }

    /// Looks at every descriptor in one system call.
    #[inline(never)]
    fn sweep(&mut self, shared: &Shared) -> bool {
        self.accepting = self.connections.len() < MAX_LINKS
            && shared.counters.unexpected_bytes < MAX_UNEXPECTED
            && shared.queues[self.mailbox.receive].has_room(true);
        self.watch.descriptors.clear();
        let links = self
            .connections
            .iter()
            .flat_map(|(_, connection)| [connection.link.descriptor(), connection.link.lifeline()]);
        for descriptor in links.chain(self.ports.iter().map(|port| port.descriptor())) {
            self.watch.read(descriptor.unwrap_or(-1));
        }
        self.watch.wait();
        let first_port = 2 * self.connections.len();
        let mut moved = false;
        for ((_, connection), [link, lifeline]) in self
            .connections
            .iter_mut()
            .zip(self.watch.descriptors.as_chunks().0)
        {
            if link.revents != 0 {
                connection.readable = true;
                connection.link.notice();
                // This may have taken the wake-up that a sleeping thread had asked for.
                moved = true;
            }
            if lifeline.revents != 0 {
                connection.link.mourn();
            }
        }
        for port in 0..self.ports.len() {
            if self.watch.descriptors[first_port + port].revents != 0 {
                moved |= self.accept(port);
            }
        }
        moved
    }

    /// Takes the links that wait, and drops those for which there is no room.
    fn accept(&mut self, port: usize) -> bool {
        let before = self.connections.len();
        for _ in 0..MAX_LINKS {
            match self.ports[port].accept() {
                Some(link) if self.accepting && self.connections.len() < MAX_LINKS => {
                    _ = self.add(link)
                }
                Some(_) => tracing::debug!("refused a peer: the endpoint is full"),
                None => break,
            }
        }
        self.connections.len() > before
    }

    fn add(&mut self, link: Box<dyn Link>) -> usize {
        self.serial += 1;
        self.sockets += usize::from(link.is_socket());
        let id = connection::Id {
            index: self.connections.vacant_key(),
            serial: self.serial,
        };
        self.connections
            .insert(Connection::new(id, link, &self.greeting))
    }

    /// Drops the connections that have failed, with an error completion for all that they held.
    fn reap(&mut self, shared: &mut Shared) {
        while let Some((index, _)) = self
            .connections
            .iter()
            .find(|(_, connection)| connection.fault.is_some())
        {
            let connection = self.connections.remove(index);
            self.sockets -= usize::from(connection.link.is_socket());
            self.routes
                .iter_mut()
                .for_each(|route| _ = route.take_if(|route| *route == index));
            let lost = connection.lost_peer();
            connection.abandon(&mut Context {
                shared,
                mailbox: &mut self.mailbox,
            });
            // Another link from that peer may still hold what the receives wait for.
            if let Some((peer, fault)) = lost
                && self
                    .connections
                    .iter()
                    .all(|(_, other)| other.peer != Some(peer))
            {
                self.lost.insert(peer);
                self.mailbox
                    .fail_receives(|which| which.from == Some(peer), fault, shared);
            }
        }
    }

    pub fn arm(&mut self, watch: &mut Watch) {
        for (_, connection) in &mut self.connections {
            connection.arm(watch);
        }

        for port in &mut self.ports {
            if let Some(descriptor) = port.descriptor() {
                watch.read(descriptor);
            }
            port.arm(watch);
        }
    }

    pub fn woke(&mut self) {
        self.swept = None;
    }

    /// `address` has been inserted as `peer`.
    pub fn name(&mut self, address: &Address, peer: Peer) {
        for (_, connection) in &mut self.connections {
            if connection.address.as_deref() == Some(address) {
                connection.peer = Some(peer);
            }
        }
        for arrival in self
            .mailbox
            .arrivals()
            .filter(|arrival| *arrival.sender == *address)
        {
            arrival.envelope.peer = Some(peer);
        }
    }

    /// `peer` has been removed.
    pub fn forget(&mut self, peer: Peer, shared: &mut Shared) {
        for (_, connection) in self
            .connections
            .iter_mut()
            .filter(|(_, connection)| connection.peer == Some(peer))
        {
            connection.say_goodbye(&mut Context {
                shared,
                mailbox: &mut self.mailbox,
            });
            connection.fault = Some(Fault::Cancelled);
        }
        self.reap(shared);
        self.lost.remove(&peer);
        self.mailbox
            .fail_receives(|which| which.from == Some(peer), Fault::Cancelled, shared);
        for arrival in self.mailbox.arrivals() {
            arrival.envelope.peer.take_if(|sender| *sender == peer);
        }
    }

    /// A key has ended. False if a peer may still be copying.
    pub fn withdraw(&mut self, key: u64, shared: &mut Shared) -> bool {
        let mut context = Context {
            shared,
            mailbox: &mut self.mailbox,
        };
        let mut is_quiet = true;
        for (_, connection) in &mut self.connections {
            is_quiet &= connection.withdraw(key, &mut context);
        }
        is_quiet
    }

    pub fn begin_closing(&mut self, shared: &mut Shared) {
        self.mailbox.closing = true;
        self.mailbox
            .fail_receives(|_| true, Fault::Cancelled, shared);
        for (_, connection) in &mut self.connections {
            connection.say_goodbye(&mut Context {
                shared,
                mailbox: &mut self.mailbox,
            });
        }
    }

    pub fn is_flushed(&mut self) -> bool {
        self.connections
            .iter_mut()
            .all(|(_, connection)| connection.is_flushed())
    }

    pub fn close(mut self, shared: &mut Shared) {
        for (_, connection) in &mut self.connections {
            connection.fault = Some(Fault::Cancelled);
        }
        self.reap(shared);
        shared.counters.unexpected_bytes -= self
            .mailbox
            .arrivals()
            .map(|arrival| arrival.weight())
            .sum::<u64>();
    }
}
