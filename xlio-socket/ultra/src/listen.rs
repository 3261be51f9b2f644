//! The passive open.

use std::net::SocketAddr;

use libc::SOL_SOCKET;
use xlio_host::policy::{Review, anywhere};
use xlio_host::{RouteKey, canonical, filter};
use xlio_ring::Transport;

use crate::connect::not_silenced;
use crate::entry::{self, Binding, Connection, Entry, State};
use crate::{Admitted, Errno, Error, Group, Reason, SocketId};

impl Group {
    /// [`socket`](Self::socket), `SO_REUSEADDR`, [`bind`](Self::bind) and [`listen`](Self::listen).
    pub fn listen_on(&mut self, local: SocketAddr) -> Result<SocketId, Error> {
        self.with_new_socket(local, |group, socket| {
            group.set_option(socket, SOL_SOCKET, libc::SO_REUSEADDR, &1i32.to_ne_bytes())?;
            group.bind(socket, local)?;
            group.listen(socket)
        })
    }

    /// Listens. Each connection is announced as [`Accepted`](crate::EventKind::Accepted), and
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
            let _ = shadow.set(
                SOL_SOCKET,
                libc::SO_BINDTOIFINDEX,
                &port.engine.link().index,
            );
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
        let mut addresses = self.host.addresses()?;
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
    pub(crate) fn rebind(&mut self, socket: SocketId) -> Result<(), Error> {
        for (index, local) in self.places(socket)? {
            let entry = entry::find(&mut self.sockets, socket)?;
            let State::Listening(bindings) = &mut entry.state else {
                break;
            };
            let is_here = |it: &&mut Binding| (it.port, it.listener.local()) == (index, local);
            if let Some(known) = bindings.iter_mut().find(is_here) {
                self.ports[index].engine.resume(&mut known.listener)?;
                continue;
            }
            // A connection cannot leave a ring whose listener's rule goes on taking its frames.
            if self.options.releases_connections && self.ports[index].copies() {
                let why = Reason::permanent("its connections may be released to the kernel");
                return self.listen_on_kernel(socket, &why);
            }
            let mut key = RouteKey::new(Transport::Tcp, local, anywhere(local));
            entry.settings.describe(&mut key);
            let (shadow, request) = self.request(socket, index, key, false)?;
            match Admitted::new(&self.host, shadow, request) {
                Ok(admitted) => {
                    let entry = &mut self.sockets[socket.index as usize];
                    let listener = self.ports[index].engine.listen(entry.opening(admitted))?;
                    if let State::Listening(bindings) = &mut entry.state {
                        bindings.push(Binding {
                            port: index,
                            listener,
                        });
                    }
                }
                Err(refusal) => self.listen_on_kernel(socket, &refusal.into())?,
            }
        }
        Ok(())
    }

    pub(crate) fn accept(&mut self, listener: SocketId) -> Option<SocketId> {
        let socket = self.take_accepted(listener)?;
        // Nothing filters, but the route to this peer has yet to be seen.
        self.renew_admission(socket);
        Some(socket)
    }

    /// The next connection that the stack has completed. It is not admitted yet.
    pub(crate) fn take_accepted(&mut self, listener: SocketId) -> Option<SocketId> {
        let id = entry::next_id(&self.sockets);
        let parent = entry::find(&mut self.sockets, listener).ok()?;
        let State::Listening(bindings) = &parent.state else {
            return None;
        };
        let (port, (tcp, mut key)) = bindings.iter().find_map(|binding| {
            let engine = &mut self.ports[binding.port].engine;
            Some((
                binding.port,
                engine.accept(&binding.listener, id.index.into())?,
            ))
        })?;
        let (settings, engine) = (parent.settings, &mut self.ports[port].engine);
        settings.describe_accepted(&mut key, engine.link().index);
        // The listener's options may have changed since it began to listen.
        engine.set_path_options(tcp, settings.path);
        engine
            .stack_mut()
            .tcp(tcp)
            .set_options(self.now, &settings.tcp());
        let mut entry = Entry::new(id, parent.ipv6, settings);
        entry.state = State::Connected(Connection {
            port,
            id: tcp,
            key,
            listener: Some(listener),
        });
        entry.told.established = true;
        entry.queue(&mut self.ready);
        self.sockets.insert(entry);
        Some(id)
    }

    /// Stops listening at the addresses that the host has lost. Their frames still come to the ring,
    /// since the connections there may go on when an address is back.
    pub(crate) fn pause_listening(&mut self, listener: SocketId, review: &Review) {
        let State::Listening(bindings) = &mut self.sockets[listener.index as usize].state else {
            return;
        };
        for Binding { port, listener } in bindings {
            if listener.opening.admitted.refusal(review).is_some() {
                self.ports[*port].engine.pause(listener);
            }
        }
    }

    /// The connections that still depend on a listener.
    fn children(&self, listener: SocketId) -> Vec<SocketId> {
        let is_child = |entry: &&Entry| matches!(&entry.state, State::Connected(connection) if connection.listener == Some(listener));
        let entries = self.sockets.iter().map(|(_, entry)| entry);
        entries.filter(is_child).map(|entry| entry.id).collect()
    }

    /// Gives them kernel sockets, and says whether all can then outlive the listener. One without a
    /// route cannot be parked, which matters where the kernel gets a copy of its frames.
    pub(crate) fn park_children(&mut self, listener: SocketId) -> bool {
        self.children(listener).into_iter().all(|child| {
            let entry = &mut self.sockets[child.index as usize];
            let State::Connected(connection) = entry.state else {
                return true;
            };
            let port = &self.ports[connection.port];
            let parked = entry.park(&connection.key, port.engine.link().index);
            parked.is_ok() || port.is_exclusive() && entry.shadow.is_some()
        })
    }

    /// Stops listening. The connections that came from it go on under their own flows.
    pub(crate) fn unlisten(&mut self, listener: SocketId, bindings: Vec<Binding>) {
        for child in self.children(listener) {
            if let Err(error) = self.steer_alone(child) {
                tracing::warn!("a connection cannot outlive its listener: {error}");
                self.fail(child, Errno::CONNABORTED);
            }
        }
        for binding in bindings {
            self.ports[binding.port].engine.unlisten(binding.listener);
        }
    }

    /// Gives a connection what it has had from its listener: a kernel socket and a steering rule.
    fn steer_alone(&mut self, socket: SocketId) -> Result<(), Error> {
        let entry = entry::find(&mut self.sockets, socket)?;
        let State::Connected(mut connection) = entry.state else {
            return Ok(());
        };
        let port = &mut self.ports[connection.port];
        // Admission asks about a flow through its own socket from now on.
        match entry.park(&connection.key, port.engine.link().index) {
            Err(error) if !port.is_exclusive() => return Err(error),
            _ => {}
        }
        port.engine.steer_connection(connection.id)?;
        connection.listener = None;
        entry.state = State::Connected(connection);
        Ok(())
    }
}
