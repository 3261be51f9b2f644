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
    /// Somebody has come, and the two ends are taking their turns.
    Handshake,
    /// The process has no netlink, and `/proc/net/tcp` has not shown its peer's keepalive timer yet.
    NoNetlink,
    /// The peer's library lays out the shared memory in another way.
    OtherVersion,
    /// The socket already has the options by which it would prove that the process holds it.
    OptionsInUse,
    /// Another process has the name at which one end waits for the other.
    NameTaken,
    /// No child process can be started to inspect the peer's descriptors, and the peer cannot take ours.
    NoInspection,
    /// The peer has sent something else in place of memory.
    NotMemory,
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
    /// The daemon has found the other end, but its introduction has not come in the time that a call may wait.
    NotIntroduced,
    /// The daemon has no other end for it.
    Unmatched,
    /// The daemon will not take it on, as this clause says.
    Declined(String),
    /// The daemon has found that the host's policy refuses it.
    Policy(Refusal),
    /// It must pass through the kernel again before it can be paired anew.
    Recalled,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const LOOK_AT_PEER: &str =
            "preload that program with the same library, or see its own reason";
        match self {
            Self::PeerAbsent => write!(
                f,
                "its peer on this host has not offered shared memory: {LOOK_AT_PEER}"
            ),
            Self::Handshake => f.write_str(
                "it is being paired with its peer on this host, which takes a few calls at each end: if that lasts, see the peer's own reason, and whether `ss -xp` shows a third process at @xlio-local",
            ),
            Self::NoNetlink => f.write_str(
                "the process may not open netlink sockets, so it can pair only at a moment when it has read all that its peer has sent: if that lasts, allow them, as with RestrictAddressFamilies=AF_NETLINK",
            ),
            Self::OtherVersion => f.write_str(
                "its peer on this host has another version of the library: restart both with the same one",
            ),
            Self::OptionsInUse => f.write_str(
                "its socket has IP_MULTICAST_LOOP and IP_MULTICAST_ALL off, which the library needs for proving itself to a peer on this host: leave one of them on, unless a holder that was killed has left them so",
            ),
            Self::NameTaken => f.write_str(
                "another process has taken the name at which it would wait for its peer: `ss -xlp` shows it as @xlio-local",
            ),
            Self::NoInspection => f.write_str(
                "one of its ends has to start a short-lived process, which inspects the shared memory that the other sends: raise its RLIMIT_NPROC or TasksMax, run it without valgrind, or end the FUSE server that holds up an earlier one",
            ),
            Self::NotMemory => f.write_str(
                "its peer on this host has sent descriptors that are not sealed memory: see what that program is",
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
            Self::NotIntroduced => f.write_str(
                "`xlio daemon` has found its peer, and has yet to introduce them: if that lasts, see whether the daemon is stopped",
            ),
            Self::Unmatched => write!(
                f,
                "its peer has not come to `xlio daemon`: if it is on this host, give it the daemon's directory, {LOOK_AT_PEER}"
            ),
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
