//! The boundary between an endpoint and whatever carries its data.

use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;

use libc::c_int;
use rustix::io::Errno;
use xlio_host::Shadow;
use xlio_netstack::{Readiness, RecvMode};

use crate::Reason;

/// The kernel, a stack or shared memory. No call blocks, and each is given the socket's shadow.
pub(crate) trait DataPath {
    /// `sendmsg`.
    fn send(&mut self, shadow: Shadow<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop>;

    /// `recvmsg`.
    fn recv(
        &mut self,
        shadow: Shadow<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Stop>;

    /// What `poll` would report, leaving out whatever a live UDP shadow reports.
    fn readiness(&mut self, shadow: Shadow<'_>) -> Readiness;

    /// `shutdown`, which by default is left to the kernel.
    fn shutdown(&mut self, _how: Shutdown) -> Result<(), Stop> {
        Err(Stop::HandBack(Reason::ShutDown))
    }

    /// The length of a queue, or `None` if the shadow has the answer.
    fn queued(&mut self, shadow: Shadow<'_>, queue: Queue) -> Option<usize>;
}

/// Why a call on a [`DataPath`] did not complete.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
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

impl Outgoing<'_, '_> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.data.iter().map(|slice| slice.len()).sum()
    }

    /// Refuses what only the kernel's TCP implements.
    #[inline]
    pub(crate) fn check_for_stream(&self) -> Result<(), Stop> {
        let feature = match (self.control.is_empty(), self.flags & libc::MSG_FASTOPEN) {
            (true, 0) => return Ok(()),
            (true, _) => "MSG_FASTOPEN",
            (false, _) => "control messages in a TCP send",
        };
        Err(Stop::HandBack(Reason::Unsupported(feature)))
    }
}

impl Incoming<'_, '_> {
    #[inline]
    pub(crate) fn room(&self) -> usize {
        self.data.iter().map(|slice| slice.len()).sum()
    }

    /// What its flags ask of a stream.
    #[inline]
    pub(crate) fn stream_mode(&self) -> Result<RecvMode, Stop> {
        let has = |flag| self.flags & flag != 0;
        match (has(libc::MSG_PEEK), has(libc::MSG_TRUNC)) {
            _ if has(libc::MSG_ERRQUEUE) => Err(Errno::AGAIN.into()),
            (false, false) => Ok(RecvMode::Consume),
            (true, false) => Ok(RecvMode::Peek),
            (false, true) => Ok(RecvMode::Discard),
            (true, true) => Err(Stop::HandBack(Reason::Unsupported(
                "MSG_PEEK with MSG_TRUNC",
            ))),
        }
    }
}
