//! [`TcpOpen`].

use std::net::SocketAddr;

use xlio_ring::Ring;

use super::NetStack;
use crate::tcp::Owner;
use crate::wire::FlowKey;
use crate::{Instant, ListenerId, OpenError, Path, TcpId, TcpOpen, TcpOptions};

/// Whether one host could be at that end of a connection.
fn is_endpoint(address: SocketAddr) -> bool {
    address.port() != 0 && !address.ip().is_unspecified() && !address.ip().is_multicast()
}

impl<R: Ring> NetStack<R> {
    /// Has a listener drop, without an answer, the SYN of each peer that `allows` refuses. The stack has
    /// no routing table, so this is how its caller says that a peer has no route.
    pub fn tcp_filter_peers(
        &mut self,
        listener: ListenerId,
        allows: impl Fn(SocketAddr) -> bool + Send + Sync + 'static,
    ) {
        self.listeners.set_filter(listener.0, Box::new(allows));
    }
}

impl<R: Ring> TcpOpen for NetStack<R> {
    fn tcp_connect(
        &mut self,
        now: Instant,
        local: SocketAddr,
        remote: SocketAddr,
        path: Path,
        options: &TcpOptions,
        token: u64,
    ) -> Result<TcpId, OpenError> {
        self.env.advance(now);
        let flow =
            FlowKey::new(local, remote).filter(|_| is_endpoint(local) && is_endpoint(remote));
        let connection = self.connections.insert(
            &mut self.env,
            flow.ok_or(OpenError::Invalid)?,
            &path,
            options,
        )?;
        connection.token = token;
        connection.connect(&mut self.env, options.ecn);
        Ok(TcpId(connection.key))
    }

    fn tcp_listen(
        &mut self,
        local: SocketAddr,
        backlog: u32,
        path: Path,
        options: &TcpOptions,
        token: u64,
    ) -> Result<ListenerId, OpenError> {
        let flow = FlowKey::bound(local, None)
            .filter(|_| is_endpoint(local))
            .ok_or(OpenError::Invalid)?;
        self.listeners
            .insert(&self.env, flow, backlog, path, options, token)
            .map(ListenerId)
    }

    fn tcp_accept(&mut self, listener: ListenerId, token: u64) -> Option<(TcpId, SocketAddr)> {
        let connection = self
            .connections
            .slab
            .get_mut(self.listeners.accept(listener.0)?)?;
        (connection.owner, connection.token) = (Owner::Caller, token);
        Some((TcpId(connection.key), connection.flow.remote()))
    }

    fn tcp_unlisten(&mut self, now: Instant, listener: ListenerId) {
        self.env.advance(now);
        self.listeners
            .remove(&mut self.env, &mut self.connections, listener.0);
        self.forget_stale_events();
    }
}
