//! How a server that starts again learns that a keeper is taking over the connections of its last run.
//!
//! Each of those holds the port against `bind` for some microseconds, even with `SO_REUSEADDR`. The notice is
//! an abstract socket name, which like a port belongs to the network namespace. Anyone may take that name,
//! which only has a failing `bind` tried for a little longer.

use std::os::fd::OwnedFd;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// It stands until it is dropped.
#[derive(Default)]
pub struct TakeoverNotice(Option<OwnedFd>);

fn socket_and_name() -> Option<(OwnedFd, SocketAddrUnix)> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::DGRAM);
    let socket = rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None).ok()?;
    Some((
        socket,
        SocketAddrUnix::new_abstract_name(b"xlio-takeover").ok()?,
    ))
}

impl TakeoverNotice {
    /// Call before each step, since another keeper's notice may have stood in for ours until now.
    pub(crate) fn post(&mut self) {
        if self.0.is_none()
            && let Some((socket, name)) = socket_and_name()
            && rustix::net::bind(&socket, &name).is_ok()
        {
            // Nobody can then park descriptors in it.
            let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Read);
            self.0 = Some(socket);
        }
    }

    /// Whether any keeper in this network namespace has posted one.
    pub fn is_posted() -> bool {
        socket_and_name().is_some_and(|(socket, name)| rustix::net::connect(socket, &name).is_ok())
    }
}
