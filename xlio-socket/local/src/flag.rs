//! How an end shows, on its TCP socket itself, that it is the one who listens at its name.
//!
//! Anyone can bind an abstract name, but only a holder can change a socket. So a listener raises a
//! *flag* on its socket after it has bound the name, and lowers it before it lets the name go. Nothing
//! is handed over, and so nothing can be replayed.
//!
//! The flag has two forms, neither of which changes what TCP does. Three options, each the opposite of its
//! default, show in sock_diag(7). A record lock shows in `/proc/locks`, for a peer that may not use netlink.

use std::ffi::c_int;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};

use xlio_host::{Shadow, SocketFile};

const IP_RECVERR_RFC4884: c_int = 26;
/// They concern only datagrams.
pub(crate) const OPTIONS: [c_int; 3] = [
    libc::IP_MULTICAST_LOOP,
    libc::IP_MULTICAST_ALL,
    IP_RECVERR_RFC4884,
];
/// Their bits in `struct inet_diag_sockopt`.
const BITS: [u32; 3] = [4, 6, 9];
const DEFAULTS: [c_int; 3] = [1, 1, 0];
const RAISED: [c_int; 3] = [0, 0, 1];
/// The last byte that a lock can have. The preloaded library counts a socket's holders with those below.
const LOCKED_BYTE: i64 = i64::MAX;
/// Some 15,000 locks. Anyone can make the table longer.
const MAX_TABLE: u64 = 1 << 20;

/// One socket's flag. Dropping it lowers it.
pub(crate) struct Flag {
    /// A duplicate would keep the connection open after the program's `close`.
    number: RawFd,
    inode: u64,
    /// The program's values of the options.
    lowered: [c_int; 3],
}

impl Flag {
    pub(crate) fn raised(shadow: Shadow<'_>, file: &SocketFile) -> io::Result<Self> {
        let found = OPTIONS.map(|name| shadow.flag(libc::IPPROTO_IP, name).into());
        let flag = Self {
            number: shadow.0.as_raw_fd(),
            inode: file.inode,
            // An earlier holder may have died with it raised.
            lowered: if found == RAISED { DEFAULTS } else { found },
        };
        set(shadow, RAISED).map(|()| flag)
    }

    /// Also for one that we have not lowered: a child of `fork` does so when it drops its copy.
    pub(crate) fn raise_again(&mut self, shadow: Shadow<'_>) -> io::Result<()> {
        self.number = shadow.0.as_raw_fd();
        set(shadow, RAISED)
    }

    /// No new caller will believe the listener, but one that has called already can still be answered.
    pub(crate) fn lower(&self) {
        // SAFETY: a number that the program has closed since fails the check below.
        let shadow = Shadow(unsafe { BorrowedFd::borrow_raw(self.number) });
        if SocketFile::of(shadow).is_ok_and(|file| file.inode == self.inode) {
            let _ = set(shadow, self.lowered);
        }
    }
}

impl Drop for Flag {
    fn drop(&mut self) {
        self.lower();
    }
}

/// Whether a socket's [options](xlio_host::LocalPeer::options) show the flag.
pub(crate) fn is_raised(options: u16) -> bool {
    BITS.map(|bit| c_int::from(options >> bit & 1)) == RAISED
}

fn set(shadow: Shadow<'_>, values: [c_int; 3]) -> io::Result<()> {
    for (name, value) in OPTIONS.into_iter().zip(values) {
        shadow.set(libc::IPPROTO_IP, name, &value)?;
    }
    let kind = if values == RAISED {
        libc::F_RDLCK
    } else {
        libc::F_UNLCK
    };
    let lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: LOCKED_BYTE,
        l_len: 1,
        l_pid: 0,
    };
    // Unlike a process's lock, this kind shows in every PID namespace. Most peers can do without it.
    let (fd, command) = (shadow.0.as_raw_fd(), libc::F_OFD_SETLK);
    // SAFETY: the kernel reads one `flock`.
    unsafe { libc::syscall(libc::SYS_fcntl, fd, command, &raw const lock) };
    Ok(())
}

/// Whether `/proc/locks` shows the flag of the socket with this inode. `own` is any other socket.
///
/// The kernel lets an RCU grace period pass first, which takes some 10 ms, unless one has just passed.
pub(crate) fn is_in_lock_table(own: Shadow<'_>, inode: u64) -> io::Result<bool> {
    let device = rustix::fs::fstat(own)?.st_dev;
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let ending = format!(" {major:02x}:{minor:02x}:{inode} {LOCKED_BYTE} EOF");
    let table = BufReader::new(File::open("/proc/locks")?.take(MAX_TABLE));
    Ok((table.lines().map_while(Result::ok)).any(|line| line.ends_with(&ending)))
}

#[test]
fn both_forms_show_while_it_is_raised() -> io::Result<()> {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let client = TcpStream::connect(listener.local_addr()?)?;
    let (server, _) = listener.accept()?;
    let (ours, theirs) = (Shadow(client.as_fd()), Shadow(server.as_fd()));
    let file = SocketFile::of(theirs)?;
    let in_socket_table = || ours.local_peer().unwrap().unwrap().options.map(is_raised);
    // A program may have its reasons for any of the options, and keeps its value.
    theirs.set(libc::IPPROTO_IP, IP_RECVERR_RFC4884, &1)?;
    theirs.set(libc::IPPROTO_IP, libc::IP_MULTICAST_LOOP, &0)?;
    assert_eq!(in_socket_table(), Some(false));
    let flag = Flag::raised(theirs, &file)?;
    assert_eq!(in_socket_table(), Some(true));
    // A reading can miss a line while other processes' locks come and go.
    assert!((0..100).any(|_| is_in_lock_table(ours, file.inode).unwrap()));
    drop(flag);
    assert_eq!(in_socket_table(), Some(false));
    assert!(!is_in_lock_table(ours, file.inode)?);
    assert_eq!(
        OPTIONS.map(|name| theirs.flag(libc::IPPROTO_IP, name)),
        [false, true, true]
    );
    Ok(())
}
