//! The boundary between an engine and the operating system.

use std::io;
use std::net::IpAddr;

use xlio_netstack::{IcmpHeader, Instant, TcpSnapshot};
use xlio_ring::Flow;

use crate::policy::{Refusal, Release, Request, Review, Ticket};
use crate::{Checkpoint, Error, Link, Neighbour, Rebuilding, Route, RouteKey};

/// What an engine asks of the host: the time, routes and neighbours, admission, and moving TCP
/// connections out of the kernel and back.
///
/// [`LinuxHost`](crate::LinuxHost) is the real one, and `fake::FakeHost` needs no privileges. A clone
/// is a handle on the same host. None of this is on the packet path.
pub trait Host: Clone {
    /// Names one of the kernel's sockets.
    type Socket<'a>: Copy;

    /// The time, on the clock that the engine's stack is driven by.
    fn now(&self) -> Instant;

    /// Whether the calling thread has CAP_NET_RAW and CAP_NET_ADMIN.
    fn is_privileged(&self) -> bool;

    /// The interface with this name.
    fn link(&self, name: &str) -> io::Result<Link>;

    /// How the kernel would send such a packet.
    fn route(&self, key: &RouteKey) -> io::Result<Route>;

    /// Looks a next hop up, without starting to resolve it.
    fn neighbour(&self, interface: u32, ip: IpAddr) -> Neighbour;

    /// Has the kernel resolve or confirm a next hop, as if it had a packet for it.
    fn solicit(&self, interface: u32, ip: IpAddr);

    /// Lets a flow of `socket` bypass the kernel, until a [review](Self::review) refuses the ticket.
    fn admit(&self, socket: Self::Socket<'_>, request: &Request) -> Result<Ticket, Refusal>;

    /// Whether the firewall would let an ICMP error about an admitted flow in.
    fn accepts_icmp(&self, ticket: Ticket, header: IcmpHeader) -> bool;

    /// Ends an admission.
    fn release_flow(&self, ticket: Ticket, how: Release);

    /// Holds the admitted flows against the policy as it is now.
    fn review(&self) -> Review;

    /// Takes an established connection from the kernel for a ring on `interface`. Its socket falls
    /// silent. Unless the error is [`Lost`](crate::Severity::Lost), a failure leaves the connection with the kernel.
    ///
    /// Parking overwrites `SO_KEEPALIVE` and `SO_REUSEADDR`, which the caller puts back afterwards.
    fn park(
        &self,
        socket: Self::Socket<'_>,
        interface: u32,
        takeover: Takeover,
    ) -> Result<Parked, Error>;

    /// Gives a parked socket the state in `snapshot`. Unless the error is [`Lost`](crate::Severity::Lost),
    /// a failure changes nothing.
    fn rebuild(
        &self,
        socket: Self::Socket<'_>,
        snapshot: &TcpSnapshot,
        how: Rebuilding,
    ) -> Result<(), Error>;

    /// Makes a socket that was just [rebuilt](Self::rebuild) the live connection.
    fn resume(&self, socket: Self::Socket<'_>, snapshot: &TcpSnapshot) -> Result<(), Error>;

    /// Tells the keeper to let go of a parked socket, and with `reset` to make its peer notice.
    fn release_socket(&self, cookie: u64, reset: bool);

    /// Has the keeper steer one of `socket`'s flows to the ring that it knows by this number.
    fn steer(&self, socket: Self::Socket<'_>, ring: u32, flow: Flow) -> Result<(), Error>;

    /// Undoes [`steer`](Self::steer).
    fn unsteer(&self, ring: u32, flow: Flow);
}

/// When the keeper, if there is one, gives the kernel a parked connection without being asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Takeover {
    /// Its sends are not copied to a [`Checkpoint`].
    Never,
    /// For a ring from which the keeper cannot take flows.
    WhenDead,
    /// After a stop, a [review](Host::review) refuses the connection, and handing it back loses nothing.
    WhenDeadOrStopped,
}

/// A connection that has been taken from the kernel.
pub struct Parked {
    /// Its state.
    pub snapshot: TcpSnapshot,
    /// Names its socket to the keeper.
    pub cookie: u64,
    /// How many packets its socket had dropped by then.
    pub drops: u32,
    /// The record from which the keeper would take it over.
    pub checkpoint: Option<Checkpoint>,
}
