//! A listening socket that does not spin while the process has no descriptor left.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrAny, SocketFlags};

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Default)]
pub struct Listener {
    socket: Option<OwnedFd>,
    /// A connection waits that cannot be accepted, so the socket stays readable.
    pub lacks_descriptors: bool,
}

impl Listener {
    pub fn new(socket: OwnedFd) -> std::io::Result<Self> {
        net::listen(&socket, 4096)?;
        Ok(Self {
            socket: Some(socket),
            lacks_descriptors: false,
        })
    }

    pub fn accept(&mut self) -> Option<(OwnedFd, Option<SocketAddrAny>)> {
        let result = net::acceptfrom_with(self.socket.as_ref()?, FLAGS);
        let was_lacking = self.lacks_descriptors;
        self.lacks_descriptors = matches!(
            result,
            Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)
        );
        if let (Err(error), true, false) = (&result, self.lacks_descriptors, was_lacking) {
            tracing::warn!(
                "cannot accept a peer: {error}; `ulimit -n` raises the limit on descriptors"
            );
        }
        result.ok()
    }

    pub fn descriptor(&self) -> Option<RawFd> {
        self.socket
            .as_ref()
            .filter(|_| !self.lacks_descriptors)
            .map(AsRawFd::as_raw_fd)
    }

    pub fn arm(&self, watch: &mut super::Watch) {
        if self.lacks_descriptors {
            watch.at_most(std::time::Duration::from_millis(100));
        }
    }
}
