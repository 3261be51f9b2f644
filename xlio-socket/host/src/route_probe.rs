//! A route lookup for a process that may not open netlink sockets.
//!
//! Connecting a UDP socket sends nothing, but has the kernel find a route and choose a source address.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use rustix::net::SocketType;

use crate::shadow::socket_for;
use crate::{PrivateFd, Shadow, canonical};

/// Its sockets, for IPv4 and IPv6, stay open from their first use.
#[derive(Debug, Default)]
pub(crate) struct RouteProbe([Option<PrivateFd>; 2]);

impl RouteProbe {
    /// Whether the kernel would deliver packets for this address to the host itself.
    pub fn is_local(&mut self, address: SocketAddr) -> bool {
        let to = match canonical(address) {
            plain @ SocketAddr::V4(_) => plain,
            SocketAddr::V6(_) => address,
        };
        // Packets to one of the host's addresses come from that address, or from 127.0.0.1.
        self.source_for(to).is_ok_and(|source| {
            source.ip() == to.ip() || (source.ip().is_loopback() && to.ip().is_loopback())
        })
    }

    fn source_for(&mut self, to: SocketAddr) -> io::Result<SocketAddr> {
        let socket = match &mut self.0[usize::from(to.is_ipv6())] {
            Some(socket) => socket,
            empty => empty.insert(PrivateFd::copy_of(socket_for(
                to,
                SocketType::DGRAM,
                None,
            )?)?),
        };
        rustix::net::connect(&*socket, &to)?;
        let source = Shadow(socket.as_fd()).local();
        // This frees its port, and has the next lookup choose a source afresh.
        rustix::net::connect_unspec(&*socket)?;
        source
    }
}
