//! A listening socket that does not spin while the process has no descriptor left.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrAny, SocketFlags};

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Default)]
pub struct Listener {
    socket: Option<OwnedFd>,
    /// A caller waits whom we cannot take, so the socket stays readable.
    pub is_starved: bool,
}

impl Listener {
    pub fn new(socket: OwnedFd) -> std::io::Result<Self> {
        net::listen(&socket, 4096)?;
        Ok(Self {
            socket: Some(socket),
            is_starved: false,
        })
    }

    pub fn accept(&mut self) -> Option<(OwnedFd, Option<SocketAddrAny>)> {
        let result = net::acceptfrom_with(self.socket.as_ref()?, FLAGS);
        self.is_starved = matches!(
            result,
            Err(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)
        );
        result.ok()
    }

    pub fn descriptor(&self) -> Option<RawFd> {
        self.socket
            .as_ref()
            .filter(|_| !self.is_starved)
            .map(AsRawFd::as_raw_fd)
    }

    pub fn arm(&self, watch: &mut super::Watch) {
        if self.is_starved {
            watch.at_most(std::time::Duration::from_millis(100));
        }
    }
}
