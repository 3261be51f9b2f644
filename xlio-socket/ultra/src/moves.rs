//! Moving a connection from one group to another.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use xlio_engine::{Exported, flow_of};
use xlio_host::policy::Request;
use xlio_host::{RouteKey, Shadow, repair};
use xlio_netstack::{Stack, TcpStack};
use xlio_ring::Ring;

use crate::connect::{kernel_socket, not_silenced};
use crate::entry::{self, Connection, Entry, OnKernel, State};
use crate::home::{Abandoned, Exclusion, Home, Note};
use crate::{Admitted, Errno, Error, Group, Reason, Refused, SocketId};

/// A connection between two groups. It sends and receives nothing, so attach it soon.
///
/// Dropping it resets the connection at its last group's next poll.
pub struct Detached(Option<Box<InTransit>>);

struct InTransit {
    entry: Entry,
    /// What its engine knew and what it was admitted as, or why it is on the kernel.
    state: Result<(Exported, Request), Reason>,
    key: RouteKey,
    interface: u32,
    home: Arc<Home>,
    port: usize,
}

impl Detached {
    fn entry(&self) -> Result<&Entry, Errno> {
        Ok(&self.0.as_ref().ok_or(Errno::BADF)?.entry)
    }

    /// `getsockname`.
    pub fn local_addr(&self) -> Result<SocketAddr, Error> {
        self.entry()?.local_addr()
    }

    /// `getpeername`.
    pub fn peer_addr(&self) -> Result<SocketAddr, Error> {
        self.entry()?.peer_addr()
    }
}

impl Drop for Detached {
    fn drop(&mut self) {
        let Some(in_transit) = self.0.take() else {
            return;
        };
        match in_transit.state {
            Ok((connection, request)) => {
                if let Some(shadow) = in_transit.entry.shadow {
                    let port = in_transit.port;
                    let abandoned = Abandoned {
                        port,
                        connection,
                        shadow,
                        request,
                    };
                    in_transit.home.post(Note::Abandoned(Box::new(abandoned)));
                }
            }
            Err(_) => drop(in_transit.entry.shadow().map(rustix::net::connect_unspec)),
        }
    }
}

impl std::fmt::Debug for Detached {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Detached").field(&self.peer_addr()).finish()
    }
}

impl Entry {
    /// Gives it a shadow that swallows whatever the kernel sees of it.
    pub(crate) fn park(&mut self, key: &RouteKey, interface: u32) -> Result<(), Error> {
        let [local, remote] = [key.local, key.remote].map(|end| self.present(end, interface));
        let parked = match &self.shadow {
            Some(shadow) if Shadow(shadow.as_fd()).remote().is_ok() => Ok(()),
            Some(shadow) => repair::park_unconnected(Shadow(shadow.as_fd()), None, remote),
            None => {
                let shadow = kernel_socket(self.ipv6)?;
                let parked = repair::park_unconnected(Shadow(shadow.as_fd()), Some(local), remote);
                // Without a route it is only bound, which is enough for admission.
                let is_bound = Shadow(shadow.as_fd())
                    .local()
                    .is_ok_and(|it| it.port() != 0);
                self.shadow = is_bound.then_some(shadow);
                parked
            }
        };
        parked.map_err(not_silenced)
    }
}

impl Group {
    /// Has neither the kernel nor a listener act on a connection's frames once it is unsteered.
    pub(crate) fn leave_ring(
        &mut self,
        socket: SocketId,
        connection: &Connection,
    ) -> Result<(), Error> {
        let entry = entry::find(&mut self.sockets, socket)?;
        let (port, flow) = (&mut self.ports[connection.port], flow_of(&connection.key));
        entry.park(&connection.key, port.engine.link().index)?;
        if connection.listener.is_some() && entry.exclusion.is_none() {
            port.engine.ring_mut().exclude(&flow, true)?;
            entry.exclusion = Some(Exclusion {
                home: self.home.clone(),
                port: connection.port,
                flow,
            });
        }
        Ok(())
    }

