//! Connecting a socket in repair mode to a peer that has no route.
//!
//! Linux keeps a connection that loses its route, but makes none without one. With a source route it
//! looks up only the first hop, so a socket can connect by way of an address of this host. Repair mode
//! sends nothing, and the option is gone before the socket is live.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use libc::{IP_TRANSPARENT, IPPROTO_IP, IPPROTO_IPV6, SO_BINDTOIFINDEX, SOL_SOCKET};

use super::Ends;
use crate::{Shadow, canonical};

const LOOPBACK_IFINDEX: u32 = 1;

/// Binds and connects a disconnected socket, and leaves it with no cached route.
pub(super) fn connect(shadow: Shadow<'_>, ends: Ends) -> io::Result<()> {
    // Its address may be gone too.
    let was_transparent = shadow.int(IPPROTO_IP, IP_TRANSPARENT)?;
    shadow.set(IPPROTO_IP, IP_TRANSPARENT, &1)?;
    let connected = super::bind(shadow, ends.local).and_then(|()| {
        let device: u32 = shadow.get(SOL_SOCKET, SO_BINDTOIFINDEX)?;
        // A socket that was bound to a port alone takes its address from the route, so that comes first.
        let connected =
            connect_via(shadow, ends.remote, canonical(ends.local).ip()).or_else(|_| {
                shadow.set(SOL_SOCKET, SO_BINDTOIFINDEX, &LOOPBACK_IFINDEX)?;
                connect_via(shadow, ends.remote, loopback(ends.local).ip())
            });
        // This also drops the cached route, even if the device stays the same.
        shadow.set(SOL_SOCKET, SO_BINDTOIFINDEX, &device)?;
        connected
    });
    shadow.set(IPPROTO_IP, IP_TRANSPARENT, &was_transparent)?;
    connected?;
    match shadow.local()?.ip() == ends.local.ip() {
        true => Ok(()),
        false => Err(io::ErrorKind::AddrNotAvailable.into()),
    }
}

/// False for a socket that was connected here and has not sent since.
pub(crate) fn has_cached_route(shadow: Shadow<'_>, ends: Ends) -> bool {
    match canonical(ends.local) {
        SocketAddr::V4(_) => shadow.int(IPPROTO_IP, libc::IP_MTU).is_ok(),
        SocketAddr::V6(_) => shadow.int(IPPROTO_IPV6, libc::IPV6_MTU).is_ok(),
    }
}

/// Where to route a segment that is played to a socket, whose address may be gone if it has no route.
pub(super) fn destination(ends: Ends, has_route: bool) -> SocketAddr {
    match has_route {
        true => ends.local,
        false => loopback(ends.local),
    }
}

fn loopback(like: SocketAddr) -> SocketAddr {
    match canonical(like) {
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, 0).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, 0).into(),
    }
}

fn connect_via(shadow: Shadow<'_>, mut remote: SocketAddr, hop: IpAddr) -> io::Result<()> {
    let (level, name, option) = match hop {
        // No Operation, and a Loose Source Route of 7 bytes with its pointer at the hop (RFC 791).
        IpAddr::V4(hop) => {
            let option = [&[1, 131, 7, 4][..], &hop.octets()];
            (IPPROTO_IP, libc::IP_OPTIONS, option.concat())
        }
        // A Segment Routing Header with one segment left. The kernel puts the peer in the first (RFC 8754).
        IpAddr::V6(hop) => {
            let option = [&[0, 4, 4, 1, 1, 0, 0, 0][..], &[0; 16], &hop.octets()];
            (IPPROTO_IPV6, libc::IPV6_RTHDR, option.concat())
        }
    };
    // The socket's device stands for the scope.
    if let SocketAddr::V6(remote) = &mut remote {
        remote.set_scope_id(0);
    }
    shadow.set(level, name, &option[..])?;
    let connected = rustix::net::connect(shadow, &remote);
    shadow.set(level, name, &option[..0])?;
    Ok(connected?)
}
