//! The passive open.

use std::net::SocketAddr;

use libc::SOL_SOCKET;
use xlio_host::policy::{Release, Review, anywhere};
use xlio_host::{RouteKey, canonical, filter};
use xlio_netstack::{ListenerId, TcpOpen};
use xlio_ring::{Flow, Ring, Transport};

use super::connect::{not_opened, not_silenced};
use super::entry::{self, Connection, Entry, State, Steering};
use super::options::Settings;
use super::port::Port;
use super::{Error, Group, SocketId};
use crate::Errno;
use crate::admission::Admitted;

/// Linux's default `somaxconn`. Beyond this many handshakes the stack answers with cookies.
pub(super) const BACKLOG: u32 = 4096;

/// A listener at one address.
#[derive(Clone, Copy)]
pub(super) struct Binding {
    pub(super) port: usize,
    /// Absent while the host lacks the address.
    id: Option<ListenerId>,
    local: SocketAddr,
    pub(super) admitted: Admitted,
}

impl Binding {
    pub(super) fn flow(&self) -> Flow {
        Flow {
            transport: Transport::Tcp,
            local: self.local,
            remote: None,
        }
    }
}

impl Port {
    fn listen(
        &mut self,
        local: SocketAddr,
        settings: &Settings,
        socket: SocketId,
    ) -> Result<ListenerId, Error> {
        let path = settings.path(&self.link, None, [0; 6]);
        (self
            .stack
            .tcp_listen(local, BACKLOG, path, &settings.tcp(), socket.index.into()))
        .map_err(not_opened)
    }
}

impl Group {
    /// [`socket`](Self::socket), `SO_REUSEADDR`, [`bind`](Self::bind) and [`listen`](Self::listen).
    pub fn listen_on(&mut self, local: SocketAddr) -> Result<SocketId, Error> {
        self.opening(local, |group, socket| {
            group.set_option(socket, SOL_SOCKET, libc::SO_REUSEADDR, &1i32.to_ne_bytes())?;
            group.bind(socket, local)?;
            group.listen(socket)
        })
    }

    /// Listens. Each connection is announced as [`Accepted`](super::EventKind::Accepted), and
    /// starts with the listener's options.
    ///
    /// A wildcard stands for the addresses of the accelerated interfaces, present and future.
    pub fn listen(&mut self, socket: SocketId) -> Result<(), Error> {
        let entry = entry::find(&mut self.sockets, socket)?;
        match entry.state {
            State::Fresh if !entry.closing => {}
            State::Listening(_) | State::KernelListening(_) => return Ok(()),
            _ => return Err(Errno::INVAL.into()),
        }
        let ports = self.places(socket)?.into_iter().map(|(port, _)| port);
        let ports: Vec<_> = ports.map(|port| &self.ports[port]).collect();
        let entry = entry::find(&mut self.sockets, socket)?;
        let shadow = entry.shadow()?;
        // Two stacks would both answer each SYN.
        shadow.set(SOL_SOCKET, libc::SO_REUSEPORT, &0)?;
        if let ([_], [port, ..]) = (&self.options.interfaces[..], &ports[..]) {
            // The kernel then refuses clients on other interfaces, instead of leaving them waiting.
            let _ = shadow.set(SOL_SOCKET, libc::SO_BINDTOIFINDEX, &port.link.index);
        }
        if let Err(error) = filter::drop_all(shadow)
            && !ports.iter().all(|port| port.is_exclusive())
        {
            return Err(not_silenced(error));
        }
        rustix::net::listen(shadow, 1)?;
        entry.state = State::Listening(Vec::new());
        self.rebind(socket).inspect_err(|_| {
            let entry = &mut self.sockets[socket.index as usize];
            let _ = entry.shadow().map(rustix::net::connect_unspec);
            if let Ok(shadow) = entry.shadow() {
                self.kernel.remove(socket, shadow);
            }
            if let State::Listening(bindings) = std::mem::replace(&mut entry.state, State::Fresh) {
                self.unlisten(socket, bindings);
            }
        })
    }

    /// The ports and addresses that a listener stands for now.
    fn places(&mut self, socket: SocketId) -> Result<Vec<(usize, SocketAddr)>, Error> {
        let entry = entry::find(&mut self.sockets, socket)?;
        let (shadow, ipv6, only) = (entry.shadow()?, entry.ipv6, entry.settings.interface);
        let bound = shadow.local()?;
        let v6_only = ipv6 && shadow.flag(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY);
        let local = canonical(bound);
        if !local.ip().is_unspecified() {
            let interface = self.interface_of(bound)?;
            return Ok(vec![(self.port(interface)?, local)]);
        }
        let named: Vec<_> = self.links().map(|(_, link)| link.index).collect();
        if named.is_empty() {
            let cause = "none of the interfaces that are named for acceleration exists";
            return Err(Error::because(Errno::NODEV, cause));
        }
        let mut addresses = self.routes.addresses()?;
        addresses.retain(|(interface, ip)| {
            let family = if ip.is_ipv6() {
                local.is_ipv6()
            } else {
                !v6_only
            };
            family && named.contains(interface) && (only == 0 || only == *interface)
        });
        let place =
            |(interface, ip)| Ok((self.port(interface)?, SocketAddr::new(ip, local.port())));
        addresses.into_iter().map(place).collect()
    }

