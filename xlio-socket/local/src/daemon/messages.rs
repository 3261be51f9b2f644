//! What a process and the daemon say to each other, on one `SOCK_SEQPACKET` connection.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::SocketAddrUnix;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xlio_host::ListedSocket;
use xlio_host::policy::Refusal;
use xlio_shm::{sealed_file, unix};

use crate::flag::Step;
use crate::link::Inboxes;
use crate::ring::{FILE_NAME, Rings};

/// In the daemon's directory. The 2 is the version of these messages.
pub const SOCKET_NAME: &str = "daemon-2.sock";
/// The longest message. A refusal may name a table and a chain, of 256 bytes each.
const MAX_LEN: usize = 2048;

/// From a process. It chooses a *ticket* for each connection, and uses none twice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Comes first, with an unused Unix socket on which to answer the [`challenge`].
    Hello,
    /// Asks to hold a connection against the host's policy. It comes with the socket's handle.
    Admit {
        /// Names the connection from now on.
        ticket: u64,
        /// The socket's address, as on the wire.
        local: SocketAddr,
        /// Its peer's.
        remote: SocketAddr,
        /// The interface that it is bound to, or 0.
        interface: u32,
        /// Whether to find its other end too.
        needs_peer: bool,
    },
    /// Asks for the introduction of a [matched](Reply::Matched) connection. The process waits for the answer,
    /// and meanwhile its socket [shows](is_collecting) that it asks.
    Collect(u64),
    /// The connection is back on the kernel, or closed.
    Release(u64),
}

/// From the daemon, about a ticket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// The challenge is answered.
    Hello,
    /// Instead of that: the daemon will not serve this process, for this cause.
    Unavailable(String),
    /// The policy of the connection's namespace allows it.
    Admitted(u64),
    /// Its other end has been found.
    Matched(u64),
    /// It comes with two sockets to the other end, which has never held them, and the two [`memory_files`].
    Introduced {
        /// The connection.
        ticket: u64,
        /// Names the process at the other end.
        process: u64,
        /// Whether this end names the link.
        invites: bool,
    },
    /// The daemon cannot take it on, as this clause says.
    Declined(u64, String),
    /// The policy refuses it, now or later.
    Refused(u64, Refusal),
    /// Something on its way has changed, so the kernel has to carry it again.
    Recalled(u64),
}

/// A [`Request`] or a [`Reply`]. No call blocks.
pub trait Message: Serialize + DeserializeOwned {
    /// Sends it, with at most one descriptor.
    fn send(&self, socket: impl AsFd, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.send_with(socket, file.as_slice())
    }

    /// The same with several.
    fn send_with(&self, socket: impl AsFd, files: &[BorrowedFd<'_>]) -> io::Result<()> {
        let mut bytes = [0; MAX_LEN];
        let bytes = postcard::to_slice(self, &mut bytes).map_err(io::Error::other)?;
        unix::send_bytes(socket, bytes, files)
    }

    /// Takes one, if there is one. Closing its descriptor may block for as long as the sender likes.
    fn receive(socket: impl AsFd) -> io::Result<Option<(Self, Option<OwnedFd>)>> {
        Ok(Self::receive_with(socket, 1)?.map(|(message, mut files)| (message, files.pop())))
    }

    /// The same, where more than `max_files` descriptors are an error. With 0, none is ever opened.
    fn receive_with(
        socket: impl AsFd,
        max_files: usize,
    ) -> io::Result<Option<(Self, Vec<OwnedFd>)>> {
        let mut bytes = [0; MAX_LEN];
        let Some((len, files)) = unix::receive_bytes(socket, &mut bytes, max_files)? else {
            return Ok(None);
        };
        let message = postcard::from_bytes(&bytes[..len]).map_err(io::Error::other)?;
        Ok(Some((message, files)))
    }
}

impl Message for Request {}
impl Message for Reply {}

/// A connection's rings and its link's inboxes. The daemon makes them, so that neither end has to receive
/// descriptors from the other. They have room for the layouts of other versions.
pub fn memory_files() -> io::Result<[OwnedFd; 2]> {
    const LEN: usize = 1 << 20;
    const { assert!(size_of::<Rings>() <= LEN && size_of::<Inboxes>() <= LEN) };
    Ok([sealed_file(FILE_NAME, LEN)?, sealed_file(FILE_NAME, LEN)?])
}

/// Whether a socket's holder has taken no step towards an introduction. A handle shows only an inode's number,
/// and those repeat. So the daemon sees to this at [`Request::Admit`], gives out one ticket for a socket at a
/// time, and believes that ticket's [`Request::Collect`] only if the socket then [`is_collecting`].
pub fn is_flag_lowered(socket: &ListedSocket) -> bool {
    socket.options.map(Step::of_options) == Some(Step::Lowered)
}

/// Whether a socket's holder is waiting for the answer to a [`Request::Collect`].
pub fn is_collecting(socket: &ListedSocket) -> bool {
    socket.options.map(Step::of_options) == Some(Step::Collecting)
}

/// The `SO_MARK` that the daemon must give the socket of [`Request::Hello`], for a process whose
/// connection is from `name`. `None` unless the kernel chose that name (unix(7), "Autobind").
///
/// Anyone may have made the daemon's directory, and a user id means little between containers. But
/// only a process with CAP_NET_ADMIN or CAP_NET_RAW over the program's network namespace can set a
/// mark, and that one can read the program's traffic anyway. An impostor cannot have the true daemon
/// set it, since no two sockets of a namespace have one name.
pub fn challenge(name: &SocketAddrUnix) -> Option<u32> {
    let name = std::str::from_utf8(name.abstract_name()?).ok()?;
    let number = u32::from_str_radix(name, 16).ok()?;
    (number < 1 << 20 && format!("{number:05x}") == name).then_some(number + 1)
}
