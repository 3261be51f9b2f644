//! Who a connection's two ends are, and who is on a Unix socket.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::{fstat, fstatfs, stat};
use rustix::net::SocketAddrUnix;
use rustix::process::{getpid, getuid};
use xlio_host::{LocalPeer, Shadow};
use xlio_shm::unix::{self, Credentials};

use crate::flag::Form;
use crate::unread::Tenant;

/// What a user with no id in our user namespace shows as.
const OVERFLOW_UID: u32 = 65_534;
const SO_PEERPIDFD: libc::c_int = 77;
const PIDFS_MAGIC: u64 = 0x5049_4446;
const PIDFD_GET_PID_NAMESPACE: libc::c_int = 0xff05;

/// The two sockets of a connection within one network namespace. Their inodes only make the names, and prove nothing.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    own: u64,
    peer: u64,
    /// The form in which this end can see its peer's flag.
    pub(crate) form: Form,
}

impl Ends {
    pub(crate) fn new(shadow: Shadow<'_>, peer: &LocalPeer) -> io::Result<Self> {
        Ok(Self {
            own: fstat(shadow)?.st_ino,
            peer: peer.inode,
            form: peer.options.map_or(Form::Timer, |_| Form::Options),
        })
    }

    /// Whether this end is the one to call if both listen.
    pub(crate) fn is_lower(&self) -> bool {
        self.own <= self.peer
    }

    /// Where we listen, if we come first.
    pub(crate) fn own_name(&self) -> io::Result<SocketAddrUnix> {
        name(self.own, self.peer, self.form)
    }

    /// Where the peer listens, if it needs this form.
    pub(crate) fn peers_name(&self, form: Form) -> io::Result<SocketAddrUnix> {
        name(self.peer, self.own, form)
    }
}

fn name(listener: u64, caller: u64, form: Form) -> io::Result<SocketAddrUnix> {
    // The 3 is the version of the steps up to the first message, which has the version of all the rest.
    let suffix = if form == Form::Timer { "-timer" } else { "" };
    let name = format!("xlio-local-3-{listener:x}-{caller:x}{suffix}");
    Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

/// The process at the other end of a connection.
#[derive(Clone, Copy)]
pub(crate) struct Peer {
    /// A name for it, where the kernel or the daemon can give us one.
    pub(crate) process: Option<u64>,
    /// Whom an invitation to it is charged to.
    pub(crate) tenant: Tenant,
}

impl Peer {
    pub(crate) fn at(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let Credentials { uid, pid } = unix::credentials(socket)?;
        // A process in another PID namespace has no number here, but since Linux 6.9 it has an inode.
        let inode = || {
            let pidfd = peers_pidfd(socket)?;
            (fstatfs(&pidfd).ok()?.f_type as u64 == PIDFS_MAGIC)
                .then_some(fstat(&pidfd).ok()?.st_ino | 1 << 63)
        };
        Ok(Self {
            process: pid.map(|pid| pid as u64).or_else(inode),
            tenant: (uid != getuid().as_raw()).then_some(uid),
        })
    }
}

fn peers_pidfd(socket: BorrowedFd<'_>) -> Option<OwnedFd> {
    let pidfd = Shadow(socket).int(libc::SOL_SOCKET, SO_PEERPIDFD).ok()?;
    // SAFETY: the option makes a new descriptor.
    Some(unsafe { OwnedFd::from_raw_fd(pidfd) })
}

/// Whether the process at the other end of a Unix socket is this one, or is known to have our user and PID namespace.
/// It could then stop us with a signal, and gains nothing by making us wait. Before Linux 6.11 that is not known.
pub(crate) fn can_signal_us(socket: BorrowedFd<'_>) -> bool {
    let shares_namespace = || {
        let pidfd = peers_pidfd(socket)?;
        // SAFETY: the request takes no pointer, and makes a new descriptor.
        let theirs = unsafe {
            let (pidfd, request) = (pidfd.as_raw_fd(), PIDFD_GET_PID_NAMESPACE);
            let namespace = libc::syscall(libc::SYS_ioctl, pidfd, request, 0usize);
            (namespace >= 0).then(|| OwnedFd::from_raw_fd(namespace as _))?
        };
        Some(fstat(theirs).ok()?.st_ino == stat(c"/proc/self/ns/pid").ok()?.st_ino)
    };
    unix::credentials(socket).is_ok_and(|Credentials { uid, pid }| {
        pid == Some(getpid().as_raw_pid())
            || uid == getuid().as_raw() && is_mapped(uid) && shares_namespace() == Some(true)
    })
}

/// Whether an id stands for one user.
pub(crate) fn is_mapped(uid: u32) -> bool {
    uid != OVERFLOW_UID
        || std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
}
