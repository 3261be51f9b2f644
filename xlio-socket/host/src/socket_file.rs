//! Proving to another process that we hold a socket, without giving it the socket.
//!
//! An `O_PATH` descriptor names the socket's inode and allows no I/O. It does not keep the socket
//! open, and only a process that could trace a holder can make one.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use rustix::fs::{Mode, OFlags};

use crate::Shadow;

const SOCKFS_MAGIC: u64 = 0x534f_434b;

/// A socket's inode, which the kernel's table of sockets shows too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SocketFile {
    /// Its number. These wrap at 32 bits, so compare the owner as well.
    pub inode: u64,
    /// The user who made or accepted the socket.
    pub uid: u32,
    /// That user's group.
    pub gid: u32,
}

impl SocketFile {
    /// Of a socket, or of its [handle](Shadow::handle). Any other file is refused.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        if rustix::fs::fstatfs(&file)?.f_type as u64 != SOCKFS_MAGIC {
            return Err(rustix::io::Errno::NOTSOCK.into());
        }
        let stat = rustix::fs::fstat(&file)?;
        Ok(Self {
            inode: stat.st_ino,
            uid: stat.st_uid,
            gid: stat.st_gid,
        })
    }
}

impl Shadow<'_> {
    /// A descriptor that only names the socket. It needs `/proc`.
    pub fn handle(self) -> io::Result<OwnedFd> {
        let path = format!("/proc/thread-self/fd/{}", self.0.as_raw_fd());
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        Ok(rustix::fs::open(path, flags, Mode::empty())?)
    }
}

#[test]
fn a_handle_names_a_socket_and_neither_reads_it_nor_keeps_it_open() -> io::Result<()> {
    use std::io::Read;
    let (ours, mut theirs) = std::os::unix::net::UnixStream::pair()?;
    let handle = Shadow(ours.as_fd()).handle()?;
    assert_eq!(SocketFile::of(&handle)?, SocketFile::of(&ours)?);
    assert!(rustix::io::write(&handle, b"x").is_err());
    assert!(std::fs::File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())).is_err());
    drop(ours);
    assert_eq!(theirs.read(&mut [0])?, 0);
    assert!(SocketFile::of(std::fs::File::open("/")?).is_err());
    Ok(())
}
