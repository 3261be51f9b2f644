//! The sockets by which the daemon joins two ends.
//!
//! A link takes two pairs. Each end is sent its half of one, in which its half of the other is the first
//! message, so that neither end has ever held a socket of the other's.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use xlio_host::PrivateFd;
use xlio_shm::{Foreign, PeerSocket, unix};

use crate::link::Sockets;

/// One for each end's [`Reply::Introduced`](super::Reply::Introduced).
pub fn introduction() -> io::Result<[Foreign<OwnedFd>; 2]> {
    let (controls, doorbells) = (unix::pair()?, unix::pair()?);
    unix::send(&controls.0, 0, &[doorbells.0.as_fd()])?;
    unix::send(&controls.1, 0, &[doorbells.1.as_fd()])?;
    Ok([controls.0, controls.1].map(Foreign::new))
}

/// Takes an end's part of an [`introduction`].
pub(super) fn unpack(control: OwnedFd) -> io::Result<Sockets> {
    let keep = |socket: PeerSocket<OwnedFd>| socket.renumber(|it| PrivateFd::one_of_many(it));
    let control = keep(PeerSocket::new(control))?;
    let doorbell = unix::receive_number(&control, 1)?.and_then(|(_, mut files)| files.pop());
    let doorbell = doorbell.map(PeerSocket::new).map(keep).transpose()?;
    Ok(Sockets { control, doorbell })
}
