//! Naming a socket to another process, without giving it the socket.
//!
//! An `O_PATH` descriptor names the socket's inode and allows no I/O. It does not keep the socket
//! open, and only a process that could trace a holder can make one.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;

use rustix::fs::{AtFlags, Mode, OFlags, Statx, StatxFlags};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::{Shadow, seccomp};

/// A socket's inode, which the kernel's table of sockets shows too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SocketFile {
    /// Its number. These wrap at 32 bits, so an equal one proves nothing.
    pub inode: u64,
    /// The user who made or accepted the socket.
    pub uid: u32,
    /// That user's group.
    pub gid: u32,
}

impl SocketFile {
    /// Of a socket, or of its [handle](Shadow::handle). Any other file is refused, without waiting for
    /// its file system.
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let stat = cached_stat(file)?;
        if (stat.stx_dev_major, stat.stx_dev_minor) != sockfs_device()? {
            return Err(rustix::io::Errno::NOTSOCK.into());
        }
        Ok(Self {
            inode: stat.stx_ino,
            uid: stat.stx_uid,
            gid: stat.stx_gid,
        })
    }
}

fn cached_stat(file: impl AsFd) -> io::Result<Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let fields = StatxFlags::INO | StatxFlags::UID | StatxFlags::GID;
    Ok(rustix::fs::statx(file, c"", flags, fields)?)
}

/// The device of all sockets' inodes.
fn sockfs_device() -> io::Result<(u32, u32)> {
    static DEVICE: OnceLock<(u32, u32)> = OnceLock::new();
    if let Some(&device) = DEVICE.get() {
        return Ok(device);
    }
    let (family, kind) = (AddressFamily::UNIX, SocketType::DGRAM);
    let stat = cached_stat(socket_with(family, kind, SocketFlags::CLOEXEC, None)?)?;
    Ok(*DEVICE.get_or_init(|| (stat.stx_dev_major, stat.stx_dev_minor)))
}

impl Shadow<'_> {
    /// A descriptor that only names the socket. It needs `/proc`, or else open_tree(2), which takes no
    /// privilege for this but which most seccomp filters refuse.
    pub fn handle(self) -> io::Result<OwnedFd> {
        let path = format!("/proc/thread-self/fd/{}", self.0.as_raw_fd());
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let opened = rustix::fs::open(path, flags, Mode::empty());
        Ok(opened.or_else(|errno| self.open_tree().ok_or(errno))?)
    }

    fn open_tree(self) -> Option<OwnedFd> {
        if !seccomp::permits_open_tree() {
            return None;
        }
        let (socket, flags) = (self.0.as_raw_fd(), libc::AT_EMPTY_PATH | libc::O_CLOEXEC);
        // SAFETY: the path is a string, and the call makes a new descriptor.
        unsafe {
            let handle = libc::syscall(libc::SYS_open_tree, socket, c"".as_ptr(), flags);
            (handle >= 0).then(|| OwnedFd::from_raw_fd(handle as _))
        }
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
