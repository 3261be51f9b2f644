//! One connection to the daemon, which counts only once the daemon has answered its challenge.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::net::{self, SocketAddrUnix};
use rustix::process::geteuid;
use xlio_host::sync::{poll, readable};
use xlio_host::{PrivateFd, Shadow};
use xlio_shm::{Foreign, PeerSocket, unix};

use super::{Message, Reply, Request, challenge};
use crate::identity::is_mapped;

pub(super) struct Session {
    socket: PeerSocket<PrivateFd>,
    /// The socket that the daemon has yet to mark, and the mark.
    challenge: Option<(Foreign<PrivateFd>, u32)>,
}

impl Session {
    pub(super) fn connect(path: &Path) -> io::Result<Self> {
        let socket = PeerSocket::new(PrivateFd::copy_of(unix::socket()?)?);
        unix::allow_files(&socket, false);
        net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        let mark = challenge(&net::getsockname(&socket)?.try_into()?);
        let mark = mark.ok_or(io::ErrorKind::AddrNotAvailable)?;
        net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        // An impostor could leave the probe unread, and it would count against our user for good.
        let uid = unix::credentials(&socket)?.uid;
        if uid != 0 && uid != geteuid().as_raw() && is_mapped(uid) {
            return Err(io::Error::other(format!(
                "user {uid} listens there; remove its socket, and start the daemon as root"
            )));
        }
        let probe = Foreign::new(PrivateFd::copy_of(unix::socket()?)?);
        // If the daemon has already turned us away, its cause is still there to read.
        let _ = Request::Hello.send(&socket, Some(probe.as_fd()));
        Ok(Self {
            socket,
            challenge: Some((probe, mark)),
        })
    }

    pub(super) fn is_proven(&self) -> bool {
        self.challenge.is_none()
    }

    /// The network namespace whose sockets the daemon looks at.
    pub(super) fn namespace(&self) -> u64 {
        Shadow(self.socket.as_fd()).namespace()
    }

    pub(super) fn send(&self, request: &Request, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        request.send(&self.socket, file)
    }

    /// Waits for a reply, for at most that long.
    pub(super) fn wait(&self, most: Duration) {
        let _ = poll(&mut [readable(self.socket.as_fd().as_raw_fd())], Some(most));
    }

    /// The next reply of a proven daemon. An error ends the session, and says what to change.
    pub(super) fn receive(&mut self) -> Result<Option<(Reply, Vec<OwnedFd>)>, String> {
        let received = Reply::receive_with(
            &self.socket,
            if self.is_proven() { unix::MAX_FILES } else { 0 },
        );
        let received = received.map_err(|error| match error.raw_os_error() {
            Some(libc::ETOOMANYREFS) => {
                "the process has no descriptor for its answer; raise `ulimit -n`"
            }
            _ => "it has gone; start it again",
        })?;
        let (Some((reply, _)), Some((probe, mark))) = (&received, &self.challenge) else {
            return Ok(received);
        };
        let found = Shadow(probe.as_fd()).get(libc::SOL_SOCKET, libc::SO_MARK);
        match reply {
            Reply::Hello if found.ok() == Some(*mark) => {
                (self.challenge.take().into_iter()).for_each(|(probe, _)| probe.close_now());
                unix::allow_files(&self.socket, true);
                Ok(received)
            }
            // Anyone may have written this.
            Reply::Unavailable(cause) => Err(format!("it says {cause:.200?}")),
            _ => Err(
                "what listens there has not proved CAP_NET_ADMIN over this network namespace; \
                 remove it, and start the daemon as root"
                    .into(),
            ),
        }
    }
}
