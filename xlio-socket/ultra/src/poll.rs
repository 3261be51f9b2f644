//! Polling, and telling the caller what has happened.

use std::io::IoSlice;

use xlio_netstack::{Readiness, Stack, TcpStack};
use xlio_ring::Ring;

use crate::entry::{self, Connection, State};
use crate::home::Note;
use crate::{Errno, Event, EventKind, Group, RecvBuf, SocketId};

impl Group {
    /// Receives, runs timers and sends. Never blocks. Take the events afterwards.
    #[inline]
    pub fn poll(&mut self) {
        self.read_clock();
        self.read_notes();
        for port in &mut self.ports {
            port.engine.stack_mut().poll(self.now);
        }
        self.gather();
        if self.now >= self.kernel.due {
            self.poll_kernel();
        }
        if self.now >= self.timers.due {
            self.run_timers();
        }
        for socket in self.waiting.drain(..) {
            if let Ok(entry) = entry::find(&mut self.sockets, socket) {
                entry.waiting = false;
                entry.queue(&mut self.ready);
            }
        }
    }

    /// Lists the sockets for which a stack has news.
    #[inline]
    pub(crate) fn gather(&mut self) {
        for port in &mut self.ports {
            while let Some(event) = port.engine.stack_mut().next_event() {
                if event.what.contains(xlio_netstack::Readiness::ICMP) {
                    port.engine.judge_icmp();
                }
                if let Some(entry) = self.sockets.get_mut(event.token as usize) {
                    entry.queue(&mut self.ready);
                }
            }
        }
    }

    #[inline]
    pub(crate) fn read_notes(&mut self) {
        self.home.collect(&mut self.notes);
        let mut notes = std::mem::take(&mut self.notes);
        for note in notes.drain(..) {
            match note {
                Note::Released { port, socket, buf } => {
                    let pool = self.ports[port].engine.ring_mut().pool_mut();
                    let size = pool.footprint(&buf);
                    pool.release(buf);
                    self.held -= size;
                    if self.held == 0 && self.has_only_released() {
                        self.tick_at_next_poll();
                    }
                    if let Ok(entry) = entry::find(&mut self.sockets, socket) {
                        entry.held -= size;
                    }
                    for socket in self.throttled.drain(..) {
                        if let Ok(entry) = entry::find(&mut self.sockets, socket) {
                            entry.throttled = false;
                            entry.queue(&mut self.ready);
                        }
                    }
                }
                Note::Reclaimed { port, flow } => {
                    let _ = self.ports[port].engine.ring_mut().exclude(&flow, false);
                }
                Note::Abandoned(connection) => self.abort_detached(&connection),
            }
        }
        self.notes = notes;
    }

