//! `AsyncRead` and `AsyncWrite`, for a connection and for its halves.

use std::fmt;
use std::io::{self, IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::TcpStream;

/// The reading half from [`TcpStream::split`].
#[derive(Debug)]
pub struct ReadHalf<'a>(&'a TcpStream);

/// The writing half from [`TcpStream::split`].
#[derive(Debug)]
pub struct WriteHalf<'a>(&'a TcpStream);

/// The reading half from [`TcpStream::into_split`].
#[derive(Debug)]
pub struct OwnedReadHalf(Arc<TcpStream>);

/// The writing half from [`TcpStream::into_split`]. Dropping it shuts that direction down.
#[derive(Debug)]
pub struct OwnedWriteHalf(Arc<TcpStream>, OnDrop);

#[derive(Debug, PartialEq)]
enum OnDrop {
    ShutDown,
    StayOpen,
}

/// The halves given to `reunite`, which are of different connections.
#[derive(Debug)]
pub struct ReuniteError(pub OwnedReadHalf, pub OwnedWriteHalf);

impl fmt::Display for ReuniteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the halves are of different connections")
    }
}

impl std::error::Error for ReuniteError {}

impl TcpStream {
    /// Two halves, so that one task can read and write at once.
    pub fn split(&mut self) -> (ReadHalf<'_>, WriteHalf<'_>) {
        (ReadHalf(self), WriteHalf(self))
    }

    /// Two halves that can go to different tasks.
    pub fn into_split(self) -> (OwnedReadHalf, OwnedWriteHalf) {
        let stream = Arc::new(self);
        (
            OwnedReadHalf(stream.clone()),
            OwnedWriteHalf(stream, OnDrop::ShutDown),
        )
    }
}

impl OwnedReadHalf {
    /// Undoes [`TcpStream::into_split`].
    pub fn reunite(self, other: OwnedWriteHalf) -> Result<TcpStream, ReuniteError> {
        if !Arc::ptr_eq(&self.0, &other.0) {
            return Err(ReuniteError(self, other));
        }
        other.forget();
        Ok(Arc::into_inner(self.0).expect("a connection has only two halves"))
    }
}

impl OwnedWriteHalf {
    /// Undoes [`TcpStream::into_split`].
    pub fn reunite(self, other: OwnedReadHalf) -> Result<TcpStream, ReuniteError> {
        other.reunite(self)
    }

    /// Drops it, and leaves the direction open until the other half is dropped.
    pub fn forget(mut self) {
        self.1 = OnDrop::StayOpen;
    }
}

impl Drop for OwnedWriteHalf {
    fn drop(&mut self) {
        if self.1 == OnDrop::ShutDown {
            let _ = self.0.shutdown_write();
        }
    }
}

/// Gives a half these methods of its connection.
macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[doc = concat!("See [`TcpStream::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $type),*) -> $result {
            self.0.$name($($argument),*)
        }
    )*};
}

macro_rules! as_stream {
    ($($type:ty),*) => {$(
        impl $type {
            forward! {
                fn peer_addr() -> io::Result<SocketAddr>;
                fn local_addr() -> io::Result<SocketAddr>;
            }
        }

        impl AsRef<TcpStream> for $type {
            fn as_ref(&self) -> &TcpStream {
                &self.0
            }
        }
    )*};
}

as_stream!(ReadHalf<'_>, WriteHalf<'_>, OwnedReadHalf, OwnedWriteHalf);

macro_rules! read_methods {
    ($($type:ty),*) => {$(
        impl $type {
            forward! {
                fn readable() -> impl Future<Output = io::Result<()>>;
                fn peek(buffer: &mut [u8]) -> impl Future<Output = io::Result<usize>>;
                fn poll_peek(context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<usize>>;
                fn try_read(buffer: &mut [u8]) -> io::Result<usize>;
                fn try_read_vectored(buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize>;
            }
        }
    )*};
}

macro_rules! write_methods {
    ($($type:ty),*) => {$(
        impl $type {
            forward! {
                fn writable() -> impl Future<Output = io::Result<()>>;
                fn try_write(bytes: &[u8]) -> io::Result<usize>;
                fn try_write_vectored(slices: &[IoSlice<'_>]) -> io::Result<usize>;
            }
        }
    )*};
}

read_methods!(ReadHalf<'_>, OwnedReadHalf);
write_methods!(WriteHalf<'_>, OwnedWriteHalf);

impl AsRef<Self> for TcpStream {
    fn as_ref(&self) -> &Self {
        self
    }
}

macro_rules! async_read {
    ($($type:ty),*) => {$(
        impl AsyncRead for $type {
            #[inline]
            fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
                AsRef::<TcpStream>::as_ref(&*self).poll_read_shared(context, buffer)
            }
        }
    )*};
}

macro_rules! async_write {
    ($($type:ty),*) => {$(
        impl AsyncWrite for $type {
            #[inline]
            fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
                self.poll_write_vectored(context, &[IoSlice::new(bytes)])
            }

            #[inline]
            fn poll_write_vectored(self: Pin<&mut Self>, context: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
                AsRef::<TcpStream>::as_ref(&*self).poll_write_shared(context, slices)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(Ok(()))
            }

            fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
                Poll::Ready(AsRef::<TcpStream>::as_ref(&*self).shutdown_write())
            }
        }
    )*};
}

async_read!(TcpStream, ReadHalf<'_>, OwnedReadHalf);
async_write!(TcpStream, WriteHalf<'_>, OwnedWriteHalf);
