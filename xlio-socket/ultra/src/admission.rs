//! Keeping a group's sockets within the host's policy.
//!
//! Where nothing filters, handshakes are made in user space. Elsewhere the kernel makes them, so that
//! its firewall judges them, and each connection is then adopted if it is admitted. One that is
//! refused, then or later, runs [on a kernel socket](crate::kernel).

use xlio_engine::{Adoption, route_on_link};
use xlio_host::policy::{Cause, Direction, Refusal, Release, Request, Review};
use xlio_host::{Host, IfNoRoute, RouteKey, Severity, Shadow};
use xlio_netstack::{Readiness, Stack, TcpSnapshot, TcpStack, TcpState};

use crate::entry::{self, Connection, Entry, OnKernel, State};
use crate::kernel::policy_cause;
use crate::{Admitted, Errno, Error, Group, Reason, SocketId};

impl Group {
    /// What to ask the host about a flow of `socket` on a port, and through which kernel socket.
    /// `key` lacks what the socket's options add.
    pub(crate) fn request(
        &self,
        socket: SocketId,
        port: usize,
        key: RouteKey,
        kernel_has_carried: bool,
    ) -> Result<(Shadow<'_>, Request), Error> {
        let shadow = owner(&self.sockets, socket)?;
        let mut request =
            self.sockets[socket.index as usize].request(shadow, &self.ports[port], key);
        request.kernel_has_carried = kernel_has_carried;
        Ok((shadow, request))
    }

    /// Has a connection on a ring admitted as it is now, and takes it off the ring if it is refused.
    pub(crate) fn renew_admission(&mut self, socket: SocketId) {
        let entry = &self.sockets[socket.index as usize];
        let State::Connected(connection) = entry.state else {
            return;
        };
        let shadow = match owner(&self.sockets, socket) {
            Ok(shadow) => shadow,
            Err(errno) => return self.fail(socket, errno),
        };
        let port = &mut self.ports[connection.port];
        let request = entry.request(shadow, port, connection.key);
        if let Err(refusal) = port.engine.admit(connection.id, shadow, request) {
            self.withdraw(socket, &refusal);
        }
    }

    /// Holds all flows against the policy. Says whether the review is to go on soon.
    pub(crate) fn follow_policy(&mut self) -> bool {
        let review = self.host.review();
        if !review.refused.is_empty() {
            let refused: Vec<_> = (self.sockets.iter())
                .filter_map(|(_, entry)| Some((entry.id, self.refusal(entry, &review)?)))
                .collect();
            // Each hand-back polls the stack, which would retransmit for all of them.
            for (socket, _) in &refused {
                if let State::Connected(it) = self.sockets[socket.index as usize].state {
                    self.ports[it.port].engine.stop_sending(it.id);
                }
            }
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
            if entry::find(&mut self.sockets, socket).is_ok() {
                self.renew_admission(socket);
                self.follow_network(socket);
            }
        }
        review.is_unfinished
    }

