//! Making a socket, and the active open.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use xlio_host::policy::Release;
use xlio_host::{Route, RouteKey, canonical, repair};
use xlio_netstack::{Instant, OpenError, Stack, TcpOpen};
use xlio_ring::{Ring, Transport};

use super::entry::{self, Connection, Entry, State, Steering};
use super::kernel::OnKernel;
use super::options::Settings;
use super::{Error, Group, SocketId};
use crate::{Errno, address, clock};

/// Linux's three solicitations, a second apart.
const RESOLUTION: Duration = Duration::from_secs(3);

/// How much of [`RESOLUTION`] has passed.
fn waited(now: Instant, until: Instant) -> Duration {
    RESOLUTION.saturating_sub(clock::between(now, until))
}

pub(super) fn kernel_socket(ipv6: bool) -> Result<OwnedFd, Errno> {
    let family = if ipv6 {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(family, SocketType::STREAM, flags, None)
}

pub(super) fn not_silenced(error: std::io::Error) -> Error {
    match Errno::from_io_error(&error) {
        Some(Errno::PERM) => Error::because(
            Errno::PERM,
            "the process lacks CAP_NET_ADMIN, which keeps the kernel from resetting the connection",
        ),
        _ => error.into(),
    }
}

pub(super) fn not_opened(error: OpenError) -> Error {
    let errno = match error {
        OpenError::AddressInUse => Errno::ADDRINUSE,
        OpenError::NoMemory => Errno::NOMEM,
        _ => Errno::INVAL,
    };
    errno.into()
}

impl Group {
    /// A new TCP socket. An IPv6 one also speaks IPv4, unless `IPV6_V6ONLY` is set.
    pub fn socket(&mut self, ipv6: bool) -> Result<SocketId, Error> {
        let id = entry::next_id(&self.sockets);
        let mut entry = Entry::new(id, ipv6, Settings::new(&self.options));
        entry.shadow = Some(kernel_socket(ipv6)?);
        self.sockets.insert(entry);
        Ok(id)
    }

    /// Runs `open` on a new socket for `address`, which is forgotten if that fails.
    pub(super) fn opening(
        &mut self,
        address: SocketAddr,
        open: impl FnOnce(&mut Self, SocketId) -> Result<(), Error>,
    ) -> Result<SocketId, Error> {
        let socket = self.socket(address.is_ipv6())?;
        open(self, socket).inspect_err(|_| drop(self.sockets.remove(socket.index as usize)))?;
        Ok(socket)
    }

    /// [`socket`](Self::socket) and [`connect`](Self::connect).
    pub fn connect_to(&mut self, remote: SocketAddr) -> Result<SocketId, Error> {
        self.opening(remote, |group, socket| group.connect(socket, remote))
    }

    /// `bind`. An address on an interface that is not accelerated gives `ENODEV`.
    pub fn bind(&mut self, socket: SocketId, local: SocketAddr) -> Result<(), Error> {
        let ip = local.ip().to_canonical();
        // The kernel has the better answer for an address that the host does not have.
        if !ip.is_unspecified()
            && let Err(error) = self.interface_of(local)
            && self.routes.addresses()?.iter().any(|&(_, own)| own == ip)
        {
            return Err(error);
        }
        let shadow = entry::find(&mut self.sockets, socket)?.shadow()?;
        Ok(rustix::net::bind(shadow, &local)?)
    }

    /// Starts the handshake. [`Established`](super::EventKind::Established) or
    /// [`Failed`](super::EventKind::Failed) follows. A route that is not accelerated gives `ENODEV`.
    pub fn connect(&mut self, socket: SocketId, remote: SocketAddr) -> Result<(), Error> {
        let entry = entry::find(&mut self.sockets, socket)?;
        let refusal = match entry.state {
            _ if entry.error.is_some() || entry.closing => Some(Errno::CONNABORTED),
            State::Fresh if remote.is_ipv6() != entry.ipv6 => Some(Errno::AFNOSUPPORT),
            State::Fresh if remote.port() == 0 => Some(Errno::CONNREFUSED),
            State::Fresh => None,
            State::Resolving { .. } | State::Connected(_) | State::OnKernel(_)
                if !entry.told.established =>
            {
                Some(Errno::ALREADY)
            }
            _ => Some(Errno::ISCONN),
        };
        refusal.map_or(Ok(()), Err)?;
        let mut local = canonical(entry.shadow()?.local()?);
        if local.ip().is_unspecified() {
            local.set_ip(any(canonical(remote).is_ipv6()));
        }
        let mut key = RouteKey::new(Transport::Tcp, local, canonical(remote));
        entry.settings.describe(&mut key);
        key.uid = Some(rustix::fs::fstat(entry.shadow()?)?.st_uid);
        if key.interface == 0 {
            key.interface = address::scope(remote);
        }
        if key.local.is_ipv4() != key.remote.is_ipv4() {
            return Err(Errno::NETUNREACH.into());
        }
        let (port, route) = self.route(&key)?;
        key.local.set_ip(route.source);

        let entry = entry::find(&mut self.sockets, socket)?;
        let shadow = entry.shadow()?;
        if key.local.port() == 0 {
            rustix::net::bind(shadow, &entry.present(key.local, route.interface))?;
            key.local.set_port(shadow.local()?.port());
        }
        self.now = clock::now();
        let admitted = self.admit_flow(socket, port, key, false)?;
        let entry = entry::find(&mut self.sockets, socket)?;
        let shadow = entry.shadow()?;
        let admitted = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => {
                entry.settings.apply_to_kernel(shadow);
                return match rustix::net::connect(shadow, &remote) {
                    Ok(()) | Err(Errno::INPROGRESS) => self.run_on_kernel(
                        socket,
                        OnKernel::new(port, key, self.now),
                        refusal.into(),
                    ),
                    Err(errno) => Err(errno.into()),
                };
            }
        };
        if !self.ports[port].is_exclusive() {
            repair::park_unconnected(shadow, None, remote)
                .inspect_err(|_| self.host.release(Some(admitted), Release::Returned))
                .map_err(not_silenced)?;
        }
        entry.admitted = Some(admitted);
        entry.state = State::Resolving {
            key,
            until: clock::after(self.now, RESOLUTION),
            steered: None,
        };
        self.shake_hands(socket, port, &route);
        Ok(())
    }

    /// Goes on with a connection whose SYN had to wait.
    pub(super) fn resolve(&mut self, socket: SocketId, key: &RouteKey) {
        // Looking up the route costs system calls, and many may be waiting.
        let entry = &mut self.sockets[socket.index as usize];
        if let State::Resolving {
            steered: Some(index),
            until,
            ..
        } = entry.state
            && let port = &mut self.ports[index]
            && !port.failed
            && port.stack.ring_mut().is_pending(&entry::flow(key))
        {
            port.start_chores(self.now, waited(self.now, until), self.options.runtime);
            return entry.wait(&mut self.waiting);
        }
        match self.route(key) {
            Ok((port, route)) => self.shake_hands(socket, port, &route),
            Err(error) => self.fail(socket, error.errno()),
        }
    }

    /// Undoes the steering of a connection that has sent no SYN.
    pub(super) fn unsteer_early(&mut self, socket: SocketId) {
        if let Ok(entry) = entry::find(&mut self.sockets, socket)
            && let State::Resolving { key, steered, .. } = &mut entry.state
            && let Some(port) = steered.take()
        {
            let _ = self.ports[port].stack.ring_mut().unsteer(&entry::flow(key));
        }
    }

    /// Says whether the answer to a SYN would reach this port.
    fn steer_early(&mut self, socket: SocketId, index: usize) -> Result<bool, Error> {
        let state = &entry::find(&mut self.sockets, socket)?.state;
        if matches!(state, State::Resolving { steered, .. } if *steered != Some(index)) {
            self.unsteer_early(socket);
        }
        let entry = entry::find(&mut self.sockets, socket)?;
        let State::Resolving {
            key,
            steered,
            until,
        } = &mut entry.state
        else {
            return Ok(false);
        };
        let (port, flow) = (&mut self.ports[index], entry::flow(key));
        if steered.is_none() {
            port.stack.ring_mut().steer_soon(&flow)?;
            *steered = Some(index);
        }
        if port.stack.ring_mut().is_pending(&flow) {
            port.start_chores(self.now, waited(self.now, *until), self.options.runtime);
            return Ok(false);
        }
        let ring = port.stack.ring_mut();
        // The rule was refused. A second try has the cause.
        if ring.capabilities().exclusive && !ring.takes(&flow) {
            ring.steer(&flow)?;
            ring.unsteer(&flow)?;
        }
        Ok(true)
    }

    /// Sends the SYN if the next hop is known and the flow is steered by now.
    fn shake_hands(&mut self, socket: SocketId, index: usize, route: &Route) {
        let next_hop = self.next_hop(index, route);
        let is_steered = match self.steer_early(socket, index) {
            Ok(is_steered) => is_steered,
            Err(error) => return self.fail(socket, error.errno()),
        };
        let Ok(entry) = entry::find(&mut self.sockets, socket) else {
            return;
        };
        let State::Resolving { key, until, .. } = entry.state else {
            return;
        };
        let Some(next_hop) = next_hop.filter(|_| is_steered) else {
            if self.now < until || next_hop.is_some() {
                return entry.wait(&mut self.waiting);
            }
            return self.fail(socket, Errno::HOSTUNREACH);
        };
        let port = &mut self.ports[index];
        let path = entry.settings.path(&port.link, Some(route), next_hop);
        let (options, token) = (entry.settings.tcp(), socket.index.into());
        let opened = (port.stack)
            .tcp_connect(self.now, key.local, key.remote, path, &options, token)
            .map_err(not_opened);
        match opened {
            Ok(id) => {
                entry.state = State::Connected(Connection {
                    port: index,
                    id,
                    key,
                    steering: Steering::Own,
                });
                port.stack.flush(self.now);
            }
            Err(error) => self.fail(socket, error.errno()),
        }
    }
}

fn any(ipv6: bool) -> IpAddr {
    match ipv6 {
        true => Ipv6Addr::UNSPECIFIED.into(),
        false => Ipv4Addr::UNSPECIFIED.into(),
    }
}
