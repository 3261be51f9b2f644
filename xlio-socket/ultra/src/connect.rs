//! Making a socket, and the active open.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType};
use xlio_engine::flow_of;
use xlio_host::{Route, RouteKey, address, canonical, clock, repair};
use xlio_ring::{Ring, Transport};

use crate::entry::{self, Connection, Entry, OnKernel, State};
use crate::settings::Settings;
use crate::{Admitted, Errno, Error, Group, SocketId};

/// Linux's three solicitations, a second apart.
const RESOLUTION: Duration = Duration::from_secs(3);

pub(crate) fn kernel_socket(ipv6: bool) -> Result<OwnedFd, Errno> {
    let family = if ipv6 {
        AddressFamily::INET6
    } else {
        AddressFamily::INET
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(family, SocketType::STREAM, flags, None)
}

pub(crate) fn not_silenced(error: std::io::Error) -> Error {
    match Errno::from_io_error(&error) {
        Some(Errno::PERM) => Error::because(
            Errno::PERM,
            "the process lacks CAP_NET_ADMIN, which keeps the kernel from resetting the connection",
        ),
        _ => error.into(),
    }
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
    pub(crate) fn with_new_socket(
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
        self.with_new_socket(remote, |group, socket| group.connect(socket, remote))
    }

    /// `bind`. An address on an interface that is not accelerated gives `ENODEV`.
    pub fn bind(&mut self, socket: SocketId, local: SocketAddr) -> Result<(), Error> {
        let ip = local.ip().to_canonical();
        // The kernel has the better answer for an address that the host does not have.
        if !ip.is_unspecified()
            && let Err(error) = self.interface_of(local)
            && self.host.addresses()?.iter().any(|&(_, own)| own == ip)
        {
            return Err(error);
        }
        let shadow = entry::find(&mut self.sockets, socket)?.shadow()?;
        Ok(rustix::net::bind(shadow, &local)?)
    }

    /// Starts the handshake. [`Established`](crate::EventKind::Established) or
    /// [`Failed`](crate::EventKind::Failed) follows. A route that is not accelerated gives `ENODEV`.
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
        self.read_clock();
        let (shadow, request) = self.request(socket, port, key, false)?;
        let admitted = Admitted::new(&self.host, shadow, request);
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
            repair::park_unconnected(shadow, None, remote).map_err(not_silenced)?;
        }
        entry.state = State::Resolving {
            admitted: Box::new(admitted),
            until: clock::after(self.now, RESOLUTION),
            steered: None,
        };
        self.shake_hands(socket, port, &route);
        Ok(())
    }

    /// Goes on with a connection whose SYN had to wait.
    pub(crate) fn resolve(&mut self, socket: SocketId) {
        let State::Resolving {
            admitted, steered, ..
        } = &self.sockets[socket.index as usize].state
        else {
            return;
        };
        let key = admitted.request().key;
        // Looking up the route costs system calls, and many may be waiting.
        if let Some(port) = *steered
            && !self.ports[port].failed
            && self.awaits_rule(socket, port)
        {
            return self.sockets[socket.index as usize].wait(&mut self.waiting);
        }
        match self.route(&key) {
            Ok((port, route)) => self.shake_hands(socket, port, &route),
            Err(error) => self.fail(socket, error.errno()),
        }
    }

    /// Whether the steering rule of a connection that has sent no SYN is yet to be made. Sees that it is.
    fn awaits_rule(&mut self, socket: SocketId, port: usize) -> bool {
        let State::Resolving {
            admitted, until, ..
        } = &self.sockets[socket.index as usize].state
        else {
            return false;
        };
        let port = &mut self.ports[port];
        let is_pending = port
            .engine
            .rule_state(&flow_of(&admitted.request().key))
            .is_pending;
        if is_pending {
            let waited = RESOLUTION.saturating_sub(clock::between(self.now, *until));
            port.start_steering_updates(self.now, waited, self.options.process);
        }
        is_pending
    }

    /// Undoes the steering of a connection that has sent no SYN.
    pub(crate) fn unsteer_early(&mut self, socket: SocketId) {
        if let Ok(entry) = entry::find(&mut self.sockets, socket)
            && let State::Resolving {
                admitted, steered, ..
            } = &mut entry.state
            && let Some(port) = steered.take()
        {
            self.ports[port]
                .engine
                .unsteer(flow_of(&admitted.request().key));
        }
    }

    /// Says whether the answer to a SYN would reach this port.
    fn steer_early(&mut self, socket: SocketId, port: usize) -> Result<bool, Error> {
        let state = &entry::find(&mut self.sockets, socket)?.state;
        if matches!(state, State::Resolving { steered, .. } if *steered != Some(port)) {
            self.unsteer_early(socket);
        }
        let entry = entry::find(&mut self.sockets, socket)?;
        let State::Resolving {
            admitted, steered, ..
        } = &mut entry.state
        else {
            return Ok(false);
        };
        let flow = flow_of(&admitted.request().key);
        if steered.is_none() {
            self.ports[port].engine.steer_soon(&flow)?;
            *steered = Some(port);
        }
        if self.awaits_rule(socket, port) {
            return Ok(false);
        }
        let port = &mut self.ports[port];
        // The rule was refused. A second try has the cause.
        if port.is_exclusive() && !port.engine.rule_state(&flow).is_exclusive {
            port.engine.ring_mut().steer(&flow)?;
            port.engine.unsteer(flow);
        }
        Ok(true)
    }

    /// Sends the SYN if the next hop is known and the flow is steered by now.
    fn shake_hands(&mut self, socket: SocketId, port: usize, route: &Route) {
        let index = socket.index as usize;
        let path = self.ports[port]
            .engine
            .path(route, &self.sockets[index].settings.path);
        let is_steered = match self.steer_early(socket, port) {
            Ok(is_steered) => is_steered,
            Err(error) => return self.fail(socket, error.errno()),
        };
        let entry = &mut self.sockets[index];
        let path = match (path, &entry.state) {
            (Ok(path), _) if is_steered => path,
            (Err(_), State::Resolving { until, .. }) if self.now >= *until => {
                return self.fail(socket, Errno::HOSTUNREACH);
            }
            _ => return entry.wait(&mut self.waiting),
        };
        let State::Resolving { admitted, .. } = std::mem::replace(&mut entry.state, State::Over)
        else {
            return;
        };
        let (key, listener) = (admitted.request().key, None);
        match self.ports[port]
            .engine
            .connect(entry.opening(*admitted), path)
        {
            Ok(id) => {
                entry.state = State::Connected(Connection {
                    port,
                    id,
                    key,
                    listener,
                })
            }
            Err(error) => self.fail(socket, Error::from(error).errno()),
        }
    }
}

fn any(ipv6: bool) -> IpAddr {
    match ipv6 {
        true => Ipv6Addr::UNSPECIFIED.into(),
        false => Ipv4Addr::UNSPECIFIED.into(),
    }
}
