//! Keeping a group's sockets within the host's policy.
//!
//! Where nothing filters, handshakes are made in user space. Elsewhere the kernel makes them, so that
//! its firewall judges them, and each connection is then adopted if it is admitted. One that is
//! refused, then or later, runs [on a kernel socket](super::kernel).

use std::ops::DerefMut;
use std::sync::Mutex;

use xlio_host::policy::{Cause, Direction, Refusal, Release, Request, Review};
use xlio_host::{Agent, RouteKey, Severity, Shadow};
use xlio_netstack::{Path, Readiness, Stack, TcpStack, TcpState};
use xlio_ring::Ring;

use super::connect::not_opened;
use super::entry::{self, Connection, State, Steering};
use super::kernel::OnKernel;
use super::{Error, Group, SocketId};
use crate::admission::Admitted;
use crate::{Errno, Reason, Runtime, lock};

/// A group's way to the host's policy: its runtime's, which may have a keeper, or else its own.
pub(super) struct Host {
    runtime: Option<&'static Runtime>,
    own: Mutex<Agent>,
}

impl Host {
    pub(super) fn new(runtime: Option<&'static Runtime>) -> Self {
        Self {
            runtime,
            own: Mutex::default(),
        }
    }

    pub(super) fn agent(&self) -> impl DerefMut<Target = Agent> {
        lock(self.runtime.map_or(&self.own, |runtime| &runtime.agent))
    }

    pub(super) fn admit(&self, shadow: Shadow<'_>, request: Request) -> Result<Admitted, Refusal> {
        let ticket = self.agent().admit(shadow, &request)?;
        Ok(Admitted { ticket, request })
    }

    pub(super) fn release(&self, admitted: Option<Admitted>, how: Release) {
        if let Some(admitted) = admitted {
            self.agent().release_flow(admitted.ticket, how);
        }
    }
}

impl Group {
    /// Asks about a flow of `socket` on a port. `key` lacks what the socket's options add.
    pub(super) fn admit_flow(
        &mut self,
        socket: SocketId,
        port: usize,
        mut key: RouteKey,
        kernel_has_carried: bool,
    ) -> Result<Result<Admitted, Refusal>, Error> {
        let entry = &self.sockets[socket.index as usize];
        // An accepted connection may have no kernel socket, but its listener has the same owner.
        let holder = match entry.state {
            State::Connected(Connection {
                steering: Steering::Listener(listener),
                ..
            }) => &self.sockets[listener.index as usize],
            _ => entry,
        };
        let (shadow, port) = (holder.shadow()?, &self.ports[port]);
        key.uid = rustix::fs::fstat(shadow).ok().map(|stat| stat.st_uid);
        key.tos = entry.settings.traffic_class;
        let mut request = Request::new(shadow, key, port.link.index, Direction::Both, port.carrier);
        request.priority = entry.settings.priority;
        request.kernel_has_carried = kernel_has_carried;
        Ok(self.host.admit(shadow, request))
    }

    /// Has a connection on a ring admitted anew, and takes it off the ring if it is refused.
    pub(super) fn renew_admission(&mut self, socket: SocketId) {
        let State::Connected(connection) = self.sockets[socket.index as usize].state else {
            return;
        };
        match self.admit_flow(socket, connection.port, connection.key, true) {
            Ok(Ok(admitted)) => {
                let entry = &mut self.sockets[socket.index as usize];
                (self.host).release(entry.admitted.replace(admitted), Release::Returned);
            }
            Ok(Err(refusal)) => self.withdraw(socket, &refusal),
            Err(error) => self.fail(socket, error.errno()),
        }
    }

    /// Holds all flows against the policy. Says whether the review is to go on soon.
    pub(super) fn follow_policy(&mut self) -> bool {
        let review = self.host.agent().review();
        if !review.refused.is_empty() {
            let entries = self.sockets.iter().map(|(_, entry)| entry);
            let refused: Vec<_> = entries
                .filter_map(|entry| Some((entry.id, entry.refusal(&review)?)))
                .collect();
            for (socket, refusal) in refused {
                match self.sockets[socket.index as usize].state {
                    State::Listening(_) if refusal.cause == Cause::Route => {
                        self.pause_listening(socket, &review)
                    }
                    _ => self.withdraw(socket, refusal),
                }
            }
        }
        for socket in std::mem::take(&mut self.blocked) {
            self.retry_blocked(socket);
        }
        review.is_unfinished
    }

