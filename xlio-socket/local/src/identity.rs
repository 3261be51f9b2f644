//! Whether the process on a Unix socket is the other end of a TCP connection.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use xlio_host::{LocalPeer, Shadow, SocketFile};
use xlio_shm::unix::{self, Credentials};

/// What a user with no id in our user namespace shows as.
const OVERFLOW_UID: u32 = 65_534;
const SO_PEERPIDFD: libc::c_int = 77;
const PIDFS_MAGIC: u64 = 0x5049_4446;

/// The process at the other end of a Unix socket.
pub(crate) struct Identity {
    pub(crate) uid: u32,
    /// A name for it, where the kernel can give us one.
    pub(crate) process: Option<u64>,
}

impl Identity {
    pub(crate) fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let Credentials { uid, pid } = unix::credentials(socket)?;
        // A process in another PID namespace has no number here, but since Linux 6.9 it has an inode.
        let inode = || {
            // SAFETY: the option makes a new descriptor.
            let pidfd = unsafe {
                OwnedFd::from_raw_fd(Shadow(socket).int(libc::SOL_SOCKET, SO_PEERPIDFD).ok()?)
            };
            (rustix::fs::fstatfs(&pidfd).ok()?.f_type as u64 == PIDFS_MAGIC)
                .then_some(rustix::fs::fstat(&pidfd).ok()?.st_ino | 1 << 63)
        };
        let process = pid.map(|pid| pid as u64).or_else(inode);
        Ok(Self { uid, process })
    }

    /// Whether it runs as the owner of the peer's socket.
    pub(crate) fn owns(&self, peer: &LocalPeer) -> bool {
        peer.uid == Some(self.uid) && is_mapped(self.uid)
    }
}

/// Whether a caller's descriptor is a handle of the peer's socket.
pub(crate) fn is_handle_of(peer: &LocalPeer, file: &OwnedFd) -> bool {
    SocketFile::of(file).is_ok_and(|file| file.inode == peer.inode && Some(file.uid) == peer.uid)
}

/// Whether an id stands for one user.
pub(crate) fn is_mapped(uid: u32) -> bool {
    uid != OVERFLOW_UID
        || std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}
