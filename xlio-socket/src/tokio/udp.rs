//! Asynchronous UDP.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::task::{Context, Poll, ready};

use tokio::io::ReadBuf;
use tokio::net::{ToSocketAddrs, lookup_host};

use super::readiness::Direction::{Read, Write};
use super::readiness::Watch;
use crate::net::options::{socket_methods, udp_methods};
use crate::net::socket::{Socket, no_addresses};
use crate::net::{self, Runtime};

/// Like `tokio::net::UdpSocket`. Any number of tasks can share one through an `Arc`.
pub struct UdpSocket {
    events: Watch,
    inner: net::UdpSocket,
}

socket_methods!(UdpSocket);

impl UdpSocket {
    /// Binds the first of the addresses that can be bound.
    pub async fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_in(addresses, Runtime::global()?).await
    }

    /// The same, for a socket that belongs to `runtime`.
    pub async fn bind_in(addresses: impl ToSocketAddrs, runtime: Runtime) -> io::Result<Self> {
        let addresses = Vec::from_iter(lookup_host(addresses).await?);
        Self::new(net::UdpSocket::bind_in(&addresses[..], runtime)?)
    }

    /// Takes over a socket that was bound by other means: see [`net::UdpSocket::from_std`].
    pub fn from_std(socket: std::net::UdpSocket) -> io::Result<Self> {
        Self::new(net::UdpSocket::from_std(socket)?)
    }

    /// Makes a blocking socket asynchronous, on the current tokio runtime.
    pub fn new(inner: net::UdpSocket) -> io::Result<Self> {
        inner.set_nonblocking(true)?;
        let events = Watch::new(inner.socket())?;
        Ok(Self { inner, events })
    }

    /// Chooses the one peer that it sends to and hears.
    pub async fn connect(&self, addresses: impl ToSocketAddrs) -> io::Result<()> {
        let addresses = Vec::from_iter(lookup_host(addresses).await?);
        self.inner.connect(&addresses[..])
    }

    /// Sends a datagram to its peer.
    pub async fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.events.io(Write, || self.inner.send(bytes)).await
    }

    /// Sends a datagram to the first of the addresses.
    pub async fn send_to(&self, bytes: &[u8], addresses: impl ToSocketAddrs) -> io::Result<usize> {
        let to = (lookup_host(addresses).await?.next()).ok_or_else(no_addresses)?;
        (self.events.io(Write, || self.inner.send_to(bytes, to))).await
    }

    /// Takes a datagram, and drops what does not fit.
    pub async fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buffer).await?.0)
    }

    /// The same, with its sender.
    pub async fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.events.io(Read, || self.inner.recv_from(buffer)).await
    }

    /// Reads a datagram without taking it from the queue.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.peek_from(buffer).await?.0)
    }

    /// The same, with its sender.
    pub async fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.events.io(Read, || self.inner.peek_from(buffer)).await
    }

    /// Who sent the next datagram, which stays in the queue.
    pub async fn peek_sender(&self) -> io::Result<SocketAddr> {
        Ok(self.peek_from(&mut []).await?.1)
    }

    /// Waits until a receive is worth trying. It may still fail with `WouldBlock`.
    pub async fn readable(&self) -> io::Result<()> {
        self.events
            .io(Read, || self.events.confirm_readable())
            .await
    }

    /// Waits until a send is worth trying. It may still fail with `WouldBlock`.
    pub async fn writable(&self) -> io::Result<()> {
        self.events.io(Write, || Ok(())).await
    }

    /// [`send`](Self::send), or `WouldBlock`.
    pub fn try_send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.events.try_io(Write, || self.inner.send(bytes))
    }

    /// [`send_to`](Self::send_to), or `WouldBlock`.
    pub fn try_send_to(&self, bytes: &[u8], to: SocketAddr) -> io::Result<usize> {
        self.events.try_io(Write, || self.inner.send_to(bytes, to))
    }

    /// [`recv`](Self::recv), or `WouldBlock`.
    pub fn try_recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.try_recv_from(buffer)?.0)
    }

    /// [`recv_from`](Self::recv_from), or `WouldBlock`.
    pub fn try_recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.events.try_io(Read, || self.inner.recv_from(buffer))
    }

    /// [`peek`](Self::peek), or `WouldBlock`.
    pub fn try_peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.try_peek_from(buffer)?.0)
    }

    /// [`peek_from`](Self::peek_from), or `WouldBlock`.
    pub fn try_peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.events.try_io(Read, || self.inner.peek_from(buffer))
    }

    /// [`peek_sender`](Self::peek_sender), or `WouldBlock`.
    pub fn try_peek_sender(&self) -> io::Result<SocketAddr> {
        Ok(self.try_peek_from(&mut [])?.1)
    }

    /// [`send_to`](Self::send_to), for a hand-written future. Only the last task to call this is woken.
    pub fn poll_send_to(
        &self,
        context: &mut Context<'_>,
        bytes: &[u8],
        to: SocketAddr,
    ) -> Poll<io::Result<usize>> {
        (self.events).poll_io(context, Write, || self.inner.send_to(bytes, to))
    }

    /// [`recv_from`](Self::recv_from), for a hand-written future. Only the last task to call this is woken.
    pub fn poll_recv_from(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<SocketAddr>> {
        self.poll_into(context, buffer, net::UdpSocket::recv_from)
    }

    /// [`peek_from`](Self::peek_from), likewise.
    pub fn poll_peek_from(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<SocketAddr>> {
        self.poll_into(context, buffer, net::UdpSocket::peek_from)
    }

    /// [`recv`](Self::recv), likewise.
    pub fn poll_recv(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_recv_from(context, buffer).map_ok(drop)
    }

    /// [`peek`](Self::peek), likewise.
    pub fn poll_peek(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_peek_from(context, buffer).map_ok(drop)
    }

    /// [`peek_sender`](Self::peek_sender), likewise.
    pub fn poll_peek_sender(&self, context: &mut Context<'_>) -> Poll<io::Result<SocketAddr>> {
        self.poll_peek_from(context, &mut ReadBuf::new(&mut []))
    }

    /// [`send`](Self::send), likewise.
    pub fn poll_send(&self, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        (self.events).poll_io(context, Write, || self.inner.send(bytes))
    }

    /// [`readable`](Self::readable), likewise.
    pub fn poll_recv_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        (self.events).poll_io(context, Read, || self.events.confirm_readable())
    }

    /// [`writable`](Self::writable), likewise.
    pub fn poll_send_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.events.poll_io(context, Write, || Ok(()))
    }

    fn poll_into(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
        call: impl Fn(&net::UdpSocket, &mut [u8]) -> io::Result<(usize, SocketAddr)>,
    ) -> Poll<io::Result<SocketAddr>> {
        let receive = || call(&self.inner, buffer.initialize_unfilled());
        let (len, sender) = ready!(self.events.poll_io(context, Read, receive))?;
        buffer.advance(len);
        Poll::Ready(Ok(sender))
    }

    /// Joins a group on the interface with this address, or on one that the kernel chooses.
    pub fn join_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.inner.join_multicast_v4(&group, &interface)
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.inner.leave_multicast_v4(&group, &interface)
    }

    udp_methods!();

    fn socket(&self) -> &Socket<std::net::UdpSocket> {
        self.inner.socket()
    }
}
