//! Moving a connection from one group to another.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;

use xlio_host::{RouteKey, Shadow, repair};
use xlio_netstack::{Path, Readiness, Stack, TcpSnapshot, TcpStack};
use xlio_ring::{Flow, Ring};

use super::buffers::{Home, Note};
use super::connect::{kernel_socket, not_opened, not_silenced};
use super::entry::{self, Connection, Entry, State, Steering};
use super::{Error, Group, Refused, SocketId};
use crate::{Errno, clock};

/// A device that has not sent a frame by then never will.
const DEVICE_PATIENCE: std::time::Duration = std::time::Duration::from_secs(1);

/// A connection between two groups. It sends and receives nothing, so attach it soon.
///
/// Dropping it resets the connection at its last group's next poll.
pub struct Detached(Option<Box<Parcel>>);

struct Parcel {
    entry: Entry,
    snapshot: TcpSnapshot,
    key: RouteKey,
    path: Path,
    interface: u32,
    home: Arc<Home>,
    port: usize,
}

/// Keeps a listener's ring from taking the frames of a connection that has left it.
pub(super) struct Cession {
    home: Arc<Home>,
    port: usize,
    flow: Flow,
}

impl Drop for Cession {
    fn drop(&mut self) {
        let (port, flow) = (self.port, self.flow);
        self.home.post(Note::Reclaimed { port, flow });
    }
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
        if let Some(parcel) = self.0.take() {
            let state = Box::new((parcel.snapshot, parcel.path));
            parcel.home.post(Note::Abandoned(parcel.port, state));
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
    pub(super) fn park(&mut self, key: &RouteKey, interface: u32) -> Result<(), Error> {
        let [local, remote] = [key.local, key.remote].map(|end| self.present(end, interface));
        let parked = match &self.shadow {
            Some(shadow) if Shadow(shadow.as_fd()).remote().is_ok() => Ok(()),
            Some(shadow) => repair::park_unconnected(Shadow(shadow.as_fd()), None, remote),
            None => {
                let shadow = kernel_socket(self.ipv6)?;
                repair::park_unconnected(Shadow(shadow.as_fd()), Some(local), remote)
                    .map(|()| self.shadow = Some(shadow))
            }
        };
        parked.map_err(not_silenced)
    }
}

impl Group {
    /// Has neither the kernel nor a listener act on a connection's frames once it is unsteered.
    pub(super) fn leave_ring(
        &mut self,
        socket: SocketId,
        connection: &Connection,
    ) -> Result<(), Error> {
        let entry = entry::find(&mut self.sockets, socket)?;
        let (port, flow) = (
            &mut self.ports[connection.port],
            entry::flow(&connection.key),
        );
        entry.park(&connection.key, port.link.index)?;
        if matches!(connection.steering, Steering::Listener(_)) && entry.cession.is_none() {
            port.stack.ring_mut().cede(&flow, true)?;
            entry.cession = Some(Cession {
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
        self.now = clock::now();
        let entry = entry::find(&mut self.sockets, socket)?;
        let mut connection = match entry.state {
            State::Connected(connection) if entry.told.established && !entry.closing => connection,
            State::Listening(_) => return Err(Errno::NOTSUP.into()),
            _ => return Err(Errno::INVAL.into()),
        };
        let info = self.ports[connection.port]
            .stack
            .tcp_info(self.now, connection.id);
        let queued = info.map_or(0, |info| info.unacked as usize + info.unread as usize);
        if queued > self.options.memory_limit / 4 || !entry.outbox.backlog.is_empty() {
            return Err(Errno::NOMEM.into());
        }
        self.leave_ring(socket, &connection)?;
        let (entry, port) = (
            &mut self.sockets[socket.index as usize],
            &mut self.ports[connection.port],
        );
        // Take in what is under way, so that the peer need not send it again.
        port.stack.poll(self.now);
        let is_live = !(port.stack.tcp_readiness(connection.id)).contains(Readiness::FINISHED);
        let exported = port
            .stack
            .tcp_export(self.now, connection.id)
            .filter(|_| is_live);
        let (Some(snapshot), Some(path)) = (exported, port.stack.tcp_path(connection.id)) else {
            return Err(Errno::INVAL.into());
        };
        connection.unsteer(port);
        entry.outbox.look(port, self.now, connection.id);
        port.stack.tcp_remove(connection.id);

        let patience = clock::after(self.now, DEVICE_PATIENCE);
        // The next stack counts from nothing.
        let mut entry = self.sockets.remove(socket.index as usize);
        let acked = std::mem::take(&mut entry.outbox.acked);
        entry.outbox.taken -= acked;
        for loan in &mut entry.outbox.loans {
            loan.end = loan.end.saturating_sub(acked);
            if let Some(buf) = loan.buf.take() {
                // The next group will complete it, so our device must be done with it by then.
                while !port.stack.ring().pool().is_sole(&buf) && clock::now() < patience {
                    port.stack.poll(clock::now());
                }
                port.stack.ring_mut().pool_mut().release(buf);
            }
        }
        entry.held = 0;
        [entry.ready, entry.waiting, entry.dirty, entry.throttled] = [false; 4];
        Ok(Detached(Some(Box::new(Parcel {
            entry,
            snapshot,
            key: connection.key,
            path,
            interface: port.link.index,
            home: self.home.clone(),
            port: connection.port,
        }))))
    }

    /// Carries on a connection that was [detached](Self::detach), under a new id.
    pub fn attach(&mut self, mut detached: Detached) -> Result<SocketId, Refused<Detached>> {
        let id = entry::next_id(&self.sockets);
        let imported = (detached.0.as_ref().ok_or(Errno::BADF.into()))
            .and_then(|parcel| self.import(parcel, id));
        match (imported, detached.0.take()) {
            (Ok(connection), Some(mut parcel)) => {
                (parcel.entry.id, parcel.entry.state) = (id, State::Connected(connection));
                parcel.entry.queue(&mut self.ready);
                self.sockets.insert(parcel.entry);
                Ok(id)
            }
            (imported, parcel) => Err(Refused {
                error: imported.err().unwrap_or(Errno::BADF.into()),
                value: Detached(parcel),
            }),
        }
    }

    fn import(&mut self, parcel: &Parcel, socket: SocketId) -> Result<Connection, Error> {
        self.now = clock::now();
        let index = self.port(parcel.interface)?;
        let (stack, flow) = (&mut self.ports[index].stack, entry::flow(&parcel.key));
        stack.ring_mut().steer(&flow)?;
        let (options, token) = (parcel.entry.settings.tcp(), socket.index.into());
        let id = (stack.tcp_import(self.now, &parcel.snapshot, parcel.path, &options, token))
            .map_err(not_opened)
            .inspect_err(|_| drop(stack.ring_mut().unsteer(&flow)))?;
        let port = &mut self.ports[index];
        port.report_acknowledgments(self.now, id);
        port.stack.flush(self.now);
        Ok(Connection {
            port: index,
            id,
            key: parcel.key,
            steering: Steering::Own,
        })
    }
}