    /// The next event of the last poll. Those of one socket come in the order of [`EventKind`]'s
    /// meaning: the start, the data, the end, and `Terminated` last.
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        if !self.ready.is_empty() {
            // Taking an event can send an acknowledgment, or more of a backlog.
            self.review_if_due();
        }
        loop {
            let socket = *self.ready.front()?;
            if let Ok(entry) = entry::find(&mut self.sockets, socket) {
                let token = entry.token;
                if let Some(kind) = self.examine(socket) {
                    return Some(Event {
                        socket,
                        token,
                        kind,
                    });
                }
                self.sockets[socket.index as usize].ready = false;
            }
            self.ready.pop_front();
        }
    }

    #[inline]
    fn examine(&mut self, socket: SocketId) -> Option<EventKind> {
        let index = socket.index as usize;
        if matches!(self.sockets[index].state, State::Resolving { .. })
            && !self.sockets[index].waiting
        {
            self.resolve(socket);
        }
        let entry = &mut self.sockets[index];
        match entry.state {
            State::Connected(connection) => self.examine_connection(socket, &connection),
            State::OnKernel(on_kernel) => self.examine_on_kernel(socket, on_kernel.port),
            State::Listening(_) => self.accept(socket).map(EventKind::Accepted),
            State::KernelListening(ref mut unannounced) => (unannounced.pop_front())
                .or_else(|| self.accept_from_kernel(socket))
                .map(EventKind::Accepted),
            _ if entry.closing => {
                self.forget(socket);
                Some(EventKind::Terminated)
            }
            _ => {
                let errno = entry.error.filter(|_| !entry.told.failed)?;
                entry.told.failed = true;
                Some(EventKind::Failed(errno))
            }
        }
    }

    #[inline]
    fn examine_connection(
        &mut self,
        socket: SocketId,
        connection: &Connection,
    ) -> Option<EventKind> {
        let entry = &mut self.sockets[socket.index as usize];
        let (stack, id) = (
            self.ports[connection.port].engine.stack_mut(),
            connection.id,
        );
        let readiness = stack.tcp_readiness(id);
        let finished = readiness.contains(Readiness::FINISHED);
        if !entry.closing {
            if !entry.told.established && !finished {
                entry.told.established = !readiness.is_empty();
                return entry.told.established.then_some(EventKind::Established);
            }
            if readiness.contains(Readiness::READABLE) && !entry.told.closed {
                let limit = self.options.memory_limit;
                if entry.held >= limit / 4 || self.held >= limit / 2 {
                    if !std::mem::replace(&mut entry.throttled, true) {
                        self.throttled.push(socket);
                    }
                    // What it has received comes before its failure.
                    if finished {
                        return None;
                    }
                } else if let Some(kind) = self.receive(socket, connection) {
                    return Some(kind);
                }
            }
            if let Some(kind) = self.failure(socket, connection, readiness) {
                return Some(kind);
            }
        }
        if let Some(kind) = self.complete(socket, connection, finished) {
            return Some(kind);
        }
        let entry = &self.sockets[socket.index as usize];
        if entry.closing && finished && entry.outbox.loans.is_empty() {
            self.forget(socket);
            return Some(EventKind::Terminated);
        }
        let pressed = entry.outbox.refused.is_some() || !entry.outbox.backlog.is_empty();
        (pressed && !finished).then(|| self.relieve(socket, connection))?
    }

    #[inline]
    fn receive(&mut self, socket: SocketId, connection: &Connection) -> Option<EventKind> {
        let entry = &mut self.sockets[socket.index as usize];
        let stack = self.ports[connection.port].engine.stack_mut();
        match stack.tcp_recv_buf(self.now, connection.id) {
            Ok(Some(buf)) => {
                let pool = stack.ring().pool();
                let size = pool.footprint(&buf);
                entry.held += size;
                self.held += size;
                let data = RecvBuf::new(pool, buf, connection.port, socket, &self.home);
                Some(EventKind::Received(data))
            }
            Ok(None) => {
                entry.told.closed = true;
                entry.error.is_none().then_some(EventKind::Closed)
            }
            Err(error) => {
                entry.note(error);
                None
            }
        }
    }

    #[inline]
    fn failure(
        &mut self,
        socket: SocketId,
        connection: &Connection,
        readiness: Readiness,
    ) -> Option<EventKind> {
        if readiness.contains(Readiness::URGENT) && !readiness.contains(Readiness::FINISHED) {
            // The stack leaves urgent data to the kernel, which cannot have this connection.
            self.fail(socket, Errno::CONNABORTED);
        }
        let entry = &mut self.sockets[socket.index as usize];
        if readiness.contains(Readiness::ERROR) {
            let stack = self.ports[connection.port].engine.stack_mut();
            (stack.tcp(connection.id).take_error()).inspect(|&error| entry.note(error));
        }
        let errno = entry.error.filter(|_| !entry.told.failed)?;
        entry.told.failed = true;
        Some(EventKind::Failed(errno))
    }

    /// Ends the loans that the stack and the device have let go of.
    #[inline]
    fn complete(
        &mut self,
        socket: SocketId,
        connection: &Connection,
        finished: bool,
    ) -> Option<EventKind> {
        let entry = &mut self.sockets[socket.index as usize];
        let port = &mut self.ports[connection.port];
        loop {
            let loan = entry.outbox.loans.front()?;
            let end = loan.end;
            let pool = port.engine.ring().pool();
            let free = port.failed || loan.buf.as_ref().is_none_or(|buf| pool.is_sole(buf));
            if end > entry.outbox.acked && !finished {
                entry.outbox.look(port, self.now, connection.id);
            }
            let done = finished || end <= entry.outbox.acked;
            if !(done && free) {
                // The stack does not report the device's completions.
                if done {
                    entry.wait(&mut self.waiting);
                }
                return None;
            }
            let loan = entry.outbox.loans.pop_front()?;
            if let Some(buf) = loan.buf {
                port.engine.ring_mut().pool_mut().release(buf);
            }
            if loan.then.is_some() {
                return loan.then;
            }
        }
    }

    /// Moves on a sender that ran out of room.
    #[cold]
    fn relieve(&mut self, socket: SocketId, connection: &Connection) -> Option<EventKind> {
        let entry = &mut self.sockets[socket.index as usize];
        let (port, id) = (&mut self.ports[connection.port], connection.id);
        let outbox = &mut entry.outbox;
        if !outbox.backlog.is_empty() {
            let (first, second) = outbox.backlog.as_slices();
            let sent = port.engine.stack_mut().tcp_send(
                self.now,
                id,
                &[first, second].map(IoSlice::new),
                false,
            );
            self.backlog -= outbox.backlog.drain(..sent.unwrap_or(0)).len();
            if outbox.backlog.is_empty() {
                outbox.backlog.shrink_to_fit();
                if entry.closing {
                    connection.close(port, self.now, false);
                }
            }
        }
        outbox.look(port, self.now, id);
        outbox.refused.take_if(|_| entry.closing);
        let (limit, (len, copied)) = (entry.settings.send_limit, outbox.refused?);
        if !outbox.has_room(port, len.max(limit / 2), limit) {
            return None;
        }
        if self.backlog + copied > self.options.memory_limit {
            entry.wait(&mut self.waiting);
            return None;
        }
        outbox.refused = None;
        Some(EventKind::Writable)
    }
}
