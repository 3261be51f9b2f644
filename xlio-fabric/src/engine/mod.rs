//! The protocol: one engine for each endpoint, and one connection for each link.
//!
//! An operation is admitted by `accounts`, waits in its connection's backlog for `credit` or a grant,
//! and leaves as frames in `outbound`. `inbound` reads frames, and gives messages to `matching`. Long
//! messages go by `rendezvous`, and reads, writes and atomics by `access`. `fast_path` does the same
//! for short messages in fewer steps. Nothing here blocks: all of it runs under the domain's lock,
//! when the program or the progress thread makes progress.

mod access;
pub mod accounts;
mod connection;
mod credit;
mod fast_path;
mod grants;
mod inbound;
mod incoming;
mod matching;
mod merging;
mod outbound;
mod outgoing;
mod peers;
mod posting;
pub mod queue;
mod rendezvous;
pub mod request;
pub mod shared;

use std::collections::HashSet;
use std::time::Duration;

use slab::Slab;

use self::accounts::{Accounts, Bindings};
use self::connection::{Connection, TICK, context};
use self::matching::{ConnectionId, Matcher};
use self::shared::{Limit, Shared, coarse_now};
use crate::address::{Address, Peer};
use crate::error::Fault;
use crate::provider::{Link, Port, Watch, random};

/// The most links that an endpoint accepts.
const MAX_LINKS: usize = 65536;
/// Up to this many sockets are each read in every round; more are polled together first.
const MAX_UNPOLLED_SOCKETS: usize = 2;
/// How many rounds in a row may go without reading the clock.
const MAX_BUSY_ROUNDS: u8 = 4;

pub struct Engine {
    /// These go before the ports that made them.
    connections: Slab<Connection>,
    ports: Vec<Box<dyn Port>>,
    matcher: Matcher,
    accounts: Accounts,
    /// For each peer, the connection that we send on.
    routes: Vec<Option<usize>>,
    /// Peers that went without saying goodbye, and have not been connected to since.
    lost: HashSet<Peer>,
    own_address: String,
    /// Tells this endpoint from an earlier one at its address.
    nonce: u64,
    may_merge: bool,
    /// Rounds in a row that moved something, and so did not read the clock.
    busy_rounds: u8,
    serial: u64,
    /// How many links are sockets. One that has changed its path counts from the next tick.
    sockets: usize,
    watch: Watch,
    /// When descriptors were last looked at; `None` if that is due.
    polled: Option<Duration>,
    ticked: Duration,
    must_drive: bool,
    /// New links wait in their ports' backlogs until there is room.
    defers_links: bool,
}

impl Engine {
    pub fn new(address: &Address, ports: Vec<Box<dyn Port>>, bound: Bindings) -> Self {
        Self {
            connections: Slab::new(),
            must_drive: ports.iter().any(|port| port.carries_links()),
            ports,
            matcher: Matcher::default(),
            accounts: Accounts::new(bound),
            routes: Vec::new(),
            lost: Default::default(),
            own_address: address.to_string(),
            nonce: random(),
            may_merge: false,
            defers_links: false,
            busy_rounds: 0,
            serial: 0,
            sockets: 0,
            watch: Watch::new(Duration::ZERO),
            polled: None,
            ticked: coarse_now(),
        }
    }

    pub fn vector(&self) -> usize {
        self.accounts.bound.vector
    }