    fn withdraw(&mut self, socket: SocketId, refusal: &Refusal) {
        let entry = &self.sockets[socket.index as usize];
        let result = match entry.state {
            State::Listening(_) => self.listen_on_kernel(socket, refusal),
            State::Connected(_) if entry.told.established => self.hand_back(socket, refusal),
            State::Connected(_) | State::Resolving { .. } => Err(Errno::PERM.into()),
            _ => Ok(()),
        };
        if let Err(error) = result {
            tracing::warn!(
                "a connection is lost: {refusal}, and the kernel cannot take it: {error}"
            );
            self.block(socket);
            self.fail(socket, Errno::PERM);
        }
        let admitted = self.sockets[socket.index as usize].admitted.take();
        self.host.release(admitted, Release::Returned);
    }

    /// Stops all of a connection's packets.
    fn block(&mut self, socket: SocketId) {
        if let State::Connected(connection) = self.sockets[socket.index as usize].state {
            let stack = &mut self.ports[connection.port].stack;
            if let Some(mut path) = stack.tcp(connection.id).path() {
                path.blocked = true;
                stack.tcp(connection.id).set_path(self.now, path);
            }
        }
    }

    fn retry_blocked(&mut self, socket: SocketId) {
        let Ok(State::Connected(connection)) =
            entry::find(&mut self.sockets, socket).map(|entry| &entry.state)
        else {
            return;
        };
        let connection = *connection;
        self.renew_admission(socket);
        if self.sockets[socket.index as usize].admitted.is_some() {
            match self.path_for(socket, connection.port, &connection.key) {
                Some(path) => (self.ports[connection.port].stack)
                    .tcp(connection.id)
                    .set_path(self.now, path),
                None => self.blocked.push(socket),
            }
        }
    }

    /// The kernel's way for a connection, if that is still through its port and is resolved.
    pub(super) fn path_for(
        &mut self,
        socket: SocketId,
        port: usize,
        key: &RouteKey,
    ) -> Option<Path> {
        let route = self.routes.route(key).ok();
        let route = route.filter(|route| route.interface == self.ports[port].link.index)?;
        let next_hop = self.next_hop(port, &route)?;
        let settings = &self.sockets[socket.index as usize].settings;
        Some(settings.path(&self.ports[port].link, Some(&route), next_hop))
    }

    /// Moves a connection from its ring to a kernel socket. One with no route waits, blocked.
    fn hand_back(&mut self, socket: SocketId, refusal: &Refusal) -> Result<(), Error> {
        let index = socket.index as usize;
        if let State::Connected(connection) = self.sockets[index].state
            && let Steering::Listener(listener) = connection.steering
        {
            let interface = self.ports[connection.port].link.index;
            if refusal.cause == Cause::Route
                && self.sockets[index]
                    .park(&connection.key, interface)
                    .is_err()
            {
                self.block(socket);
                self.blocked.push(socket);
                return Ok(());
            }
            // The listener's rule would go on taking its frames.
            self.listen_on_kernel(listener, refusal)?;
        }
        let State::Connected(mut connection) = self.sockets[index].state else {
            return Ok(());
        };
        let (entry, port) = (&mut self.sockets[index], &mut self.ports[connection.port]);
        let is_over = (port.stack.tcp_readiness(connection.id)).contains(Readiness::FINISHED);
        let snapshot = port.stack.tcp_export(self.now, connection.id);
        let Some(mut snapshot) = snapshot.filter(|_| !is_over) else {
            self.host.release(entry.admitted.take(), Release::Closed);
            return Ok(());
        };
        // The kernel takes only so much, and a FIN has to follow all of it.
        let unsent = match snapshot.state {
            TcpState::Established | TcpState::CloseWait => {
                snapshot.send_queue.split_off(snapshot.sent)
            }
            _ => Vec::new(),
        };
        let is_shut_down = !matches!(snapshot.state, TcpState::Established | TcpState::CloseWait);
        let restored = match entry.park(&connection.key, port.link.index) {
            Err(_) if refusal.cause == Cause::Route => Err(Severity::Later),
            parked => {
                parked?;
                (self.host.agent().restore(entry.shadow()?, snapshot)).map_err(|it| it.severity)
            }
        };
        match restored {
            Ok(()) => {}
            Err(severity) if severity != Severity::Lost && refusal.cause != Cause::Unreadable => {
                self.block(socket);
                self.blocked.push(socket);
                return Ok(());
            }
            Err(_) => return Err(Errno::CONNABORTED.into()),
        }
        port.stack.tcp(connection.id).remove();
        connection.unsteer(port);
        entry.outbox.release_buffers(port);
        self.backlog += unsent.len();
        entry.outbox.backlog = unsent
            .into_iter()
            .chain(entry.outbox.backlog.drain(..))
            .collect();
        let mut on_kernel = OnKernel::new(connection.port, connection.key, self.now);
        on_kernel.is_shut_down = is_shut_down;
        self.run_on_kernel(socket, on_kernel, refusal.clone().into())
    }