    fn refusal<'a>(&self, entry: &Entry, review: &'a Review) -> Option<&'a Refusal> {
        match &entry.state {
            State::Listening(bindings) => (bindings.iter())
                .filter_map(|binding| binding.listener.opening.admitted.refusal(review))
                .min_by_key(|it| (it.cause == Cause::Route, it.cause == Cause::RejectRoute)),
            State::Resolving { admitted, .. } => admitted.refusal(review),
            State::Connected(connection) => self.ports[connection.port]
                .engine
                .refusal(connection.id, review),
            _ => None,
        }
    }

    /// Takes a socket that the policy refuses off its ring.
    fn withdraw(&mut self, socket: SocketId, refusal: &Refusal) {
        let entry = &self.sockets[socket.index as usize];
        let reason = refusal.clone().into();
        let result = match entry.state {
            State::Listening(_) => self.listen_on_kernel(socket, &reason),
            State::Connected(_) if entry.told.established => self.hand_back(socket, &reason),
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
    }

    fn block(&mut self, socket: SocketId) {
        if let State::Connected(connection) = self.sockets[socket.index as usize].state {
            self.ports[connection.port].engine.block(connection.id);
        }
    }

    /// Has a connection that has no route wait for one.
    fn await_route(&mut self, socket: SocketId) -> Result<(), Error> {
        self.block(socket);
        self.blocked.push(socket);
        Ok(())
    }

    /// Moves a connection from its ring to a kernel socket.
    pub(crate) fn hand_back(&mut self, socket: SocketId, reason: &Reason) -> Result<(), Error> {
        let (index, cause) = (socket.index as usize, policy_cause(reason));
        let State::Connected(Connection {
            port,
            id,
            key,
            listener,
        }) = self.sockets[index].state
        else {
            return Ok(());
        };
        let engine = &mut self.ports[port].engine;
        if engine
            .stack()
            .tcp_readiness(id)
            .contains(Readiness::FINISHED)
        {
            engine.end_admission(id, Release::Closed);
            return Ok(());
        }
        match self.sockets[index].park(&key, engine.link().index) {
            Err(_) if cause == Some(Cause::Route) => return self.await_route(socket),
            parked => parked?,
        }
        if let Some(listener) = listener {
            // The listener's rule would go on taking its frames.
            self.listen_on_kernel(listener, reason)?;
        }
        let (entry, mut unsent, mut is_shut_down) = (&mut self.sockets[index], Vec::new(), true);
        if !matches!(entry.state, State::Connected(_)) {
            return Ok(());
        }
        // The kernel takes only so much, and a FIN has to follow all of it.
        let keep_unsent = |snapshot: &mut TcpSnapshot| {
            if matches!(snapshot.state, TcpState::Established | TcpState::CloseWait) {
                (unsent, is_shut_down) = (snapshot.send_queue.split_off(snapshot.sent), false);
            }
        };
        match self.ports[port]
            .engine
            .hand_back(id, entry.shadow()?, IfNoRoute::Refuse, keep_unsent)
        {
            Ok(()) => {}
            // The policy has nothing against its staying, if it still can.
            Err(error) if cause.is_none() => {
                if error.severity == Severity::Lost {
                    self.fail(socket, Errno::CONNABORTED);
                }
                return Err(Error::because(Errno::BUSY, error.to_string()));
            }
            Err(error) if error.severity != Severity::Lost && cause != Some(Cause::Unreadable) => {
                return self.await_route(socket);
            }
            Err(_) => return Err(Errno::CONNABORTED.into()),
        }
        entry.outbox.release_buffers(&mut self.ports[port]);
        self.backlog += unsent.len();
        entry.outbox.backlog = unsent
            .into_iter()
            .chain(entry.outbox.backlog.drain(..))
            .collect();
        let mut on_kernel = OnKernel::new(port, key, self.now);
        on_kernel.is_shut_down = is_shut_down;
        self.run_on_kernel(socket, on_kernel, reason.clone())
    }

    /// Moves an established connection from its kernel socket to its ring.
    pub(crate) fn adopt(
        &mut self,
        socket: SocketId,
        index: usize,
        key: RouteKey,
    ) -> Result<(), Reason> {
        let (entry, port) = (
            &mut self.sockets[socket.index as usize],
            &mut self.ports[index],
        );
        let shadow = entry.shadow().map_err(|_| Reason::Closed)?;
        let admitted = Admitted::new(&self.host, shadow, entry.request(shadow, port, key))?;
        let route =
            route_on_link(&self.host, &admitted.request().key).map_err(Reason::into_transient)?;
        if route.interface != port.engine.link().index {
            return Err(Reason::RouteMoved);
        }
        let adoption = Adoption {
            path: port.engine.path(&route, &entry.settings.path)?,
            // What a group sends is its caller's memory, of which the keeper has no copy.
            takeover: false,
            max_mss: None,
        };
        let adopted = (port.engine.adopt(shadow, entry.opening(admitted), adoption))
            .inspect_err(|_| entry.settings.apply_to_kernel(shadow))
            .map_err(Reason::into_transient)?;
        self.kernel.remove(socket, shadow);
        let (outbox, id) = (&mut entry.outbox, adopted.id);
        let under_way = (outbox.backlog.len() + adopted.unacknowledged) as u64;
        // While it was released, the caller wrote to the socket itself.
        outbox.taken = outbox.taken.max(under_way);
        outbox.acked = outbox.taken - under_way;
        outbox.restart_count();
        port.report_acknowledgments(self.now, id);
        port.engine.stack_mut().flush(self.now);
        entry.state = State::Connected(Connection {
            port: index,
            id,
            key,
            listener: None,
        });
        entry.queue(&mut self.ready);
        Ok(())
    }
}

/// The kernel socket that shows who owns a socket. An accepted connection may have none, but its
/// listener has the same owner.
fn owner(sockets: &slab::Slab<Entry>, socket: SocketId) -> Result<Shadow<'_>, Errno> {
    let entry = &sockets[socket.index as usize];
    match entry.state {
        State::Connected(Connection {
            listener: Some(listener),
            ..
        }) => sockets[listener.index as usize].shadow(),
        _ => entry.shadow(),
    }
}

impl Entry {
    fn request(&self, shadow: Shadow<'_>, port: &crate::port::Port, mut key: RouteKey) -> Request {
        key.uid = rustix::fs::fstat(shadow).ok().map(|stat| stat.st_uid);
        key.tos = self.settings.path.traffic_class;
        let (interface, carrier) = (port.engine.link().index, port.interface.carrier());
        let mut request = Request::new(shadow, key, interface, Direction::Both, carrier);
        request.priority = self.settings.priority;
        request
    }
}
