//! A stand-in that swallows a connection's segments while its socket is disconnected.
//!
//! Without one the kernel would answer them with a reset.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use libc::{IPPROTO_TCP, SO_BINDTOIFINDEX, SOL_SOCKET};
use rustix::net::SocketType;

use super::{Ends, REPAIR_ON};
use crate::error::Step;
use crate::shadow::socket_for;
use crate::{Error, Shadow, filter};

/// Swallows segments until it is dropped.
pub(super) struct Guard {
    _socket: Option<OwnedFd>,
}

impl Guard {
    /// Takes the same steps that the shadow will, so a failure here leaves the shadow as it was.
    pub(super) fn raise(shadow: Shadow<'_>, ends: Ends, interface: u32) -> Result<Self, Error> {
        let socket = match socket_for(ends.local, SocketType::STREAM, None) {
            Ok(socket) => socket,
            // The small risk of a reset is better than losing the connection for certain.
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                return Ok(Self { _socket: None });
            }
            Err(error) => return Err(error).step("socket"),
        };
        let guard = Shadow(socket.as_fd());
        let device = shadow
            .int(SOL_SOCKET, SO_BINDTOIFINDEX)
            .step("SO_BINDTOIFINDEX")?;
        prepare(guard, shadow, ends, device).step("binding its address")?;
        if device == 0 {
            twin(guard, shadow, ends, interface).step("routing to its peer")?;
        } else {
            listener(guard, ends, device).step("routing to its peer")?;
        }
        Ok(Self {
            _socket: Some(socket),
        })
    }
}

fn prepare(guard: Shadow<'_>, shadow: Shadow<'_>, ends: Ends, device: i32) -> io::Result<()> {
    filter::drop_all(guard)?;
    guard.set(IPPROTO_TCP, libc::TCP_REPAIR, &REPAIR_ON)?;
    guard.set(SOL_SOCKET, SO_BINDTOIFINDEX, &device)?;
    if ends.local.is_ipv6() {
        guard.set(libc::IPPROTO_IPV6, libc::IPV6_V6ONLY, &0)?;
    }
    for (level, name) in [
        (SOL_SOCKET, libc::SO_MARK),
        (libc::IPPROTO_IP, libc::IP_TRANSPARENT),
        (libc::IPPROTO_IP, libc::IP_FREEBIND),
    ] {
        if let Ok(value @ 1..) = shadow.get::<u32>(level, name) {
            guard.set(level, name, &value)?;
        }
    }
    Ok(rustix::net::bind(guard, &ends.local)?)
}

/// A second connection with the same addresses, which disturbs no other flow.
///
/// The kernel lets a socket with no device connect beside one that is bound to a device, so the
/// two take turns at being bound.
fn twin(guard: Shadow<'_>, shadow: Shadow<'_>, ends: Ends, interface: u32) -> io::Result<()> {
    shadow.set(SOL_SOCKET, SO_BINDTOIFINDEX, &interface)?;
    let connected = rustix::net::connect(guard, &ends.remote);
    shadow.set(SOL_SOCKET, SO_BINDTOIFINDEX, &0)?;
    connected?;
    guard.set(SOL_SOCKET, SO_BINDTOIFINDEX, &interface)
}

/// For a socket that has a device of its own. While it stands it also drops SYNs for the port.
fn listener(guard: Shadow<'_>, ends: Ends, device: i32) -> io::Result<()> {
    let probe = socket_for(ends.local, SocketType::DGRAM, None)?;
    Shadow(probe.as_fd()).set(SOL_SOCKET, SO_BINDTOIFINDEX, &device)?;
    rustix::net::connect(probe, &ends.remote)?;
    Ok(rustix::net::listen(guard, 1)?)
}
