//! The states of a socket, each with its data path.
//!
//! ```text
//! Kernel --admit, adopt--> Stream or Datagrams --hand back--> Kernel
//! Kernel --pair----------> Local               --hand back--> Kernel
//! ```
//!
//! In a child process those three become `Parent`, until the parent has handed the socket back.

use std::net::Shutdown;

use xlio_host::Shadow;
use xlio_local::Offer;
use xlio_netstack::Readiness;

use super::attempts::Attempts;
use crate::data_path::{DataPath, Stop};
use crate::datagram::Datagrams;
use crate::kernel::Kernel;
use crate::local::LocalStream;
use crate::stream::Stream;
use crate::{Incoming, Outgoing, Place, Queue, Reason, Received};

pub(super) enum State {
    Kernel(OnKernel),
    /// TCP on an engine. The shadow is parked.
    Stream(Box<Stream>),
    /// UDP on the engines, beside its shadow.
    Datagrams(Box<Datagrams>),
    /// TCP on shared memory.
    Local(LocalStream),
    /// Adopted by the process that we were forked from.
    Parent(Place),
}

pub(super) struct OnKernel {
    pub(super) reason: Reason,
    pub(super) attempts: Attempts,
    /// What it has offered to a peer on this host, which may come later.
    pub(super) offer: Offer,
}

impl State {
    pub(super) fn kernel(reason: Reason, attempts: Attempts) -> Self {
        let offer = Offer::default();
        Self::Kernel(OnKernel {
            reason,
            attempts,
            offer,
        })
    }

    pub(super) fn place(&self) -> Place {
        match self {
            Self::Kernel(_) => Place::Kernel,
            Self::Stream(_) | Self::Local(_) => Place::User,
            Self::Datagrams(_) => Place::Both,
            Self::Parent(place) => *place,
        }
    }

    /// The engines or the poll set that it is on, as a bit for each number.
    pub(super) fn engines(&self) -> u64 {
        match self {
            Self::Stream(stream) => 1 << stream.interface().engine_number,
            Self::Datagrams(datagrams) => datagrams.engines(),
            Self::Local(stream) => 1 << stream.engine_number(),
            _ => 0,
        }
    }

    /// A connection's sends and receives since it came to the kernel or a ring.
    pub(super) fn calls(&self) -> u32 {
        match self {
            Self::Kernel(on_kernel) => on_kernel.attempts.calls,
            Self::Stream(stream) => stream.calls,
            _ => 0,
        }
    }

    /// Whether this process carries it.
    pub(super) fn is_adopted(&self) -> bool {
        !matches!(self, Self::Kernel(_) | Self::Parent(_))
    }

    /// Its tries at adoption, if it is on the kernel.
    #[inline]
    pub(super) fn attempts(&mut self) -> Option<&mut Attempts> {
        match self {
            Self::Kernel(on_kernel) => Some(&mut on_kernel.attempts),
            _ => None,
        }
    }
}

/// Calls the state's data path, with static dispatch.
macro_rules! dispatch {
    ($state:expr, $($call:tt)+) => {
        match $state {
            State::Stream(path) => path.$($call)+,
            State::Datagrams(path) => path.$($call)+,
            State::Local(path) => path.$($call)+,
            State::Kernel(_) | State::Parent(_) => Kernel.$($call)+,
        }
    };
}

impl DataPath for State {
    #[inline]
    fn send(&mut self, shadow: Shadow<'_>, message: &Outgoing<'_, '_>) -> Result<usize, Stop> {
        dispatch!(self, send(shadow, message))
    }

    #[inline]
    fn recv(
        &mut self,
        shadow: Shadow<'_>,
        message: &mut Incoming<'_, '_>,
    ) -> Result<Received, Stop> {
        dispatch!(self, recv(shadow, message))
    }

    #[inline]
    fn readiness(&mut self, shadow: Shadow<'_>) -> Readiness {
        dispatch!(self, readiness(shadow))
    }

    fn shutdown(&mut self, how: Shutdown) -> Result<(), Stop> {
        dispatch!(self, shutdown(how))
    }

    fn queued(&mut self, shadow: Shadow<'_>, queue: Queue) -> Option<usize> {
        dispatch!(self, queued(shadow, queue))
    }
}