    /// Listens at those of its addresses that are new, or back.
    pub(super) fn rebind(&mut self, socket: SocketId) -> Result<(), Error> {
        for (index, local) in self.places(socket)? {
            let entry = entry::find(&mut self.sockets, socket)?;
            let State::Listening(bindings) = &mut entry.state else {
                break;
            };
            if let Some(known) =
                (bindings.iter_mut()).find(|known| (known.port, known.local) == (index, local))
            {
                if known.id.is_none() {
                    known.id = Some(self.ports[index].listen(local, &entry.settings, socket)?);
                }
                continue;
            }
            let mut key = RouteKey::new(Transport::Tcp, local, anywhere(local));
            entry.settings.describe(&mut key);
            match self.admit_flow(socket, index, key, false)? {
                Ok(admitted) => (self.bind_ring(socket, index, admitted))
                    .inspect_err(|_| self.host.release(Some(admitted), Release::Returned))?,
                Err(refusal) => self.listen_on_kernel(socket, &refusal)?,
            }
        }
        Ok(())
    }

    fn bind_ring(
        &mut self,
        socket: SocketId,
        index: usize,
        admitted: Admitted,
    ) -> Result<(), Error> {
        let (entry, port) = (
            &mut self.sockets[socket.index as usize],
            &mut self.ports[index],
        );
        let local = admitted.request.key.local;
        let id = port.listen(local, &entry.settings, socket)?;
        let binding = Binding {
            port: index,
            id: Some(id),
            local,
            admitted,
        };
        (port.stack.ring_mut().steer(&binding.flow()))
            .inspect_err(|_| port.stack.tcp_unlisten(self.now, id))?;
        if let State::Listening(bindings) = &mut entry.state {
            bindings.push(binding);
        }
        Ok(())
    }

    pub(super) fn accept(&mut self, listener: SocketId) -> Option<SocketId> {
        let socket = self.take_accepted(listener)?;
        // Nothing filters, but the route to this peer has yet to be seen.
        self.renew_admission(socket);
        Some(socket)
    }

    /// The next connection that the stack has completed. It is not admitted yet.
    pub(super) fn take_accepted(&mut self, listener: SocketId) -> Option<SocketId> {
        let id = entry::next_id(&self.sockets);
        let parent = entry::find(&mut self.sockets, listener).ok()?;
        let State::Listening(bindings) = &parent.state else {
            return None;
        };
        let (binding, (tcp, remote)) = bindings.iter().find_map(|binding| {
            let stack = &mut self.ports[binding.port].stack;
            Some((binding, stack.tcp_accept(binding.id?, id.index.into())?))
        })?;
        let mut key = RouteKey::new(Transport::Tcp, binding.local, remote);
        (parent.settings).describe_accepted(&mut key, self.ports[binding.port].link.index);
        parent
            .settings
            .apply(&mut self.ports[binding.port], self.now, tcp);
        let mut entry = Entry::new(id, parent.ipv6, parent.settings);
        entry.state = State::Connected(Connection {
            port: binding.port,
            id: tcp,
            key,
            steering: Steering::Listener(listener),
        });
        entry.told.established = true;
        entry.queue(&mut self.ready);
        self.sockets.insert(entry);
        Some(id)
    }

    /// Stops listening at the addresses that the host has lost. Their frames still come to the ring,
    /// since the connections there may go on when an address is back.
    pub(super) fn pause_listening(&mut self, listener: SocketId, review: &Review) {
        let State::Listening(bindings) = &mut self.sockets[listener.index as usize].state else {
            return;
        };
        for binding in bindings
            .iter_mut()
            .filter(|it| it.admitted.refusal(review).is_some())
        {
            let stack = &mut self.ports[binding.port].stack;
            binding
                .id
                .take()
                .inspect(|&id| stack.tcp_unlisten(self.now, id));
        }
    }

    /// Stops listening. The connections that came from it go on under their own flows.
    pub(super) fn unlisten(&mut self, listener: SocketId, bindings: Vec<Binding>) {
        let is_child = |entry: &&Entry| matches!(&entry.state, State::Connected(connection) if connection.steering == Steering::Listener(listener));
        let entries = self.sockets.iter().map(|(_, entry)| entry);
        let children: Vec<_> = entries.filter(is_child).map(|entry| entry.id).collect();
        for child in children {
            if let Err(error) = self.emancipate(child) {
                tracing::warn!("a connection cannot outlive its listener: {error}");
                self.fail(child, Errno::CONNABORTED);
            }
        }
        for binding in bindings {
            let stack = &mut self.ports[binding.port].stack;
            binding.id.inspect(|&id| stack.tcp_unlisten(self.now, id));
            let _ = stack.ring_mut().unsteer(&binding.flow());
            self.host.release(Some(binding.admitted), Release::Returned);
        }
    }

    fn emancipate(&mut self, socket: SocketId) -> Result<(), Error> {
        let entry = entry::find(&mut self.sockets, socket)?;
        let State::Connected(mut connection) = entry.state else {
            return Ok(());
        };
        let port = &mut self.ports[connection.port];
        // Admission asks about a flow through its own socket from now on.
        match entry.park(&connection.key, port.link.index) {
            Err(error) if !port.is_exclusive() => return Err(error),
            _ => {}
        }
        port.stack.ring_mut().steer(&entry::flow(&connection.key))?;
        connection.steering = Steering::Own;
        entry.state = State::Connected(connection);
        Ok(())
    }
}