    /// Takes an established connection out, for [`attach`](Self::attach) on any thread.
    ///
    /// Its token, options, undelivered data and pending completions go with it; what is
    /// unacknowledged is copied, and too much of that gives `ENOMEM` until it has drained. Frames that arrive in between are sent again by the peer.
    pub fn detach(&mut self, socket: SocketId) -> Result<Detached, Error> {
        self.read_clock();
        let entry = entry::find(&mut self.sockets, socket)?;
        let connection = match entry.state {
            State::Connected(connection) if entry.told.established && !entry.closing => connection,
            State::OnKernel(on_kernel) if entry.told.established && !entry.closing => {
                return self.detach_from_kernel(socket, &on_kernel);
            }
            State::Listening(_) | State::KernelListening(_) => return Err(Errno::NOTSUP.into()),
            _ => return Err(Errno::INVAL.into()),
        };
        let engine = &self.ports[connection.port].engine;
        let info = engine.stack().tcp_info(self.now, connection.id);
        let queued = info.map_or(0, |info| info.unacked as usize + info.unread as usize);
        let fits = queued <= self.options.memory_limit / 4 && entry.outbox.backlog.is_empty();
        // A blocked connection has no path for the next group to take over.
        let request = *engine
            .admission(connection.id)
            .filter(|_| fits)
            .ok_or(Errno::NOMEM)?;
        self.leave_ring(socket, &connection)?;
        let (entry, port) = (
            &mut self.sockets[socket.index as usize],
            &mut self.ports[connection.port],
        );
        // Take in what is under way, so that the peer need not send it again.
        port.engine.stack_mut().poll(self.now);
        entry.outbox.look(port, self.now, connection.id);
        let exported = port.engine.export(connection.id).ok_or(Errno::INVAL)?;
        entry.outbox.release_buffers(port);
        entry.outbox.restart_count();
        Ok(self.pack(
            socket,
            connection.port,
            connection.key,
            Ok((exported, request)),
        ))
    }

    fn detach_from_kernel(
        &mut self,
        socket: SocketId,
        on_kernel: &OnKernel,
    ) -> Result<Detached, Error> {
        self.write_to_kernel(socket);
        let entry = &self.sockets[socket.index as usize];
        if !entry.outbox.backlog.is_empty() {
            return Err(Errno::NOMEM.into());
        }
        let reason = self
            .kernel
            .remove(socket, entry.shadow()?)
            .ok_or(Errno::INVAL)?;
        Ok(self.pack(socket, on_kernel.port, on_kernel.key, Err(reason)))
    }

    fn pack(
        &mut self,
        socket: SocketId,
        port: usize,
        key: RouteKey,
        state: Result<(Exported, Request), Reason>,
    ) -> Detached {
        let mut entry = self.sockets.remove(socket.index as usize);
        entry.held = 0;
        [entry.ready, entry.waiting, entry.dirty, entry.throttled] = [false; 4];
        Detached(Some(Box::new(InTransit {
            entry,
            state,
            key,
            interface: self.ports[port].engine.link().index,
            home: self.home.clone(),
            port,
        })))
    }

    /// Resets it, if the policy still lets it send, and ends its conntrack entry.
    pub(crate) fn abort_detached(&mut self, abandoned: &Abandoned) {
        let shadow = Shadow(abandoned.shadow.as_fd());
        if let Ok(admitted) = Admitted::new(&self.host, shadow, abandoned.request) {
            self.ports[abandoned.port]
                .engine
                .reset(&abandoned.connection, admitted);
        }
    }

    /// Carries on a connection that was [detached](Self::detach), under a new id.
    pub fn attach(&mut self, mut detached: Detached) -> Result<SocketId, Refused<Detached>> {
        let id = entry::next_id(&self.sockets);
        let imported = (detached.0.as_ref().ok_or(Errno::BADF.into()))
            .and_then(|in_transit| self.import(in_transit, id));
        match (imported, detached.0.take()) {
            (Ok((port, state)), Some(mut in_transit)) => {
                (in_transit.entry.id, in_transit.entry.state) = (id, state);
                in_transit.entry.queue(&mut self.ready);
                self.sockets.insert(in_transit.entry);
                match in_transit.state {
                    Ok(_) => self.renew_admission(id),
                    Err(reason) => {
                        let on_kernel = OnKernel::new(port, in_transit.key, self.now);
                        if let Err(error) = self.run_on_kernel(id, on_kernel, reason) {
                            self.fail(id, error.errno());
                        }
                    }
                }
                Ok(id)
            }
            (imported, in_transit) => Err(Refused {
                error: imported.err().unwrap_or(Errno::BADF.into()),
                value: Detached(in_transit),
            }),
        }
    }

    /// The port and the state of a connection that arrives.
    fn import(
        &mut self,
        in_transit: &InTransit,
        socket: SocketId,
    ) -> Result<(usize, State), Error> {
        self.read_clock();
        let index = self.port(in_transit.interface)?;
        let Ok((exported, _)) = &in_transit.state else {
            return Ok((index, State::Over));
        };
        let (port, options) = (&mut self.ports[index], in_transit.entry.settings.tcp());
        let id = port
            .engine
            .import(exported, &options, socket.index.into())?;
        port.report_acknowledgments(self.now, id);
        let connection = Connection {
            port: index,
            id,
            key: in_transit.key,
            listener: None,
        };
        Ok((index, State::Connected(connection)))
    }
}