    /// Says whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self, shared: &mut Shared) -> bool {
        let reads_all = self.sockets <= MAX_UNPOLLED_SOCKETS;
        let mut moved = self.must_drive && self.drive_ports(shared);
        if !reads_all {
            moved |= self.poll_descriptors(shared);
        }
        moved |= self.progress_connections(reads_all, shared);
        // A message that has just arrived is not kept waiting for the clock.
        self.busy_rounds += 1;
        if !moved || self.busy_rounds == MAX_BUSY_ROUNDS || self.polled.is_none() {
            self.busy_rounds = 0;
            moved |= self.progress_if_due(shared);
        }
        moved
    }

    #[inline(always)]
    fn progress_connections(&mut self, reads_all: bool, shared: &mut Shared) -> bool {
        let mut context = context!(self, shared);
        let (mut moved, mut is_any_stopped) = (false, false);
        for (_, connection) in &mut self.connections {
            moved |= connection.progress(reads_all, &mut context);
            is_any_stopped |= connection.fault.is_some() | connection.paused_for.is_some();
        }
        if is_any_stopped {
            moved |= self.drop_failed(shared);
            moved |= self.resume_links();
        }
        moved
    }

    /// Does what is needed only once for each step of the clock.
    #[inline(always)]
    fn progress_if_due(&mut self, shared: &mut Shared) -> bool {
        let now = coarse_now();
        self.polled != Some(now) && self.on_clock_step(now, shared)
    }

    #[inline(never)]
    fn on_clock_step(&mut self, now: Duration, shared: &mut Shared) -> bool {
        self.polled = Some(now);
        let mut moved = self.drive_ports(shared) | self.poll_descriptors(shared);
        if std::mem::take(&mut self.defers_links) {
            for port in 0..self.ports.len() {
                moved |= self.accept(port, shared);
            }
        }
        if self.may_merge {
            self.may_merge = self.merge_links();
        }
        moved |= self.progress_connections(false, shared);
        if now - self.ticked >= TICK {
            // Time in which we made no progress ourselves is not the peer's silence.
            let elapsed = (now - std::mem::replace(&mut self.ticked, now)).min(TICK * 5);
            let mut context = context!(self, shared);
            for (_, connection) in &mut self.connections {
                moved |= connection.follow_traffic();
                connection.tick(elapsed, &mut context);
            }
            let links = self.connections.iter().map(|(_, it)| &it.link);
            self.sockets = links.filter(|link| link.is_socket()).count();
            moved |= self.drop_failed(shared);
        }
        moved
    }

    #[inline(never)]
    fn drive_ports(&mut self, shared: &mut Shared) -> bool {
        (0..self.ports.len()).fold(false, |moved, port| {
            (self.ports[port].drive() && self.accept(port, shared)) | moved
        })
    }

    /// Looks at every descriptor in one system call.
    #[inline(never)]
    fn poll_descriptors(&mut self, shared: &mut Shared) -> bool {
        self.watch.descriptors.clear();
        let links = self.connections.iter().flat_map(|(_, connection)| {
            [
                connection.link.descriptor(),
                connection.link.exit_descriptor(),
            ]
        });
        for descriptor in links.chain(self.ports.iter().map(|port| port.descriptor())) {
            self.watch.read(descriptor.unwrap_or(-1));
        }
        self.watch.wait();
        let first_port = 2 * self.connections.len();
        let mut moved = false;
        for ((_, connection), [link, exit_descriptor]) in self
            .connections
            .iter_mut()
            .zip(self.watch.descriptors.as_chunks().0)
        {
            if link.revents != 0 {
                connection.readable = true;
                connection.link.on_readable();
                // This may have taken the wake-up that a sleeping thread had asked for.
                moved = true;
            }
            if exit_descriptor.revents != 0 {
                connection.link.on_peer_exit();
            }
        }
        for port in 0..self.ports.len() {
            if self.watch.descriptors[first_port + port].revents != 0 {
                moved |= self.accept(port, shared);
            }
        }
        moved
    }

    /// Why no link can be accepted now.
    fn lack_of_room(&self, shared: &Shared) -> Option<&'static str> {
        // Credit bounds each link's unexpected messages, but they outlive their links.
        let most_bytes = 2 * shared.options.max_buffered_bytes as u64;
        if self.connections.len() >= MAX_LINKS {
            Some("it has all the links that it can have")
        } else if self.accounts.closing {
            // A peer that is closing too waits for our goodbye.
            None
        } else if shared.counters.unexpected_bytes >= most_bytes {
            Some("its unexpected messages hold twice FI_XLIO_MAX_BUFFERED_BYTES")
        } else if !shared.queues[self.accounts.bound.receive_queue].has_room(true) {
            Some("its completion queue is full")
        } else {
            None
        }
    }

    /// Takes the links that wait, if there is room. None is dropped, since sends on it may have
    /// completed already.
    fn accept(&mut self, port: usize, shared: &mut Shared) -> bool {
        let before = self.connections.len();
        for _ in 0..1024 {
            if let Some(reason) = self.lack_of_room(shared) {
                self.defers_links = true;
                self.ports[port].defer();
                shared.report(Limit::Links, || {
                    format!("new peers have to wait for an endpoint: {reason}")
                });
                break;
            }
            let Some(link) = self.ports[port].accept() else {
                break;
            };
            let index = self.add(link, shared);
            if self.accounts.closing {
                self.connections[index].say_goodbye(&mut context!(self, shared));
            }
        }
        self.connections.len() > before
    }

    fn add(&mut self, link: Box<dyn Link>, shared: &mut Shared) -> usize {
        shared.counters.links += 1;
        self.serial += 1;
        self.may_merge = true;
        self.sockets += usize::from(link.is_socket());
        let id = ConnectionId {
            index: self.connections.vacant_key() as u32,
            serial: self.serial as u32,
        };
        self.connections.insert(Connection::new(
            id,
            link,
            &self.own_address,
            self.nonce,
            &shared.options,
        ))
    }

    /// Drops the connections that have failed, with an error completion for all that they held.
    /// Says whether there were any.
    #[inline(never)]
    fn drop_failed(&mut self, shared: &mut Shared) -> bool {
        let before = self.connections.len();
        while let Some((index, _)) = self
            .connections
            .iter()
            .find(|(_, connection)| connection.fault.is_some())
        {
            let connection = self.connections.remove(index);
            shared.counters.links -= 1;
            self.sockets = (self.sockets).saturating_sub(connection.link.is_socket().into());
            self.routes
                .iter_mut()
                .for_each(|route| _ = route.take_if(|route| *route == index));
            let lost = connection.lost_peer();
            connection.abandon(&mut context!(self, shared));
            // Another link from that peer may still hold what the receives wait for.
            if let Some((peer, fault)) = lost
                && self
                    .connections
                    .iter()
                    .all(|(_, other)| other.peer != Some(peer) || other.is_retired)
            {
                self.lost.insert(peer);
                self.fail_receives_from(peer, fault, shared);
            }
        }
        self.connections.len() < before
    }

    fn fail_receives_from(&mut self, peer: Peer, fault: Fault, shared: &mut Shared) {
        let receives = self.matcher.take_directed(peer);
        self.accounts.fail_receives(receives, fault, shared);
    }

    pub fn arm(&mut self, watch: &mut Watch) {
        for (_, connection) in &mut self.connections {
            connection.arm(watch);
        }

        for port in &mut self.ports {
            if self.defers_links {
                watch.at_most(TICK);
            }
            // A listener stays readable for as long as a link waits.
            if let Some(descriptor) = port.descriptor()
                && (!self.defers_links || port.carries_links())
            {
                watch.read(descriptor);
            }
            port.arm(watch);
        }
    }

    pub fn woke(&mut self) {
        self.polled = None;
    }

    pub fn on_peer_inserted(&mut self, address: &Address, peer: Peer) {
        for (_, connection) in &mut self.connections {
            if connection.address.as_deref() == Some(address) {
                connection.peer = Some(peer);
            }
        }
        self.may_merge = true;
        self.matcher
            .relabel(None, Some(peer), |sender| sender == address);
    }

    pub fn on_peer_removed(&mut self, peer: Peer, shared: &mut Shared) {
        for (_, connection) in self
            .connections
            .iter_mut()
            .filter(|(_, connection)| connection.peer == Some(peer))
        {
            connection.say_goodbye(&mut context!(self, shared));
            connection.fault = Some(Fault::Cancelled);
        }
        self.drop_failed(shared);
        self.lost.remove(&peer);
        self.fail_receives_from(peer, Fault::Cancelled, shared);
        self.matcher.relabel(Some(peer), None, |_| true);
    }

    /// A key has ended. False if a peer may still be copying.
    pub fn withdraw(&mut self, key: u64, shared: &mut Shared) -> bool {
        let mut context = context!(self, shared);
        let mut is_quiet = true;
        for (_, connection) in &mut self.connections {
            is_quiet &= connection.withdraw(key, &mut context);
        }
        is_quiet
    }

    pub fn begin_closing(&mut self, shared: &mut Shared) {
        self.accounts.closing = true;
        let receives = self.matcher.take_all_posted();
        self.accounts
            .fail_receives(receives, Fault::Cancelled, shared);
        for (_, connection) in &mut self.connections {
            connection.say_goodbye(&mut context!(self, shared));
        }
    }

    pub fn is_flushed(&mut self) -> bool {
        self.connections
            .iter_mut()
            .all(|(_, connection)| connection.is_flushed())
    }

    pub fn nonce(&self) -> u64 {
        self.nonce
    }

    /// Whether closing now could lose completed sends, other than to the endpoints with these nonces.
    pub fn holds_completed_sends(&mut self, except: &[u64]) -> bool {
        self.connections.iter_mut().any(|(_, connection)| {
            !(connection.remote).is_some_and(|remote| except.contains(&remote.nonce))
                && connection.holds_completed_sends()
        })
    }

    pub fn close(mut self, shared: &mut Shared) {
        for (_, connection) in &mut self.connections {
            connection.fault = Some(Fault::Cancelled);
        }
        self.drop_failed(shared);
        shared.counters.unexpected_bytes -= self.matcher.footprint();
    }
}
