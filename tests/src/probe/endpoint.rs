//! Stream sockets of TCP and of the Unix domain, so that one program runs on both.

use std::io;
use std::net::{AddrParseError, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::str::FromStr;

/// An IP address and port, or the absolute path of a Unix socket.
pub enum Endpoint {
    Ip(SocketAddr),
    Unix(PathBuf),
}

impl FromStr for Endpoint {
    type Err = AddrParseError;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        match word.starts_with('/') {
            true => Ok(Self::Unix(word.into())),
            false => word.parse().map(Self::Ip),
        }
    }
}

/// A `TcpStream` only calls `send` and `recv`, so both kinds of socket get the very same calls.
fn as_tcp(stream: UnixStream) -> TcpStream {
    OwnedFd::from(stream).into()
}

fn without_delay(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true).map(|()| stream)
}

impl Endpoint {
    /// With `TCP_NODELAY`, on TCP.
    pub fn connect(&self) -> io::Result<TcpStream> {
        match self {
            Self::Ip(address) => without_delay(TcpStream::connect(address)?),
            Self::Unix(path) => UnixStream::connect(path).map(as_tcp),
        }
    }

    pub fn listen(&self) -> io::Result<Listener> {
        match self {
            Self::Ip(address) => TcpListener::bind(address).map(Listener::Tcp),
            Self::Unix(path) => UnixListener::bind(path).map(Listener::Unix),
        }
    }
}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    /// With `TCP_NODELAY`, on TCP.
    pub fn accept(&self) -> io::Result<TcpStream> {
        match self {
            Self::Tcp(listener) => without_delay(listener.accept()?.0),
            Self::Unix(listener) => Ok(as_tcp(listener.accept()?.0)),
        }
    }
}
