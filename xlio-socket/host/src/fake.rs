//! A [`Host`] in memory, for simulations and for rings whose interface Linux does not know.
//!
//! It has one interface, a clock that the caller sets, and for a kernel a [`NetStack`] on a memory
//! ring. The caller changes its [`State`] as an administrator would change a real host's.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use xlio_netstack::{
    Instant, NetStack, Path, StackOptions, TcpId, TcpOptions, TcpSnapshot, TcpStack, TcpState,
};
use xlio_ring::Flow;
use xlio_ring::memory::{MemoryOptions, MemoryRing};

use crate::policy::{Carrier, Cause, Direction, Refusal, Release, Request, Review, Ticket};
use crate::{
    Error, Host, IfNoRoute, Link, Neighbour, Parked, Rebuilding, Route, RouteKey, Severity,
};

/// The index of the one interface.
const INTERFACE: u32 = 2;

/// A handle on a host in memory. Its sockets are positions in [`State::sockets`].
#[derive(Clone)]
pub struct FakeHost(Arc<Mutex<State>>);

/// All that a [`FakeHost`] knows.
#[non_exhaustive]
pub struct State {
    /// The time.
    pub now: Instant,
    /// Its interface.
    pub link: Link,
    /// The resolved next hops. Every destination is on the link.
    pub neighbours: BTreeMap<IpAddr, [u8; 6]>,
    /// The next hops that were solicited.
    pub solicited: BTreeSet<IpAddr>,
    /// Destinations without a route. Their flows are refused, and only a forced rebuild works.
    pub unreachable: BTreeSet<IpAddr>,
    /// The local ports whose flows the firewall must see.
    pub filtered_ports: BTreeSet<u16>,
    /// The flows that bypass the kernel now.
    pub admitted: BTreeMap<Ticket, Request>,
    /// How many flows were released as [closed](Release::Closed).
    pub closed_flows: usize,
    /// The next call that parks or rebuilds fails, and changes nothing.
    pub fails_next_move: bool,
    /// The kernel's own TCP.
    pub kernel: NetStack<MemoryRing>,
    /// Each socket's connection in that stack, or `None` while it is parked.
    pub sockets: Vec<Option<TcpId>>,
    next_ticket: Ticket,
}

impl FakeHost {
    /// A host with this Ethernet address, and no firewall, neighbours or sockets.
    pub fn new(address: [u8; 6]) -> Self {
        let (ring, now) = (
            MemoryRing::new(&MemoryOptions::default()),
            Instant::default(),
        );
        Self(Arc::new(Mutex::new(State {
            now,
            link: Link {
                index: INTERFACE,
                address,
                mtu: 1500,
                running: true,
                loopback: false,
            },
            neighbours: BTreeMap::new(),
            solicited: BTreeSet::new(),
            unreachable: BTreeSet::new(),
            filtered_ports: BTreeSet::new(),
            admitted: BTreeMap::new(),
            closed_flows: 0,
            fails_next_move: false,
            kernel: NetStack::new(ring, StackOptions::new([0; 16]), now),
            sockets: Vec::new(),
            next_ticket: 0,
        })))
    }

    /// Its state, to read or change. Let go of it before the next call on the host.
    pub fn state(&self) -> MutexGuard<'_, State> {
        crate::sync::lock(&self.0)
    }

    /// A request to carry both directions of a flow on its interface.
    pub fn request(key: RouteKey) -> Request {
        Request::without_socket(key, INTERFACE, Direction::Both, Carrier::Ring)
    }
}

impl State {
    fn refusal(&self, request: &Request) -> Option<Refusal> {
        if self.unreachable.contains(&request.key.remote.ip()) {
            return Some(Refusal::new(Cause::Route, "it has no route"));
        }
        (self.filtered_ports.contains(&request.key.local.port()))
            .then(|| Refusal::new(Cause::PerPacketRule, "a rule has to see its packets"))
    }

    fn check_move(&mut self) -> Result<(), Error> {
        match std::mem::take(&mut self.fails_next_move) {
            true => Err(Error::new(Severity::Later, "the move failed")),
            false => Ok(()),
        }
    }
}

impl Host for FakeHost {
    type Socket<'a> = usize;

