//! What a group tells its caller.

use crate::{Errno, RecvBuf, SendBuf, SocketId};

/// Something that happened to a socket.
#[derive(Debug)]
#[non_exhaustive]
pub struct Event {
    /// The socket.
    pub socket: SocketId,
    /// The socket's [token](crate::Group::set_token).
    pub token: u64,
    /// What happened.
    pub kind: EventKind,
}

/// What an [`Event`] says.
#[derive(Debug)]
#[non_exhaustive]
pub enum EventKind {
    /// An outgoing connection is ready to send.
    Established,
    /// This listener has a new connection, which is ready to send.
    Accepted(SocketId),
    /// The next bytes of the stream.
    Received(RecvBuf),
    /// The peer has acknowledged a [send](crate::Group::send), unless the connection has failed or was reset.
    Sent(SendBuf),
    /// The same for [`send_raw`](crate::Group::send_raw), with its tag.
    Completed(u64),
    /// The send that gave `ENOMEM` would fit now.
    Writable,
    /// The peer has sent all that it will. Sending still works.
    Closed,
    /// The connection is lost, and should be [closed](crate::Group::close).
    Failed(Errno),
    /// A closed socket is gone, and its id is stale.
    Terminated,
}
