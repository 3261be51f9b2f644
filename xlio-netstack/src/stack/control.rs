//! The calls on one socket that move no data: what Linux has in `setsockopt`, `shutdown` and `close`.

use std::net::{Shutdown, SocketAddr};
use std::sync::atomic::AtomicU32;

use xlio_ring::{Ring, Span};

use super::NetStack;
use super::tcp::held_mut;
use crate::tcp::{Connection, Owner};
use crate::wire::FlowKey;
use crate::{Instant, OpenError, Path, TcpError, TcpId, TcpOptions, UdpId};

/// One connection of a stack, from [`NetStack::tcp`]. With a stale id its calls do nothing.
pub struct TcpControl<'a, R: Ring> {
    stack: &'a mut NetStack<R>,
    id: TcpId,
}

/// One UDP receive queue of a stack, from [`NetStack::udp`]. With a stale id its calls do nothing.
pub struct UdpControl<'a, R: Ring> {
    stack: &'a mut NetStack<R>,
    id: UdpId,
}

impl<R: Ring> NetStack<R> {
    /// A connection, to set its options and path, or to end it.
    #[inline]
    pub fn tcp(&mut self, id: TcpId) -> TcpControl<'_, R> {
        TcpControl { stack: self, id }
    }

    /// A UDP receive queue, to bind, size or remove it.
    #[inline]
    pub fn udp(&mut self, id: UdpId) -> UdpControl<'_, R> {
        UdpControl { stack: self, id }
    }
}

impl<R: Ring> TcpControl<'_, R> {
    /// Applies new options. Lifting Nagle or the cork sends what they held back.
    pub fn set_options(self, now: Instant, options: &TcpOptions) {
        if let Ok((connection, env)) = self.stack.enter(now, self.id) {
            connection.set_options(env, options);
        }
    }

    /// The first hop that its frames take.
    pub fn path(self) -> Option<Path> {
        self.stack.held(self.id).map(Connection::path)
    }

    /// Follows a change of route, neighbour or MTU.
    pub fn set_path(self, now: Instant, path: Path) {
        let Self { stack, id } = self;
        if let Ok((connection, env)) = stack.enter(now, id) {
            let was_blocked = connection.path().blocked;
            connection.set_path(env, &path);
            if was_blocked != path.blocked {
                stack
                    .connections
                    .set_reachable(&stack.env, id.0, was_blocked);
            }
        }
    }

    /// Keeps RCV.NXT in `word`, never behind what it has acknowledged. Another stack can then receive
    /// from there on while this one's process is stopped.
    pub fn publish_rcv_nxt(self, word: &'static AtomicU32) {
        if let Some(connection) = held_mut(&mut self.stack.connections, self.id.0) {
            connection.publish_rcv_nxt(word);
        }
    }

    /// Returns and clears the pending error, like `SO_ERROR`.
    pub fn take_error(self) -> Option<TcpError> {
        held_mut(&mut self.stack.connections, self.id.0)?.take_error()
    }

    /// Ends a record at the last byte queued, like `MSG_EOR`: later bytes go in other segments.
    pub fn end_record(self) {
        if let Some(connection) = held_mut(&mut self.stack.connections, self.id.0) {
            connection.end_record(&mut self.stack.env);
        }
    }

    /// Names the received bytes from `offset` on that lie together, and leaves them unread. Empty
    /// at the end of the queue. Seeking forwards takes constant time.
    #[inline]
    pub fn peek_span(self, offset: u32) -> Span {
        held_mut(&mut self.stack.connections, self.id.0).map_or(Span::default(), |connection| {
            connection.peek_span(&self.stack.env, offset)
        })
    }

    /// Reads and throws away up to `len` bytes.
    #[inline]
    pub fn discard(self, now: Instant, len: u32) {
        if let Ok((connection, env)) = self.stack.enter(now, self.id) {
            connection.discard(env, len);
        }
    }

    /// Ends one direction or both.
    pub fn shutdown(self, now: Instant, how: Shutdown) -> Result<(), TcpError> {
        let (connection, env) = self.stack.enter(now, self.id)?;
        connection.shutdown(env, how)
    }

    /// The program has let go: resets if `abort` or if data is unread, else sends the rest and a FIN.
    /// [`FINISHED`](crate::Readiness::FINISHED) follows within a bounded time.
    pub fn close(self, now: Instant, abort: bool) {
        if let Ok((connection, env)) = self.stack.enter(now, self.id) {
            connection.close(env, abort);
        }
    }

    /// Like [`close`](Self::close), but ends the id at once. The stack finishes the close,
    /// sits out TIME-WAIT and then forgets the connection.
    pub fn release(self, now: Instant, abort: bool) {
        let Self { stack, id } = self;
        if let Ok((connection, env)) = stack.enter(now, id) {
            connection.owner = Owner::Released;
            connection.close(env, abort);
            stack.connections.reap(&mut stack.env, id.0);
            stack.forget_stale_events();
        }
    }

    /// Forgets a connection and its pending events, silently. An id stays valid, whatever
    /// the state, until this call or [`release`](Self::release).
    pub fn remove(self) {
        let Self { stack, id } = self;
        if stack.held(id).is_some() {
            stack.connections.remove(&mut stack.env, id.0);
            stack.forget_stale_events();
        }
    }
}

impl<R: Ring> UdpControl<'_, R> {
    /// Adds an address to hear, from `remote` or from anyone. A queue may have several.
    ///
    /// A unicast datagram goes to the closest match; a multicast or broadcast one goes to all.
    pub fn bind(self, local: SocketAddr, remote: Option<SocketAddr>) -> Result<(), OpenError> {
        let flow = FlowKey::bound(local, remote).ok_or(OpenError::Invalid)?;
        self.stack.receivers.bind(&self.stack.env, self.id.0, flow)
    }

    /// Removes an address. Queued datagrams stay.
    pub fn unbind(self, local: SocketAddr, remote: Option<SocketAddr>) {
        if let Some(flow) = FlowKey::bound(local, remote) {
            self.stack
                .receivers
                .unbind(&self.stack.env, self.id.0, flow);
        }
    }

    /// Changes the queue's limit.
    pub fn set_buffer(self, buffer: u32) {
        self.stack.receivers.set_limit(self.id.0, buffer);
    }

    /// Drops the queue, its addresses and its pending events.
    pub fn remove(self) {
        self.stack.receivers.remove(&mut self.stack.env, self.id.0);
        self.stack.forget_stale_events();
    }
}