    fn now(&self) -> Instant {
        self.state().now
    }

    fn is_privileged(&self) -> bool {
        true
    }

    fn link(&self, _name: &str) -> io::Result<Link> {
        Ok(self.state().link.clone())
    }

    fn route(&self, key: &RouteKey) -> io::Result<Route> {
        if self.state().unreachable.contains(&key.remote.ip()) {
            return Err(io::ErrorKind::NetworkUnreachable.into());
        }
        Ok(Route {
            interface: INTERFACE,
            source: key.local.ip(),
            next_hop: key.remote.ip(),
            mtu: None,
            mtu_is_locked: false,
            hop_limit: None,
            broadcast: false,
            local: false,
            encapsulated: false,
        })
    }

    fn neighbour(&self, _interface: u32, ip: IpAddr) -> Neighbour {
        let address = self.state().neighbours.get(&ip).copied();
        let idle = address.is_none();
        Neighbour { address, idle }
    }

    fn solicit(&self, _interface: u32, ip: IpAddr) {
        self.state().solicited.insert(ip);
    }

    fn admit(&self, _socket: usize, request: &Request) -> Result<Ticket, Refusal> {
        let state = &mut *self.state();
        state.refusal(request).map_or(Ok(()), Err)?;
        state.next_ticket += 1;
        state.admitted.insert(state.next_ticket, *request);
        Ok(state.next_ticket)
    }

    fn accepts_icmp(&self, _: Ticket, _: xlio_netstack::IcmpHeader) -> bool {
        true
    }

    fn release_flow(&self, ticket: Ticket, how: Release) {
        let mut state = self.state();
        state.admitted.remove(&ticket);
        state.closed_flows += usize::from(how == Release::Closed);
    }

    fn review(&self) -> Review {
        let state = self.state();
        let refused = (state.admitted.iter())
            .filter_map(|(&ticket, request)| Some((ticket, state.refusal(request)?)));
        Review {
            refused: refused.collect(),
            is_unfinished: false,
        }
    }

    fn park(&self, socket: usize, _interface: u32, _: crate::Takeover) -> Result<Parked, Error> {
        let state = &mut *self.state();
        state.check_move()?;
        let not_established = || Error::new(Severity::Never, "it is not established");
        let id = state.sockets[socket].ok_or_else(not_established)?;
        let snapshot = (state.kernel.tcp_export(state.now, id))
            .filter(|snapshot| snapshot.state == TcpState::Established)
            .ok_or_else(not_established)?;
        state.kernel.tcp(id).remove();
        state.sockets[socket] = None;
        Ok(Parked {
            snapshot,
            cookie: socket as u64,
            drops: 0,
            checkpoint: None,
        })
    }

    fn rebuild(
        &self,
        _socket: usize,
        snapshot: &TcpSnapshot,
        how: Rebuilding,
    ) -> Result<(), Error> {
        let mut state = self.state();
        state.check_move()?;
        match how.if_no_route == IfNoRoute::Refuse
            && state.unreachable.contains(&snapshot.remote.ip())
        {
            true => Err(Error::new(Severity::Later, "there is no route")),
            false => Ok(()),
        }
    }

    fn resume(&self, socket: usize, snapshot: &TcpSnapshot) -> Result<(), Error> {
        let state = &mut *self.state();
        let next_hop = state.neighbours.get(&snapshot.remote.ip()).copied();
        let path = Path::new(
            state.link.address,
            next_hop.unwrap_or_default(),
            state.link.mtu,
        );
        let id = (state.kernel)
            .tcp_import(
                state.now,
                snapshot,
                path,
                &TcpOptions::default(),
                socket as u64,
            )
            .map_err(|error| Error::new(Severity::Lost, format!("{error:?}")))?;
        state.sockets[socket] = Some(id);
        Ok(())
    }

    fn release_socket(&self, _cookie: u64, _reset: bool) {}

    fn steer(&self, _socket: usize, _ring: u32, _flow: Flow) -> Result<(), Error> {
        Err(Error::new(Severity::Denied, "there is no keeper"))
    }

    fn unsteer(&self, _ring: u32, _flow: Flow) {}
}
