//! How a server that starts again learns that a keeper is taking over the connections of its last run.
//!
//! Each of those holds the port against `bind` for some microseconds, even with `SO_REUSEADDR`. The notice is
//! a raw socket of an unused protocol. Like a port it belongs to the network namespace, and Linux lists it to
//! everyone there. Only a process with CAP_NET_RAW can make one.

use std::num::NonZeroU32;
use std::os::fd::{AsFd, OwnedFd};

use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType};

use crate::{Shadow, filter};

/// One of the two for experiments (RFC 3692 section 2.1).
const PROTOCOL: NonZeroU32 = NonZeroU32::new(254).unwrap();

/// It stands until it is dropped.
pub struct TakeoverNotice {
    _socket: OwnedFd,
}

impl TakeoverNotice {
    pub(crate) fn post() -> Option<Self> {
        let (family, protocol) = (AddressFamily::INET, Some(Protocol::from_raw(PROTOCOL)));
        let socket =
            rustix::net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, protocol);
        let socket = socket.ok()?;
        let _ = filter::drop_all(Shadow(socket.as_fd()));
        Some(Self { _socket: socket })
    }

    /// Whether any keeper in this network namespace has posted one.
    pub fn is_posted() -> bool {
        // The protocol stands where other sockets have their port.
        let local = format!(": 00000000:{PROTOCOL:04X} ");
        std::fs::read_to_string("/proc/thread-self/net/raw").is_ok_and(|it| it.contains(&local))
    }
}
