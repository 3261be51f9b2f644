//! Asynchronous TCP.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::task::{Context, Poll, ready};

use rustix::net::{SocketFlags, sockopt};
use tokio::io::unix::AsyncFd;
use tokio::io::{Interest, ReadBuf};
use tokio::net::{ToSocketAddrs, lookup_host};

use super::readiness::{Direction, Watch};
use crate::Errno;
use crate::net::options::{socket_methods, tcp_methods};
use crate::net::socket::{Socket, no_addresses};
use crate::net::{self, Runtime};

/// Like `tokio::net::TcpListener`. The kernel listens and shakes hands; connections leave it afterwards.
pub struct TcpListener {
    events: Watch,
    inner: net::TcpListener,
}

socket_methods!(TcpListener);

impl TcpListener {
    /// Listens on the first of the addresses that can be bound.
    pub async fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_in(addresses, Runtime::global()?).await
    }

    /// The same, for connections that belong to `runtime`.
    pub async fn bind_in(addresses: impl ToSocketAddrs, runtime: Runtime) -> io::Result<Self> {
        let addresses = Vec::from_iter(lookup_host(addresses).await?);
        Self::new(net::TcpListener::bind_in(&addresses[..], runtime)?)
    }

    /// Takes over a listener that was set up by other means, such as `socket2` or socket activation.
    pub fn from_std(listener: std::net::TcpListener) -> io::Result<Self> {
        Self::new(net::TcpListener::from_std(listener)?)
    }

    /// Makes a blocking listener asynchronous, on the current tokio runtime.
    pub fn new(inner: net::TcpListener) -> io::Result<Self> {
        inner.set_nonblocking(true)?;
        let events = Watch::new(inner.socket())?;
        Ok(Self { inner, events })
    }

    /// Waits for a connection.
    pub async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.events.io(Direction::Read, || self.try_accept()).await
    }

    /// The same, for a hand-written future. Only the last task to call this is woken.
    pub fn poll_accept(
        &self,
        context: &mut Context<'_>,
    ) -> Poll<io::Result<(TcpStream, SocketAddr)>> {
        (self.events).poll_io(context, Direction::Read, || self.try_accept())
    }

    fn try_accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (stream, peer) = self.inner.accept_with(SocketFlags::NONBLOCK)?;
        Ok((TcpStream::watched(stream)?, peer))
    }

    fn socket(&self) -> &Socket<std::net::TcpListener> {
        self.inner.socket()
    }
}

/// Like `tokio::net::TcpStream`. What a write has accepted is sent even after it is dropped.
pub struct TcpStream {
    events: Watch,
    inner: net::TcpStream,
}

socket_methods!(TcpStream);

impl TcpStream {
    /// Connects to the first of the addresses that answers.
    pub async fn connect(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Self::connect_in(addresses, Runtime::global()?).await
    }

    /// The same, for a connection that belongs to `runtime`.
    pub async fn connect_in(addresses: impl ToSocketAddrs, runtime: Runtime) -> io::Result<Self> {
        let mut error = no_addresses();
        for address in lookup_host(addresses).await? {
            match Self::dial(address, runtime).await {
                Ok(stream) => return Ok(stream),
                Err(last) => error = last,
            }
        }
        Err(error)
    }

    async fn dial(address: SocketAddr, runtime: Runtime) -> io::Result<Self> {
        let fd = net::TcpStream::start_connecting(address)?;
        // SAFETY: it owns the descriptor.
        let fd = unsafe { AsyncFd::register_with_interest(fd, Interest::WRITABLE) }?;
        fd.writable().await?.retain_ready();
        sockopt::socket_error(&fd)??;
        Self::watched(net::TcpStream::dialed(fd.into_inner(), runtime))
    }

    /// Takes over a connection that was made by other means: see [`net::TcpStream::from_std`].
    pub fn from_std(stream: std::net::TcpStream) -> io::Result<Self> {
        Self::new(net::TcpStream::from_std(stream)?)
    }

    /// Makes a blocking connection asynchronous, on the current tokio runtime.
    pub fn new(inner: net::TcpStream) -> io::Result<Self> {
        inner.set_nonblocking(true)?;
        Self::watched(inner)
    }

    fn watched(inner: net::TcpStream) -> io::Result<Self> {
        let events = Watch::new(inner.socket())?;
        Ok(Self { inner, events })
    }

    /// Waits until a read is worth trying. It may still fail with `WouldBlock`.
    pub async fn readable(&self) -> io::Result<()> {
        self.events
            .io(Direction::Read, || self.events.confirm_readable())
            .await
    }

    /// Waits until a write is worth trying. It may still fail with `WouldBlock`.
    pub async fn writable(&self) -> io::Result<()> {
        self.events.io(Direction::Write, || Ok(())).await
    }

    /// [`readable`](Self::readable), for a hand-written future.
    pub fn poll_read_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.events
            .poll_io(context, Direction::Read, || self.events.confirm_readable())
    }

    /// [`writable`](Self::writable), for a hand-written future.
    pub fn poll_write_ready(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.events.poll_io(context, Direction::Write, || Ok(()))
    }

    /// Reads what has arrived, or fails with `WouldBlock`.
    pub fn try_read(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.events).try_io(Direction::Read, || (&self.inner).read(buffer))
    }

    /// The same, into several buffers.
    pub fn try_read_vectored(&self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (self.events).try_io(Direction::Read, || (&self.inner).read_vectored(buffers))
    }

    /// Writes what there is room for, or fails with `WouldBlock`.
    pub fn try_write(&self, bytes: &[u8]) -> io::Result<usize> {
        (self.events).try_io(Direction::Write, || (&self.inner).write(bytes))
    }

    /// The same, from several buffers.
    pub fn try_write_vectored(&self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        (self.events).try_io(Direction::Write, || (&self.inner).write_vectored(slices))
    }

    /// Reads without taking the bytes from the queue.
    pub async fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        (self.events.io(Direction::Read, || self.inner.peek(buffer))).await
    }

    /// The same, for a hand-written future.
    pub fn poll_peek(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<usize>> {
        let peek = || self.inner.peek(buffer.initialize_unfilled());
        let len = ready!(self.events.poll_io(context, Direction::Read, peek))?;
        buffer.advance(len);
        Poll::Ready(Ok(len))
    }

    tcp_methods!();

    fn socket(&self) -> &Socket<std::net::TcpStream> {
        self.inner.socket()
    }

    #[inline]
    pub(super) fn poll_read_shared(
        &self,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // SAFETY: a read only writes to the room, and says how many bytes it has initialised. Zeroing
        // the room first would cost more than a small read.
        let room = unsafe { &mut *(std::ptr::from_mut(buffer.unfilled_mut()) as *mut [u8]) };
        let read = || (&self.inner).read(room);
        let len = ready!(self.events.poll_io(context, Direction::Read, read))?;
        // SAFETY: as above.
        unsafe { buffer.assume_init(len) };
        buffer.advance(len);
        Poll::Ready(Ok(()))
    }

    #[inline]
    pub(super) fn poll_write_shared(
        &self,
        context: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.events
            .poll_io(context, Direction::Write, || match slices {
                [bytes] => (&self.inner).write(bytes),
                _ => (&self.inner).write_vectored(slices),
            })
    }

    /// As in tokio, it is no error that the peer has gone already.
    pub(super) fn shutdown_write(&self) -> io::Result<()> {
        match self.inner.shutdown(Shutdown::Write) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::NOTCONN) => Ok(()),
            result => result,
        }
    }
}
