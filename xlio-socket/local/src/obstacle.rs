//! Why a connection is not on shared memory.

use std::path::PathBuf;
use std::{fmt, io};

use xlio_host::policy::Refusal;

/// What keeps a connection from shared memory for now. It displays as a clause about the connection,
/// which says what to change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Obstacle {
    /// The peer is in this network namespace, and has not come.
    PeerAbsent,
    /// The same, for a process that cannot listen for it, since the socket is this other user's.
    NotOwner(u32),
    /// The peer is listening, but the process cannot prove that it holds its socket.
    NoProof,
    /// Somebody is listening, but the process cannot see whether that is the peer.
    FlagHidden,
    /// The peer has not come, and its user has no id in this user namespace.
    UnmappedUser,
    /// Another process has the name at which one end waits for the other.
    NameTaken,
    /// The process takes no more descriptors, since too many that it was sent hang in close(2).
    UnclosedFiles,
    /// The process's user has nearly as many descriptors in transit as Linux allows.
    FilesInTransit,
    /// The peer's user or container, or all peers together, have left too many invitations unread.
    UnreadInvitations,
    /// The process has no descriptors to spare.
    Descriptors,
    /// The process has as many peer processes as it can.
    Peers(usize),
    /// A system call failed, with this message.
    System(String),
    /// The daemon's directory does not exist, or none is set.
    NoDirectory,
    /// No daemon can be used in this directory, for this cause.
    NoDaemon(PathBuf, String),
    /// The daemon has only just been asked.
    Asking,
    /// The daemon has not answered.
    DaemonSilent,
    /// The daemon has no other end for it.
    Unmatched,
    /// The daemon has found the other end, which has yet to send the memory.
    Introduced,
    /// The daemon will not take it on, as this clause says.
    Declined(String),
    /// The daemon has found that the host's policy refuses it.
    Policy(Refusal),
    /// It must pass through the kernel again before it can be paired anew.
    Recalled,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LOOK_AT_PEER: &str = "preload that program too, or see its own reason";
        match self {
            Self::PeerAbsent => write!(
                f,
                "its peer on this host has not offered shared memory: {LOOK_AT_PEER}"
            ),
            Self::NotOwner(uid) => write!(
                f,
                "its peer on this host has not offered shared memory: {LOOK_AT_PEER}; one end must run \
                 as the owner of its socket, and this one's is user {uid}"
            ),
            Self::NoProof => f.write_str(
                "the process cannot prove to its peer that it holds the socket: mount /proc, or let its seccomp filter allow open_tree",
            ),
            Self::FlagHidden => f.write_str(
                "the process cannot check who offers it shared memory: allow it AF_NETLINK, or let it read /proc/locks",
            ),
            Self::UnmappedUser => f.write_str(
                "its peer, whose user has no id in this user namespace, has not offered shared memory: preload that program, and if both have PrivateUsers=, set it to no for one",
            ),
            Self::NameTaken => f.write_str(
                "another process has taken the name at which its two ends meet: `ss -xlp` shows it as @xlio-local",
            ),
            Self::UnclosedFiles => f.write_str(
                "other processes have sent this one descriptors that it could not close, so it takes no more: end any FUSE server that hangs, or restart the process",
            ),
            Self::FilesInTransit => f.write_str(
                "its user has nearly as many descriptors in transit as `ulimit -n` allows, as when many peers are idle: raise that limit",
            ),
            Self::UnreadInvitations => f.write_str(
                "its peer has to send the shared memory, since too many of this program's invitations went unread: end peers that are idle or stopped, or see the peer's own reason",
            ),
            Self::Descriptors => f.write_str(
                "the process has no descriptors to spare for another same-host peer: raise `ulimit -n`",
            ),
            Self::Peers(most) => write!(
                f,
                "the process already shares memory with {most} others: spread them over more processes"
            ),
            Self::System(text) | Self::Declined(text) => f.write_str(text),
            Self::NoDirectory => f.write_str(
                "a peer in another container or behind NAT on this host needs `xlio daemon`, and its directory (XLIO_SERVICE_NOTIFY_DIR)",
            ),
            Self::NoDaemon(directory, cause) => write!(
                f,
                "a peer in another container or behind NAT on this host needs `xlio daemon` in {}: {cause}",
                directory.display()
            ),
            Self::Asking => f.write_str("`xlio daemon` has only just been asked about it"),
            Self::DaemonSilent => {
                f.write_str("`xlio daemon` does not answer: see whether it is stopped")
            }
            Self::Unmatched => write!(
                f,
                "its peer has not come to `xlio daemon`: if it is on this host, give it the daemon's directory, {LOOK_AT_PEER}"
            ),
            Self::Introduced => f.write_str("`xlio daemon` has found its peer, which joins it within its next calls"),
            Self::Policy(refusal) => refusal.fmt(f),
            Self::Recalled => f.write_str(
                "the kernel has to carry it again for a moment, so that the host's policy and NAT see it",
            ),
        }
    }
}

impl From<io::Error> for Obstacle {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::EMFILE) => Self::Descriptors,
            _ => Self::System(format!("it could not be paired with its peer: {error}")),
        }
    }
}

impl From<rustix::io::Errno> for Obstacle {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}
