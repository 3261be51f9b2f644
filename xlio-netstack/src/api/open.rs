//! TCP handshakes in this stack.

use std::net::SocketAddr;

use super::sealed::Sealed;
use crate::store::Key;
use crate::{Instant, OpenError, Path, TcpId, TcpOptions};

/// The calls of a [`Stack`](crate::Stack) that open connections. Addresses are as on the wire:
/// never IPv4-mapped or wildcard, and the caller chooses the ports.
pub trait TcpOpen: Sealed {
    /// Starts an active open. `WRITABLE` follows, with `ERROR` if it failed.
    fn tcp_connect(
        &mut self,
        now: Instant,
        local: SocketAddr,
        remote: SocketAddr,
        path: Path,
        options: &TcpOptions,
        token: u64,
    ) -> Result<TcpId, OpenError>;

    /// Listens on `local`, and raises `READABLE` for each connection that becomes ready.
    ///
    /// Up to `backlog` connections wait to be accepted, and as many may be shaking hands; beyond
    /// that, SYNs are answered with cookies. Connections start with `options`, and with `path`
    /// pointed at the Ethernet address that their handshake came from.
    fn tcp_listen(
        &mut self,
        local: SocketAddr,
        backlog: u32,
        path: Path,
        options: &TcpOptions,
        token: u64,
    ) -> Result<ListenerId, OpenError>;

    /// Takes the oldest waiting connection and its peer's address. It has raised no event so far.
    fn tcp_accept(&mut self, listener: ListenerId, token: u64) -> Option<(TcpId, SocketAddr)>;

    /// Stops listening, and resets the connections that were not accepted.
    fn tcp_unlisten(&mut self, now: Instant, listener: ListenerId);
}

/// Names a listener. A stale id names nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub(crate) Key);
