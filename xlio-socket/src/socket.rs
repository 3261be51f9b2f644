//! The boundary between an endpoint and a path outside the kernel.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::BorrowedFd;

use libc::c_int;
use rustix::io::Errno;
use xlio_netstack::Readiness;

use crate::Reason;

/// A socket outside the kernel. No call blocks, and each is given the socket's shadow.
pub trait Socket {
    /// `sendmsg`.
    fn send(&mut self, shadow: BorrowedFd<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop>;

    /// `recvmsg`.
    fn recv(
        &mut self,
        shadow: BorrowedFd<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Stop>;

    /// What `poll` would report, leaving out whatever a live UDP shadow reports.
    fn readiness(&mut self, shadow: BorrowedFd<'_>) -> Readiness;

    /// `shutdown`.
    fn shutdown(&mut self, how: Shutdown) -> Result<(), Stop>;

    /// The length of a queue, or `None` if the shadow has the answer.
    fn queued(&mut self, shadow: BorrowedFd<'_>, queue: Queue) -> Option<usize>;
}

/// Why a call on a [`Socket`] did not complete.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// It failed, or with [`Errno::AGAIN`] would block.
    Failed(Errno),
    /// Only the kernel can do it: hand the socket back.
    HandBack(Reason),
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

/// One of a socket's queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queue {
    /// `FIONREAD`.
    Unread,
    /// `SIOCOUTQ`.
    Unacknowledged,
    /// `SIOCOUTQNSD`.
    Unsent,
}

/// The arguments of `sendmsg`.
#[derive(Debug)]
pub struct Outgoing<'a, 'data> {
    /// The payload. A call that sends part of it advances past that part.
    pub data: &'a mut [IoSlice<'data>],
    /// A `sockaddr`, or empty.
    pub name: &'a [u8],
    /// Control messages.
    pub control: &'a [u8],
    /// `MSG_*` flags.
    pub flags: c_int,
}

/// The arguments of `recvmsg`.
#[derive(Debug)]
pub struct Incoming<'a, 'data> {
    /// Room for the payload. A call that is left to wait for more advances past what it has.
    pub data: &'a mut [IoSliceMut<'data>],
    /// Room for the sender's `sockaddr`.
    pub name: &'a mut [u8],
    /// Room for control messages.
    pub control: &'a mut [u8],
    /// `MSG_*` flags.
    pub flags: c_int,
}

/// The results of `recvmsg`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// What the call returns.
    pub len: usize,
    /// The whole length of the sender's `sockaddr`.
    pub name_len: usize,
    /// Bytes of control messages.
    pub control_len: usize,
    /// `MSG_*` flags.
    pub flags: c_int,
}

impl Received {
    pub(crate) fn bytes(len: usize) -> Self {
        Self {
            len,
            ..Self::default()
        }
    }
}

/// The `SOL_SOCKET` options that TCP and UDP alike may have outside the kernel.
pub(crate) fn supports(name: c_int) -> bool {
    use libc::*;
    matches!(
        name,
        SO_REUSEADDR
            | SO_REUSEPORT
            | SO_KEEPALIVE
            | SO_LINGER
            | SO_SNDBUF
            | SO_RCVBUF
            | SO_SNDBUFFORCE
            | SO_RCVBUFFORCE
            | SO_RCVLOWAT
            | SO_RCVTIMEO
            | SO_SNDTIMEO
            | SO_BINDTODEVICE
            | SO_BINDTOIFINDEX
            | SO_MARK
            | SO_PRIORITY
            | SO_BROADCAST
            | SO_BUSY_POLL
            | SO_INCOMING_CPU
            | SO_DEBUG
            | SO_ATTACH_REUSEPORT_CBPF
            | SO_ATTACH_REUSEPORT_EBPF
    )
}
