//! Who a connection's two ends are, and who is on a Unix socket.

use std::io;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::SocketAddrUnix;
use xlio_host::{LocalPeer, Shadow, SocketFile};
use xlio_shm::PassedFile;
use xlio_shm::unix::{self, Credentials};

use crate::Obstacle;
use crate::unread::Tenant;

/// What a user with no id in our user namespace shows as.
const OVERFLOW_UID: u32 = 65_534;
const SO_PEERPIDFD: libc::c_int = 77;
const PIDFS_MAGIC: u64 = 0x5049_4446;

/// The two sockets of a connection within one network namespace.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub(crate) own: SocketFile,
    pub(crate) peer: LocalPeer,
    /// Whether the owner of the peer's socket has an id in our user namespace.
    pub(crate) knows_user: bool,
}

impl Ends {
    pub(crate) fn new(shadow: Shadow<'_>, peer: LocalPeer) -> io::Result<Self> {
        Ok(Self {
            own: SocketFile::of(shadow)?,
            peer,
            knows_user: peer.uid.is_some_and(is_mapped),
        })
    }

    /// With what the kernel says of the peer now.
    pub(crate) fn refreshed(&self, shadow: Shadow<'_>) -> Result<Self, Obstacle> {
        let is_same = |it: &LocalPeer| it.inode == self.peer.inode && it.established;
        let peer = shadow.local_peer()?.filter(is_same);
        let peer = peer.ok_or(Obstacle::PeerAbsent)?;
        Ok(Self { peer, ..*self })
    }

    /// Whom an invitation to the peer is charged to.
    pub(crate) fn tenant(&self) -> Tenant {
        let is_other = |&uid: &u32| uid != rustix::process::getuid().as_raw();
        self.peer.uid.filter(is_other)
    }

    /// Where we listen, if we come first.
    pub(crate) fn own_name(&self) -> io::Result<SocketAddrUnix> {
        name(self.own.inode, self.peer.inode)
    }

    pub(crate) fn peers_name(&self) -> io::Result<SocketAddrUnix> {
        name(self.peer.inode, self.own.inode)
    }
}

fn name(listener: u64, caller: u64) -> io::Result<SocketAddrUnix> {
    // The 2 is the version of everything in this crate that the two ends share.
    let name = format!("xlio-local-2-{listener:x}-{caller:x}");
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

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
}

/// Whether a caller's descriptor is a handle of the peer's socket.
pub(crate) fn is_handle_of(peer: &LocalPeer, file: PassedFile) -> bool {
    let is_peers = |it: SocketFile| it.inode == peer.inode && Some(it.uid) == peer.uid;
    let is_handle = fcntl_getfl(&file).is_ok_and(|flags| flags.contains(OFlags::PATH))
        && SocketFile::of(&file).is_ok_and(is_peers);
    if is_handle {
        file.close_now();
    }
    is_handle
}

/// Whether an id stands for one user.
pub(crate) fn is_mapped(uid: u32) -> bool {
    uid != OVERFLOW_UID
        || std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}