    /// Moves an established connection from its kernel socket to its ring.
    pub(super) fn adopt(
        &mut self,
        socket: SocketId,
        port: usize,
        key: RouteKey,
    ) -> Result<(), Reason> {
        let as_reason = |error: Error| Reason::new(error.to_string(), false);
        let admitted = self
            .admit_flow(socket, port, key, true)
            .map_err(as_reason)??;
        let taken = self.take_from_kernel(socket, port, key);
        match taken {
            Ok(()) => self.sockets[socket.index as usize].admitted = Some(admitted),
            Err(_) => self.host.release(Some(admitted), Release::Returned),
        }
        taken.map_err(as_reason)
    }

    fn take_from_kernel(
        &mut self,
        socket: SocketId,
        index: usize,
        key: RouteKey,
    ) -> Result<(), Error> {
        let path = self.path_for(socket, index, &key);
        let path = path.ok_or(Error::because(Errno::AGAIN, "its next hop is not resolved"))?;
        let (entry, port) = (
            &mut self.sockets[socket.index as usize],
            &mut self.ports[index],
        );
        let (shadow, flow) = (entry.shadow()?, entry::flow(&key));
        // Frames wait in the ring until the next poll, so none is lost between the two stacks.
        port.stack.ring_mut().steer(&flow)?;
        // The parked shadow must not probe, hear nothing and give up.
        let _ = shadow.set(libc::SOL_SOCKET, libc::SO_KEEPALIVE, &0);
        let mut agent = self.host.agent();
        let from_host = |error: xlio_host::Error| Error::because(Errno::AGAIN, error.message);
        let imported = agent.park(shadow).map_err(from_host).and_then(|snapshot| {
            let (options, token) = (entry.settings.tcp(), socket.index.into());
            match (port.stack).tcp_import(self.now, &snapshot, path, &options, token) {
                Ok(id) => {
                    // A group has no keeper that holds its sockets.
                    agent.release(shadow.cookie().unwrap_or(0), false);
                    Ok((id, snapshot.send_queue.len()))
                }
                Err(error) => {
                    agent.restore(shadow, snapshot).map_err(from_host)?;
                    Err(not_opened(error))
                }
            }
        });
        drop(agent);
        let (id, unacknowledged) = imported.inspect_err(|_| {
            let _ = port.stack.ring_mut().unsteer(&flow);
            entry.settings.apply_to_kernel(shadow);
        })?;
        self.kernel.remove(socket, shadow);
        let outbox = &mut entry.outbox;
        outbox.acked = outbox.taken - (outbox.backlog.len() + unacknowledged) as u64;
        outbox.restart_count();
        port.report_acknowledgments(self.now, id);
        port.stack.flush(self.now);
        entry.state = State::Connected(Connection {
            port: index,
            id,
            key,
            steering: Steering::Own,
        });
        entry.queue(&mut self.ready);
        Ok(())
    }
}

impl entry::Entry {
    fn refusal<'a>(&self, review: &'a Review) -> Option<&'a Refusal> {
        match &self.state {
            State::Listening(bindings) => {
                let refusals = bindings.iter().filter_map(|it| it.admitted.refusal(review));
                refusals.min_by_key(|refusal| refusal.cause == Cause::Route)
            }
            _ => self.admitted?.refusal(review),
        }
    }
}
