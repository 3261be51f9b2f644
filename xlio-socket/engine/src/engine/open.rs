//! Handshakes in the engine's own stack, which the host admits only where nothing filters.

use std::io;
use std::net::SocketAddr;

use xlio_host::address::{scope, scoped};
use xlio_host::{Host, RouteKey};
use xlio_netstack::{ListenerId, Path, Stack, TcpId, TcpOpen};
use xlio_ring::{Flow, Ring};

use super::Engine;
use super::connection::{Connection, Opening, Steering};
use crate::extensions::open_errno;
use crate::flow_of;

/// Linux's default `somaxconn`. Beyond this many handshakes the stack answers with cookies.
const BACKLOG: u32 = 4096;

/// A listener at one address. End it with [`Engine::unlisten`].
pub struct Listener<H: Host> {
    /// What it was made with, and what its connections start with.
    pub opening: Opening<H>,
    /// Absent while it is paused.
    id: Option<ListenerId>,
}

impl<H: Host> Listener<H> {
    /// Its address.
    pub fn local(&self) -> SocketAddr {
        self.opening.admitted.request().key.local
    }

    fn flow(&self) -> Flow {
        let remote = None;
        Flow {
            remote,
            ..flow_of(&self.opening.admitted.request().key)
        }
    }
}

impl<R: Ring, H: Host> Engine<R, H> {
    /// Sends a SYN. The caller has [steered](Self::steer_soon) the flow, and the engine takes that over,
    /// even if this fails.
    pub fn connect(&mut self, opening: Opening<H>, path: Path) -> io::Result<TcpId> {
        let (key, now) = (opening.admitted.request().key, self.host.now());
        let id = (self.stack)
            .tcp_connect(
                now,
                key.local,
                key.remote,
                path,
                &opening.tcp,
                opening.token,
            )
            .map_err(open_errno)
            .inspect_err(|_| self.unsteer(flow_of(&key)))?;
        let mut connection = Connection::new(key, path, opening.path, Steering::Own);
        connection.admitted = Some(opening.admitted);
        self.connections.insert(id, connection);
        self.stack.flush(now);
        Ok(id)
    }

    /// Listens at the local address of a flow that is admitted for all peers. As in Linux, a peer to
    /// which the host has no route gets no answer.
    pub fn listen(&mut self, opening: Opening<H>) -> io::Result<Listener<H>>
    where
        H: Send + Sync + 'static,
    {
        let mut listener = Listener { opening, id: None };
        self.resume(&mut listener)?;
        (self.ring_mut().steer(&listener.flow())).inspect_err(|_| self.pause(&mut listener))?;
        Ok(listener)
    }

    /// Stops making handshakes, and resets the connections that were not accepted. The address's frames
    /// still come to the ring, for the connections that were.
    pub fn pause(&mut self, listener: &mut Listener<H>) {
        if let Some(id) = listener.id.take() {
            self.stack.tcp_unlisten(self.host.now(), id);
        }
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, listener: &mut Listener<H>) -> io::Result<()>
    where
        H: Send + Sync + 'static,
    {
        if listener.id.is_none() {
            let Opening {
                path, tcp, token, ..
            } = &listener.opening;
            let path = path.path(&self.link, None, [0; 6]);
            let id = self
                .stack
                .tcp_listen(listener.local(), BACKLOG, path, tcp, *token);
            let id = *listener.id.insert(id.map_err(open_errno)?);
            let (host, index) = (self.host.clone(), self.link.index);
            let any_peer = listener.opening.admitted.request().key;
            self.stack.tcp_filter_peers(id, move |remote| {
                let mut key = any_peer;
                key.remote = remote;
                key.interface = key.interface.max(scope(scoped(remote, index)));
                host.route(&key).is_ok()
            });
        }
        Ok(())
    }

    /// Stops listening. [Steer](Self::steer_connection) the connections that are to go on first.
    pub fn unlisten(&mut self, mut listener: Listener<H>) {
        self.pause(&mut listener);
        self.unsteer(listener.flow());
    }

    /// The next connection whose handshake is complete, and its addresses. Have it
    /// [admitted](Self::admit) next, since the route to its peer has yet to be seen.
    pub fn accept(&mut self, listener: &Listener<H>, token: u64) -> Option<(TcpId, RouteKey)> {
        let (id, remote) = self.stack.tcp_accept(listener.id?, token)?;
        let mut key = listener.opening.admitted.request().key;
        key.remote = remote;
        let (path, options) = (self.stack.tcp(id).path()?, listener.opening.path);
        let connection = Connection::new(key, path, options, Steering::Listener);
        self.connections.insert(id, connection);
        Some((id, key))
    }
}
