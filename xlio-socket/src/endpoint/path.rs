//! The paths, behind one [`Socket`] with static dispatch.

use std::net::Shutdown;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use xlio_host::PrivateFd;
use xlio_netstack::Readiness;

use crate::datagram::Datagrams;
use crate::kernel;
use crate::local::LocalStream;
use crate::stream::Stream;
use crate::{Incoming, Outgoing, Place, Queue, Reason, Received, Socket, Stop};

pub(super) enum Path {
    Kernel(Reason),
    Stream(Box<Stream>),
    Datagrams(Box<Datagrams>),
    Local(LocalStream),
    /// Adopted by the process that we were forked from, which this line reaches.
    Foreign(Place, Option<Arc<PrivateFd>>),
}

impl Path {
    pub(super) fn place(&self) -> Place {
        match self {
            Self::Kernel(_) => Place::Kernel,
            Self::Stream(_) | Self::Local(_) => Place::User,
            Self::Datagrams(_) => Place::Both,
            Self::Foreign(place, _) => *place,
        }
    }

    /// Whether this process carries it.
    pub(super) fn is_ours(&self) -> bool {
        !matches!(self, Self::Kernel(_) | Self::Foreign(..))
    }
}

macro_rules! dispatch {
    ($path:expr, $socket:ident => $call:expr, $otherwise:expr) => {
        match $path {
            Path::Stream($socket) => $call,
            Path::Datagrams($socket) => $call,
            Path::Local($socket) => $call,
            Path::Kernel(_) | Path::Foreign(..) => $otherwise,
        }
    };
}

impl Socket for Path {
    #[inline]
    fn send(&mut self, shadow: BorrowedFd<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop> {
        dispatch!(self, socket => socket.send(shadow, message), Ok(kernel::send(shadow, message)?))
    }

    #[inline]
    fn recv(
        &mut self,
        shadow: BorrowedFd<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Stop> {
        dispatch!(self, socket => socket.recv(shadow, message), Ok(kernel::recv(shadow, message)?))
    }

    #[inline]
    fn readiness(&mut self, shadow: BorrowedFd<'_>) -> Readiness {
        dispatch!(self, socket => socket.readiness(shadow), kernel::readiness(shadow))
    }

    fn shutdown(&mut self, how: Shutdown) -> Result<(), Stop> {
        dispatch!(self, socket => socket.shutdown(how), Err(Stop::HandBack(Reason::SHUT_DOWN)))
    }

    fn queued(&mut self, shadow: BorrowedFd<'_>, queue: Queue) -> Option<usize> {
        dispatch!(self, socket => socket.queued(shadow, queue), None)
    }
}
