//! Blocking TCP.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{self, Shutdown, SocketAddr, ToSocketAddrs};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::retry_on_intr;
use rustix::net::{SocketFlags, SocketType, sockopt};
use smallvec::SmallVec;
use xlio_host::Shadow;

use super::Runtime;
use super::options::{blocking_methods, check_limit, fd_conversions, socket_methods, tcp_methods};
use super::socket::{Socket, open, try_each};
use crate::{Errno, Reason, Transport};

/// The kernel cuts this down to `net.core.somaxconn`.
const BACKLOG: i32 = i32::MAX;

/// Like [`std::net::TcpListener`]. The kernel listens and shakes hands; connections leave it afterwards.
pub struct TcpListener(Arc<Socket<net::TcpListener>>);

socket_methods!(TcpListener);
fd_conversions!(TcpListener);

impl TcpListener {
    /// Listens on the first of the addresses that can be bound.
    pub fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Self::bind_in(addresses, Runtime::global()?)
    }

    /// The same, for connections that belong to `runtime`.
    pub fn bind_in(addresses: impl ToSocketAddrs, runtime: Runtime) -> io::Result<Self> {
        try_each(addresses, |address| {
            let fd = open(address, SocketType::STREAM)?;
            sockopt::set_socket_reuseaddr(&fd, true)?;
            rustix::net::bind(&fd, &address)?;
            rustix::net::listen(&fd, BACKLOG)?;
            Ok(Self::from_std_in(fd.into(), runtime))
        })
    }

    /// Takes over a listener that was set up by other means, such as `socket2` or socket activation.
    pub fn from_std(listener: net::TcpListener) -> io::Result<Self> {
        Ok(Self::from_std_in(listener, Runtime::global()?))
    }

    /// The same, for connections that belong to `runtime`.
    pub fn from_std_in(listener: net::TcpListener, runtime: Runtime) -> Self {
        let socket = Socket::new(listener, Transport::Tcp, runtime);
        socket.locked(|it| it.hand_back(Reason::permanent("the kernel listens and shakes hands")));
        Self(socket)
    }

    /// Waits for a connection.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        self.accept_with(SocketFlags::empty())
    }

    pub(crate) fn accept_with(&self, flags: SocketFlags) -> io::Result<(TcpStream, SocketAddr)> {
        let accept = || rustix::net::acceptfrom_with(&self.0.shadow, flags | SocketFlags::CLOEXEC);
        let (fd, peer) = retry_on_intr(accept)?;
        let peer = peer.ok_or(Errno::NOTCONN)?.try_into()?;
        let socket = Socket::accepted(fd.into(), self.0.runtime);
        Ok((TcpStream::connected(socket), peer))
    }

    /// Calls [`accept`](Self::accept) for ever.
    pub fn incoming(&self) -> Incoming<'_> {
        Incoming(self)
    }

    /// Has `accept` fail with `WouldBlock` instead of waiting.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking)
    }

    /// Another handle to the same socket, which closes when the last is dropped.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(self.0.clone()))
    }

    pub(crate) fn socket(&self) -> &Socket<net::TcpListener> {
        &self.0
    }
}

/// A listener's connections, from [`TcpListener::incoming`].
#[derive(Debug)]
pub struct Incoming<'a>(&'a TcpListener);

impl Iterator for Incoming<'_> {
    type Item = io::Result<TcpStream>;

    fn next(&mut self) -> Option<Self::Item> {
        Some(self.0.accept().map(|(stream, _)| stream))
    }
}

/// Like [`std::net::TcpStream`]. What a write has accepted is sent even after it is dropped.
pub struct TcpStream(Arc<Socket<net::TcpStream>>);

socket_methods!(TcpStream);
fd_conversions!(TcpStream);

impl TcpStream {
    /// Connects to the first of the addresses that answers.
    pub fn connect(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        Self::connect_in(addresses, Runtime::global()?)
    }

    /// The same, for a connection that belongs to `runtime`.
    pub fn connect_in(addresses: impl ToSocketAddrs, runtime: Runtime) -> io::Result<Self> {
        try_each(addresses, |address| Self::dial(address, None, runtime))
    }

    /// Connects, or fails with `TimedOut` after `limit`.
    pub fn connect_timeout(address: &SocketAddr, limit: Duration) -> io::Result<Self> {
        let deadline = Instant::now().checked_add(check_limit(limit)?);
        Self::dial(*address, deadline, Runtime::global()?)
    }

