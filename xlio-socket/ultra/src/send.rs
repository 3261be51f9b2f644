//! Sending: all of a message or none of it.

use std::io::IoSlice;
use std::ops::RangeBounds;
use std::ptr::NonNull;

use xlio_engine::extensions::errno;
use xlio_netstack::{Instant, Readiness, Stack, TcpError, TcpId, TcpStack};
use xlio_ring::Ring;

use crate::entry::{self, Entry, State};
use crate::outbox::{Loan, Outbox, total};
use crate::port::Port;
use crate::settings::MAX_SEND;
use crate::{Errno, Error, EventKind, Group, RecvBuf, Refused, SendBuf, SocketId};

/// A connection that has agreed to take a message.
struct Sending<'a> {
    outbox: &'a mut Outbox,
    port: &'a mut Port,
    id: TcpId,
    now: Instant,
}

impl Sending<'_> {
    /// Says how many bytes went to the backlog.
    #[inline]
    fn copy(self, data: &[IoSlice<'_>], len: usize) -> usize {
        self.outbox.taken += len as u64;
        let mut sent = (self
            .port
            .engine
            .stack_mut()
            .tcp_send(self.now, self.id, data, true))
        .unwrap_or(0);
        if sent < len {
            for slice in data {
                self.outbox.backlog.extend(slice.iter().skip(sent));
                sent = sent.saturating_sub(slice.len());
            }
        }
        self.outbox.backlog.len()
    }

    /// # Safety
    /// The pieces stay valid and unchanged until the loan that is made last has ended.
    #[inline]
    unsafe fn lend(&mut self, pieces: &[IoSlice<'_>], key: u32) -> Result<(), Errno> {
        let (loans, stack) = (&mut self.outbox.loans, self.port.engine.stack_mut());
        let (first, mut end) = (loans.len(), self.outbox.taken);
        for piece in pieces {
            let pool = stack.ring_mut().pool_mut();
            // SAFETY: passed on to the caller.
            let Some(buf) = (unsafe { pool.borrow(NonNull::from(&**piece), key) }) else {
                let made = loans.drain(first..).filter_map(|loan| loan.buf);
                made.for_each(|buf| pool.release(buf));
                return Err(Errno::NOMEM);
            };
            end += piece.len() as u64;
            let (buf, then) = (Some(buf), None);
            loans.push_back(Loan { buf, end, then });
        }
        self.outbox.taken = end;
        for buf in loans.range(first..).filter_map(|loan| loan.buf.as_ref()) {
            let _ = stack.tcp_send_span(self.now, self.id, buf.span(), true);
        }
        Ok(())
    }
}

impl Entry {
    /// Keeps the error that the stack reports only once.
    pub(crate) fn note(&mut self, error: TcpError) {
        if !matches!(error, TcpError::WouldBlock) {
            self.error.get_or_insert(errno(error));
        }
    }
}

impl Group {
    #[inline]
    fn begin_send(
        &mut self,
        socket: SocketId,
        len: usize,
        copied: usize,
    ) -> Result<Sending<'_>, Errno> {
        let entry = entry::find(&mut self.sockets, socket)?;
        let connection = match entry.state {
            _ if entry.closing => return Err(Errno::PIPE),
            State::Connected(connection) if entry.told.established => connection,
            State::Connected(_) | State::Resolving { .. } => {
                return Err(entry.error.unwrap_or(Errno::AGAIN));
            }
            _ => return Err(entry.error.unwrap_or(Errno::PIPE)),
        };
        let (port, id) = (&mut self.ports[connection.port], connection.id);
        if port
            .engine
            .stack()
            .tcp_readiness(id)
            .contains(Readiness::FINISHED)
        {
            (port.engine.stack_mut().tcp(id).take_error()).inspect(|&error| entry.note(error));
            entry.queue(&mut self.ready);
            return Err(entry.error.unwrap_or(Errno::PIPE));
        }
        if len > MAX_SEND || copied > self.options.memory_limit {
            return Err(Errno::MSGSIZE);
        }
        let limit = entry.settings.send_limit;
        let crowded = self.backlog + copied > self.options.memory_limit;
        if crowded || !entry.outbox.has_room(port, len, limit) {
            entry.outbox.look(port, self.now, id);
            if crowded || !entry.outbox.has_room(port, len, limit) {
                entry.outbox.refused = Some((len, copied));
                entry.wait(&mut self.waiting);
                // This also lets go of a partial segment, which the caller cannot complete.
                port.report_acknowledgments(self.now, id);
                return Err(Errno::NOMEM);
            }
        }
        if !std::mem::replace(&mut entry.dirty, true) {
            self.dirty.push(socket);
        }
        Ok(Sending {
            outbox: &mut entry.outbox,
            port,
            id,
            now: self.now,
        })
    }

    #[inline]
    fn finally(&mut self, socket: SocketId, then: EventKind) {
        self.sockets[socket.index as usize].outbox.finally(then);
    }

    /// Has the next poll look at a socket for which the stack may raise no event.
    fn revisit(&mut self, socket: SocketId) {
        if let Ok(entry) = entry::find(&mut self.sockets, socket) {
            entry.wait(&mut self.waiting);
        }
    }

    /// Queues a copy of `data`, which is the fastest way for a few hundred bytes.
    ///
    /// Like every send it takes all or nothing, and a last partial segment waits for a
    /// [flush](Self::flush). `EAGAIN` means that the socket is still connecting. `ENOMEM` means that
    /// too much is unacknowledged: try again after [`Writable`](EventKind::Writable).
    #[inline]
    pub fn send_inline(&mut self, socket: SocketId, data: &[IoSlice<'_>]) -> Result<(), Error> {
        self.review_if_due();
        let len = total(data);
        match self.begin_send(socket, len, len) {
            Ok(sending) => self.backlog += sending.copy(data, len),
            Err(errno) => self.send_on_kernel(socket, data, errno)?,
        }
        Ok(())
    }

    /// Queues a range of `data` where it lies. The buffer comes back in [`Sent`](EventKind::Sent).
    pub fn send(
        &mut self,
        socket: SocketId,
        data: SendBuf,
        range: impl RangeBounds<usize>,
    ) -> Result<(), Refused<SendBuf>> {
        self.review_if_due();
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        let lent = data
            .get(range)
            .ok_or(Errno::INVAL.into())
            .and_then(|bytes| {
                if bytes.is_empty() {
                    self.revisit(socket);
                }
                let pieces = [IoSlice::new(bytes)];
                match self.begin_send(socket, bytes.len(), 0) {
                    Ok(mut sending) => {
                        let key = sending.port.key_of(&data.region)?;
                        // SAFETY: the loan keeps `data`, which nothing else can reach.
                        Ok(unsafe { sending.lend(&pieces, key) }?)
                    }
                    Err(errno) => Ok(self.send_on_kernel(socket, &pieces, errno)?),
                }
            });
        match lent {
            Ok(()) => self.finally(socket, EventKind::Sent(data)),
            Err(error) => return Err(Refused { error, value: data }),
        }
        Ok(())
    }

    /// Queues bytes that this group received, without a copy if they leave by the same interface.
    pub fn forward(&mut self, socket: SocketId, data: RecvBuf) -> Result<(), Refused<RecvBuf>> {
        self.review_if_due();
        let span = match entry::find(&mut self.sockets, socket).map(|entry| &entry.state) {
            Ok(State::Connected(connection)) => data.span_in(&self.home, connection.port),
            _ => None,
        };
        let sent = match span {
            Some(span) => self
                .begin_send(socket, span.len(), 0)
                .map_err(Error::from)
                .map(|sending| {
                    sending.outbox.taken += span.len() as u64;
                    let _ = sending.port.engine.stack_mut().tcp_send_span(
                        sending.now,
                        sending.id,
                        span,
                        true,
                    );
                }),
            None => self.send_inline(socket, &[IoSlice::new(&data)]),
        };
        sent.map_err(|error| Refused { error, value: data })
    }

    /// Queues memory that the group does not own. [`Completed`](EventKind::Completed) brings `tag`.
    ///
    /// `key` is from [`register`](Self::register), or the `lkey` of a region in the socket's
    /// [protection domain](Self::protection_domain).
    ///
    /// # Safety
    /// The bytes stay valid and unchanged until this send or a later one completes, the socket
    /// is terminated, or the group is dropped.
    pub unsafe fn send_raw(
        &mut self,
        socket: SocketId,
        data: &[IoSlice<'_>],
        key: u32,
        tag: Option<u64>,
    ) -> Result<(), Error> {
        self.review_if_due();
        let len = total(data);
        match self.begin_send(socket, len, 0) {
            // SAFETY: passed on to the caller.
            Ok(mut sending) => unsafe { sending.lend(data, key) }?,
            Err(errno) => self.send_on_kernel(socket, data, errno)?,
        }
        if let Some(tag) = tag {
            self.finally(socket, EventKind::Completed(tag));
        }
        if len == 0 {
            self.revisit(socket);
        }
        Ok(())
    }

    /// Lets go of a partial segment, and says which port has it.
    #[inline]
    fn push(&mut self, socket: SocketId) -> Option<usize> {
        let entry = entry::find(&mut self.sockets, socket).ok()?;
        let State::Connected(connection) = entry.state else {
            self.write_to_kernel(socket);
            return None;
        };
        let stack = self.ports[connection.port].engine.stack_mut();
        if !entry.closing
            && let Err(error) = stack.tcp_send(self.now, connection.id, &[], false)
        {
            entry.note(error);
            entry.queue(&mut self.ready);
        }
        Some(connection.port)
    }

    /// Sends what a socket has queued, as far as TCP's windows allow.
    #[inline]
    pub fn flush(&mut self, socket: SocketId) {
        self.read_clock();
        if let Some(port) = self.push(socket) {
            self.ports[port].engine.stack_mut().flush(self.now);
        }
    }

    /// Sends what all sockets have queued, in one batch for each ring.
    #[inline]
    pub fn flush_all(&mut self) {
        self.read_clock();
        let mut dirty = std::mem::take(&mut self.dirty);
        for socket in dirty.drain(..) {
            self.push(socket);
            if let Ok(entry) = entry::find(&mut self.sockets, socket) {
                entry.dirty = false;
            }
        }
        self.dirty = dirty;
        (self.ports.iter_mut()).for_each(|port| port.engine.stack_mut().flush(self.now));
    }
}
