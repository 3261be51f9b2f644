//! The boundary between the sockets and what presents them to a program.

use std::any::Any;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, RawFd};

use crate::{Caller, Reason};

/// What a [`Runtime`](crate::Runtime) asks of the code that embeds it. The defaults suit a program
/// that uses its [endpoints](crate::Endpoint) directly.
pub trait Frontend: Sync {
    /// Whether the user wants this use accelerated. [`Role`] says what the addresses are.
    ///
    /// `None` leaves that to the socket's [default](crate::Locked::set_default).
    fn allows(&self, _role: Role, _first: SocketAddr, _second: Option<SocketAddr>) -> Option<bool> {
        None
    }

    /// Refuses an adoption because the program may use sockets in a way that the frontend cannot see.
    ///
    /// `waits_unseen` says that this one is non-blocking, and was never [polled](crate::Locked::note_polled).
    fn check_adoption(&self, _waits_unseen: bool) -> Result<(), Reason> {
        Ok(())
    }

    /// Whether a socket that stays on the kernel for now is to get [direct calls](crate::call_directly). They
    /// all write to one cache line, which suits a process with one thread.
    fn makes_direct_calls(&self) -> bool {
        false
    }

    /// `xlio stats` asks for another log level, or for other details on each line.
    fn change_log(&self, _level: Option<&str>, _details: Option<u32>) {}

    /// Runs first on each thread of the runtime's own.
    fn thread_started(&self) {}

    /// The frontend's turn on the housekeeping thread, at least twice a second. Input on the descriptor
    /// that it gives brings the next turn.
    fn housekeeping(&self, _caller: &Caller) -> Option<RawFd> {
        None
    }
}

/// What the processes that hold one socket know of each other. A frontend that follows `fork`, `exec`
/// or `SCM_RIGHTS` [gives](crate::Locked::holders) one to each socket that it shares.
pub trait Holders: Any + Send {
    /// Whether a process that is related to this one by `fork` holds the socket too.
    fn is_shared(&self) -> bool;

    /// Refuses an adoption while any other process may hold it. This one has that many `descriptors` for it.
    fn check_alone(&mut self, socket: BorrowedFd<'_>, descriptors: usize) -> Result<(), Reason>;

    /// Says whether this process still counts among them. It may have no descriptor left.
    fn set_holding(&mut self, socket: Option<BorrowedFd<'_>>, holds: bool);

    /// Has the others leave it on the kernel for good.
    fn keep_on_kernel(&self, socket: BorrowedFd<'_>);

    /// Says whether this process has the socket outside the kernel.
    fn set_adopted(&self, adopted: bool);

    /// Waits until the process that adopted the socket has handed it back. False if that one died.
    fn recall(&self) -> bool;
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
