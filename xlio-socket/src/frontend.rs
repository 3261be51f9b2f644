//! The boundary between the sockets and what presents them to a program.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use xlio_host::keeper::Launch;

/// What a [`Runtime`](crate::Runtime) asks of the code that embeds it.
pub trait Frontend: Sync {
    /// Whether the user wants this use accelerated. [`Role`] says what the addresses are.
    ///
    /// `None` leaves that to the socket's [default](crate::Locked::set_default).
    fn allows(&self, _role: Role, _first: SocketAddr, _second: Option<SocketAddr>) -> Option<bool> {
        None
    }

    /// A way in which the program may use sockets without the frontend.
    fn unseen_event_loop(&self) -> Option<EventLoop> {
        None
    }

    /// How to start the keeper, if there is to be one.
    fn keeper(&self) -> Option<Launch> {
        None
    }

    /// A descriptor became the runtime's own, or stopped being so. The program must not close it.
    fn reserve(&self, _fd: RawFd, _private: bool) {}

    /// `xlio stats` asks for another log level, or for other details on each line.
    fn change_log(&self, _level: Option<&str>, _details: Option<u32>) {}

    /// Runs first on each thread of the runtime's own.
    fn thread_started(&self) {}

    /// Runs on the housekeeping thread if it is the last: the process should now exit.
    fn last_thread_exited(&self) {}
}

/// A kernel facility that does not know of adopted sockets. The later one can do more with a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EventLoop {
    /// An epoll set, which would never report them as ready.
    Epoll,
    /// An io_uring, which could also send and receive on their shadows.
    IoUring,
}

/// A use of a socket that the user may keep on the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// An accepted connection: the local address.
    TcpServer,
    /// An outgoing connection: the remote address, then the local one.
    TcpClient,
    /// Receiving datagrams: the local address or the group.
    UdpReceiver,
    /// Sending datagrams: the remote address.
    UdpSender,
    /// A connected UDP socket: the remote address, then the local one.
    UdpConnect,
}