    fn dial(address: SocketAddr, deadline: Option<Instant>, runtime: Runtime) -> io::Result<Self> {
        let fd = Self::start_connecting(address)?;
        let mut set = [libc::pollfd {
            fd: fd.as_raw_fd(),
            events: libc::POLLOUT,
            revents: 0,
        }];
        let left = || deadline.map(|it| it.saturating_duration_since(Instant::now()));
        let wait = || xlio_host::sync::poll(&mut set, left()).map_err(Errno::from_raw_os_error);
        if retry_on_intr(wait)? == 0 {
            return Err(Errno::TIMEDOUT.into());
        }
        sockopt::socket_error(&fd)??;
        rustix::io::ioctl_fionbio(&fd, false)?;
        Ok(Self::dialed(fd, runtime))
    }

    pub(crate) fn dialed(fd: OwnedFd, runtime: Runtime) -> Self {
        Self::connected(Socket::new(fd.into(), Transport::Tcp, runtime))
    }

    /// A non-blocking socket that polls writable when its handshake has ended.
    pub(crate) fn start_connecting(address: SocketAddr) -> io::Result<OwnedFd> {
        let fd = open(address, SocketType::STREAM)?;
        rustix::io::ioctl_fionbio(&fd, true)?;
        match rustix::net::connect(&fd, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(fd),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Takes over a connection that was made by other means, such as `socket2`. Nothing may go on using
    /// a clone of it, which would miss the data once that has left the kernel.
    pub fn from_std(stream: net::TcpStream) -> io::Result<Self> {
        Ok(Self::from_std_in(stream, Runtime::global()?))
    }

    /// The same, for a connection that belongs to `runtime`.
    pub fn from_std_in(stream: net::TcpStream, runtime: Runtime) -> Self {
        let shadow = Shadow(stream.as_fd());
        let transferred = shadow.transferred().unwrap_or(0);
        // The active opener's acknowledged bytes include its SYN.
        let was_accepted = shadow.tcp_info().is_ok_and(|info| {
            let written = info.bytes_sent - info.bytes_retrans + u64::from(info.notsent_bytes);
            info.bytes_acked + shadow.unacknowledged().unwrap_or(0) as u64 == written
        });
        let socket = match was_accepted {
            true => Socket::accepted(stream, runtime),
            false => Socket::new(stream, Transport::Tcp, runtime),
        };
        // What it has carried so far is no sign of calls that bypass us.
        socket.locked(|it| {
            it.kernel_call()
                .map(|call| call.counted(transferred as isize))
        });
        Self::connected(socket)
    }

    fn connected(socket: Arc<Socket<net::TcpStream>>) -> Self {
        socket.locked(|socket| socket.addresses_changed());
        Self(socket)
    }

    /// Reads without taking the bytes from the queue.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        let kernel =
            |shadow: &net::TcpStream, data: &mut [IoSliceMut<'_>]| shadow.peek(&mut data[0]);
        (self.0).read(&mut [IoSliceMut::new(buffer)], libc::MSG_PEEK, kernel)
    }

    /// Ends one direction, or both.
    pub fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        match self.0.locked(|socket| socket.shutdown(how)) {
            Some(result) => Ok(result?),
            None => self.0.shadow.shutdown(how),
        }
    }

    tcp_methods!();
    blocking_methods!();

    pub(crate) fn socket(&self) -> &Socket<net::TcpStream> {
        &self.0
    }
}

impl Read for &TcpStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let data = &mut [IoSliceMut::new(buffer)];
        (self.0).read(data, 0, |mut shadow, data| shadow.read(&mut data[0]))
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        // Unlike `recv`, `readv` does not wait when it has no room.
        if buffers.iter().all(|it| it.is_empty()) {
            return Ok(0);
        }
        // A read may advance its slices, and the caller's must stay as they are.
        let mut data: SmallVec<[_; 8]> = buffers.iter_mut().map(|it| IoSliceMut::new(it)).collect();
        (self.0).read(&mut data, 0, |mut shadow, data| shadow.read_vectored(data))
    }
}

impl Write for &TcpStream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (self.0).send(&mut [IoSlice::new(bytes)], None, |mut shadow| {
            shadow.write(bytes)
        })
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let slices = &slices[..slices.len().min(libc::UIO_MAXIOV as usize)];
        let mut data = SmallVec::<[_; 8]>::from_slice(slices);
        (self.0).send(&mut data, None, |mut shadow| shadow.write_vectored(slices))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Read for TcpStream {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        (&*self).read_vectored(buffers)
    }
}

impl Write for TcpStream {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        (&*self).write(bytes)
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        (&*self).write_vectored(slices)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
