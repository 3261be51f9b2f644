//! Asynchronous UDP.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::ReadBuf;
use tokio::net::{ToSocketAddrs, lookup_host};

use super::readiness::Direction::{Read, Write};
use super::readiness::Events;
use crate::net::options::{socket_methods, udp_methods};
use crate::net::socket::{Socket, no_addresses};
use crate::net::{self, Runtime};

/// Like `tokio::net::UdpSocket`. Any number of tasks can share one through an `Arc`.
pub struct UdpSocket {
    inner: net::UdpSocket,
    events: Arc<Events>,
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
        let events = Events::watch(inner.socket())?;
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

    /// Waits until a receive is worth trying. It may still fail with `WouldBlock`.
    pub async fn readable(&self) -> io::Result<()> {
        self.events.io(Read, || Ok(())).await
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
        let receive = || self.inner.recv_from(buffer.initialize_unfilled());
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
