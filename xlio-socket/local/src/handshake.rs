//! Two ends that have found each other agree on a channel's memory and link.
//!
//! One greets the other, which answers with an invitation. Between two ends that the daemon has introduced, the
//! daemon has made the memory. Otherwise the invitation brings it, and its descriptors are [inspected](xlio_shm::Inspector)
//! first. An end that cannot inspect says so, and is greeted in turn. So is one that cannot be sent descriptors just now.

use std::os::fd::AsFd;

use xlio_shm::unix;

use crate::Obstacle;
use crate::daemon::{DaemonsMemory, Introduction};
use crate::flag::Flag;
use crate::identity::Peer;
use crate::link::Sockets;

pub(crate) struct Handshake {
    /// A listener's, which stays raised until the caller has answered.
    pub(crate) flag: Option<Flag>,
    pub(crate) sockets: Sockets,
    pub(crate) peer: Peer,
    pub(crate) daemons_memory: Option<DaemonsMemory>,
    pub(crate) has_greeted: bool,
    /// Whether the peer's descriptors need no inspection, once we have asked.
    pub(crate) is_trusted: bool,
}

impl Handshake {
    /// With the peer that is known to be at the other end of `sockets`.
    pub(crate) fn direct(sockets: Sockets, flag: Option<Flag>) -> Result<Self, Obstacle> {
        Ok(Self {
            flag,
            peer: Peer::at(sockets.control.as_fd())?,
            sockets,
            daemons_memory: None,
            has_greeted: false,
            is_trusted: false,
        })
    }

    pub(crate) fn introduced(introduction: Introduction) -> Self {
        Self {
            flag: None,
            sockets: introduction.sockets,
            // No descriptor is sent to it.
            peer: Peer {
                process: Some(introduction.process),
                tenant: None,
            },
            daemons_memory: Some(introduction.memory),
            has_greeted: false,
            is_trusted: false,
        }
    }

    pub(crate) fn user(&self) -> Result<u32, Obstacle> {
        Ok(unix::credentials(&self.sockets.control)?.uid)
    }
}
