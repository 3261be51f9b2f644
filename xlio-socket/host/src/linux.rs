//! The [`Host`] that is this machine.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};

use rustix::net::{SendFlags, SocketType};
use xlio_netstack::{IcmpHeader, Instant, TcpSnapshot};
use xlio_ring::Flow;

use crate::error::Step;
use crate::policy::{Refusal, Release, Request, Review, Ticket};
use crate::shadow::socket_for;
use crate::sync::lock;
use crate::{
    Agent, Error, Host, Link, Neighbour, Parked, Rebuilding, Route, RouteKey, Routes, Shadow,
    Takeover, address, clock,
};

/// Linux, in one network namespace: that of the thread which first looks at its tables.
///
/// Each call takes and releases its own lock, so it may be made under any lock of the caller's.
#[derive(Clone, Debug, Default)]
pub struct LinuxHost {
    agent: Arc<Mutex<Agent>>,
    routes: Arc<Mutex<Option<Routes>>>,
}

impl LinuxHost {
    /// A host with the same keeper and admission, whose tables are those of the calling thread's
    /// namespace from now on.
    pub fn in_this_namespace(&self) -> io::Result<Self> {
        Ok(Self {
            agent: self.agent.clone(),
            routes: Arc::new(Mutex::new(Some(Routes::open()?))),
        })
    }

    /// The privileged steps that no engine takes. Make no other call on the host while holding it.
    pub fn agent(&self) -> MutexGuard<'_, Agent> {
        lock(&self.agent)
    }

    /// Runs `task` with the kernel's tables, which are opened at first use.
    pub fn with_routes<T>(&self, task: impl FnOnce(&Routes) -> io::Result<T>) -> io::Result<T> {
        match &mut *lock(&self.routes) {
            Some(routes) => task(routes),
            closed => task(closed.insert(Routes::open()?)),
        }
    }

    /// Closes the tables, so that the next use opens those of the caller's process and namespace.
    pub fn close_routes(&self) {
        *lock(&self.routes) = None;
    }

    /// Every usable address, with the index of its interface.
    pub fn addresses(&self) -> io::Result<Vec<(u32, IpAddr)>> {
        self.with_routes(Routes::addresses)
    }
}

/// Has the kernel resolve a neighbour for a process that may not ask it to, with an empty datagram.
fn solicit_unprivileged(interface: u32, ip: IpAddr) -> io::Result<()> {
    /// RFC 863.
    const DISCARD: u16 = 9;
    let to = address::scoped(SocketAddr::new(ip, DISCARD), interface);
    let socket = socket_for(to, SocketType::DGRAM, None)?;
    rustix::net::sendto(socket, &[], SendFlags::DONTWAIT, &to)?;
    Ok(())
}

impl Host for LinuxHost {
    type Socket<'a> = Shadow<'a>;

    #[inline]
    fn now(&self) -> Instant {
        clock::now()
    }

    fn is_privileged(&self) -> bool {
        Agent::is_privileged()
    }

    fn link(&self, name: &str) -> io::Result<Link> {
        self.with_routes(|routes| routes.link(name))
    }

    fn route(&self, key: &RouteKey) -> io::Result<Route> {
        self.with_routes(|routes| routes.route(key))
    }

    fn neighbour(&self, interface: u32, ip: IpAddr) -> Neighbour {
        (self.with_routes(|routes| Ok(routes.neighbour(interface, ip)))).unwrap_or_default()
    }

    fn solicit(&self, interface: u32, ip: IpAddr) {
        let _ = self.with_routes(|routes| {
            let mut agent = self.agent();
            if agent.has_keeper() {
                agent.solicit(routes, interface, ip);
                return Ok(());
            }
            (routes.solicit(interface, ip)).or_else(|_| solicit_unprivileged(interface, ip))
        });
    }

    fn admit(&self, shadow: Shadow<'_>, request: &Request) -> Result<Ticket, Refusal> {
        self.agent().admit(shadow, request)
    }

    fn accepts_icmp(&self, ticket: Ticket, header: IcmpHeader) -> bool {
        self.agent().accepts_icmp(ticket, header)
    }

    fn release_flow(&self, ticket: Ticket, how: Release) {
        self.agent().release_flow(ticket, how);
    }

    fn review(&self) -> Review {
        self.agent().review()
    }

    fn park(
        &self,
        shadow: Shadow<'_>,
        interface: u32,
        takeover: Takeover,
    ) -> Result<Parked, Error> {
        let cookie = shadow.cookie().step("SO_COOKIE")?;
        // The parked shadow must not probe, hear nothing and give up.
        let _ = shadow.set(libc::SOL_SOCKET, libc::SO_KEEPALIVE, &0);
        let mut agent = self.agent();
        let snapshot = agent.park(shadow, interface, takeover)?;
        let checkpoint = match takeover {
            Takeover::Never => Ok(None),
            _ => agent.checkpoint(cookie, &snapshot),
        };
        match checkpoint {
            Ok(checkpoint) => Ok(Parked {
                snapshot,
                cookie,
                drops: shadow.drops(),
                checkpoint,
            }),
            Err(error) => (agent.rebuild(shadow, &snapshot, Rebuilding::FORCED))
                .and_then(|()| agent.resume(shadow, &snapshot))
                .and(Err(error)),
        }
    }

    fn rebuild(
        &self,
        shadow: Shadow<'_>,
        snapshot: &TcpSnapshot,
        how: Rebuilding,
    ) -> Result<(), Error> {
        self.agent().rebuild(shadow, snapshot, how)
    }

    fn resume(&self, shadow: Shadow<'_>, snapshot: &TcpSnapshot) -> Result<(), Error> {
        self.agent().resume(shadow, snapshot)
    }

    fn release_socket(&self, cookie: u64, reset: bool) {
        self.agent().release(cookie, reset);
    }

    fn steer(&self, shadow: Shadow<'_>, ring: u32, flow: Flow) -> Result<(), Error> {
        self.agent().steer(shadow, ring, flow)
    }

    fn unsteer(&self, ring: u32, flow: Flow) {
        self.agent().unsteer(ring, flow);
    }
}
