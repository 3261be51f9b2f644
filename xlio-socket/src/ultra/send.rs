//! Sending: all of a message or none of it.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::ops::RangeBounds;
use std::ptr::NonNull;

use xlio_netstack::{Instant, Readiness, Stack, TcpError, TcpId, TcpStack};
use xlio_ring::{Buf, Ring, Span};

use super::entry::{self, Entry, State};
use super::port::Port;
use super::{Error, EventKind, Group, RecvBuf, Refused, SendBuf, SocketId};
use crate::{Errno, clock};

/// The most that one send takes. The stack's own limit is out of the way at twice this.
pub(super) const MAX_SEND: usize = 512 << 20;
/// The most pieces of the caller's memory that one socket has under way.
const MAX_LOANS: usize = 1 << 16;
/// A device that has not sent a frame by then never will.
const DEVICE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);

/// What a socket has taken and the peer has yet to acknowledge.
#[derive(Default)]
pub(super) struct Outbox {
    /// Bytes taken, counted as the stack counts acknowledged ones.
    pub(super) taken: u64,
    /// The stack's count at the last look.
    pub(super) acked: u64,
    pub(super) loans: VecDeque<Loan>,
    /// The end of an inline send for which the pool had no room.
    pub(super) backlog: VecDeque<u8>,
    /// A send that was refused, so the caller is to hear when it would fit: its length, and how
    /// much of it would be copied.
    pub(super) refused: Option<(usize, usize)>,
}

/// A piece of the caller's memory.
pub(super) struct Loan {
    /// `None` once the connection has moved to another group or to the kernel, which copied the bytes.
    pub(super) buf: Option<Buf>,
    /// Of the stream, as in [`Outbox::taken`].
    pub(super) end: u64,
    pub(super) then: Option<EventKind>,
}

impl Outbox {
    pub(super) fn look(&mut self, port: &Port, now: Instant, id: TcpId) {
        self.acked = (port.stack.tcp_info(now, id)).map_or(self.acked, |info| info.bytes_acked);
    }

    /// Counts from the first unacknowledged byte, as a stack does that imports the connection.
    pub(super) fn restart_count(&mut self) {
        let acked = std::mem::take(&mut self.acked);
        self.taken -= acked;
        (self.loans.iter_mut()).for_each(|loan| loan.end = loan.end.saturating_sub(acked));
    }

    /// After the connection has left the stack with a copy of its bytes.
    pub(super) fn release_buffers(&mut self, port: &mut Port) {
        let deadline = clock::after(clock::now(), DEVICE_TIMEOUT);
        for buf in self.loans.iter_mut().filter_map(|loan| loan.buf.take()) {
            // Its loan will end elsewhere, so our device must be done with it by then.
            while !port.stack.ring().pool().is_sole(&buf) && clock::now() < deadline {
                port.stack.poll(clock::now());
            }
            port.stack.ring_mut().pool_mut().release(buf);
        }
    }

    /// Raises `then` when all that was taken so far is acknowledged.
    #[inline]
    fn finally(&mut self, then: EventKind) {
        match self.loans.back_mut() {
            Some(last) if last.then.is_none() && last.end == self.taken => last.then = Some(then),
            _ => self.loans.push_back(Loan {
                buf: None,
                end: self.taken,
                then: Some(then),
            }),
        }
    }

    /// Any one message fits while nothing is under way.
    #[inline]
    pub(super) fn has_room(&self, port: &Port, len: usize, limit: usize) -> bool {
        let queued = (self.taken - self.acked) as usize;
        self.backlog.is_empty()
            && (queued == 0
                || (queued + len <= limit
                    && self.loans.len() < MAX_LOANS
                    && !port.stack.ring().pool().is_low()))
    }
}

impl Port {
    pub(super) fn report_acknowledgments(&mut self, now: Instant, id: TcpId) {
        let _ = self.stack.tcp_send_span(now, id, Span::default(), false);
    }
}

/// A connection that has agreed to take a message.
struct Admitted<'a> {
    outbox: &'a mut Outbox,
    port: &'a mut Port,
    id: TcpId,
    now: Instant,
}

impl Admitted<'_> {
    /// Says how many bytes went to the backlog.
    #[inline]
    fn copy(self, data: &[IoSlice<'_>], len: usize) -> usize {
        self.outbox.taken += len as u64;
        let mut sent = (self.port.stack.tcp_send(self.now, self.id, data, true)).unwrap_or(0);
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
        let (loans, stack) = (&mut self.outbox.loans, &mut self.port.stack);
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
    pub(super) fn note(&mut self, error: TcpError) {
        if !matches!(error, TcpError::WouldBlock) {
            self.error.get_or_insert(crate::stream::errno(error));
        }
    }
}

pub(super) fn total(data: &[IoSlice<'_>]) -> usize {
    (data.iter()).fold(0, |sum, slice| sum.saturating_add(slice.len()))
}

impl Group {
    #[inline]
    fn admit(
        &mut self,
        socket: SocketId,
        len: usize,
        copied: usize,
    ) -> Result<Admitted<'_>, Errno> {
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
        if port.stack.tcp_readiness(id).contains(Readiness::FINISHED) {
            (port.stack.tcp(id).take_error()).inspect(|&error| entry.note(error));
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
        Ok(Admitted {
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
        let len = total(data);
        match self.admit(socket, len, len) {
            Ok(admitted) => self.backlog += admitted.copy(data, len),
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
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        let lent = data
            .get(range)
            .ok_or(Errno::INVAL.into())
            .and_then(|bytes| {
                if bytes.is_empty() {
                    self.revisit(socket);
                }
                let pieces = [IoSlice::new(bytes)];
                match self.admit(socket, bytes.len(), 0) {
                    Ok(mut admitted) => {
                        let key = admitted.port.key_of(&data.region)?;
                        // SAFETY: the loan keeps `data`, which nothing else can reach.
                        Ok(unsafe { admitted.lend(&pieces, key) }?)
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
        let span = match entry::find(&mut self.sockets, socket).map(|entry| &entry.state) {
            Ok(State::Connected(connection)) => data.span_in(&self.home, connection.port),
            _ => None,
        };
        let sent = match span {
            Some(span) => self
                .admit(socket, span.len(), 0)
                .map_err(Error::from)
                .map(|admitted| {
                    admitted.outbox.taken += span.len() as u64;
                    let _ =
                        (admitted.port.stack).tcp_send_span(admitted.now, admitted.id, span, true);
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
        let len = total(data);
        match self.admit(socket, len, 0) {
            // SAFETY: passed on to the caller.
            Ok(mut admitted) => unsafe { admitted.lend(data, key) }?,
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
        let stack = &mut self.ports[connection.port].stack;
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
        self.now = clock::now();
        if let Some(port) = self.push(socket) {
            self.ports[port].stack.flush(self.now);
        }
    }

    /// Sends what all sockets have queued, in one batch for each ring.
    #[inline]
    pub fn flush_all(&mut self) {
        self.now = clock::now();
        let mut dirty = std::mem::take(&mut self.dirty);
        for socket in dirty.drain(..) {
            self.push(socket);
            if let Ok(entry) = entry::find(&mut self.sockets, socket) {
                entry.dirty = false;
            }
        }
        self.dirty = dirty;
        (self.ports.iter_mut()).for_each(|port| port.stack.flush(self.now));
    }
}
