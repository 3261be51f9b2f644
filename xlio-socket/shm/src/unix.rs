//! The Unix socket beside shared memory. It proves who the peer is, passes files, wakes a sleeper,
//! and ends when the peer does.
//!
//! Each message is one number, or some bytes, and up to [`MAX_FILES`] descriptors. No call blocks.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

/// Descriptors in one message. One that comes with more is received without any.
pub const MAX_FILES: usize = 4;
const CONTROL: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));
/// Room for all that a peer can send (`SCM_MAX_FD`). The kernel would close the rest within our call.
const RECEIVED_CONTROL: usize = rustix::cmsg_space!(ScmRights(253));
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A new `SOCK_SEQPACKET` socket.
pub fn socket() -> io::Result<OwnedFd> {
    let kind = SocketType::SEQPACKET;
    Ok(net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?)
}

/// Two that are connected.
pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    let kind = SocketType::SEQPACKET;
    Ok(net::socketpair(AddressFamily::UNIX, kind, FLAGS, None)?)
}

/// The next connection to a listener.
pub fn accept(listener: impl AsFd) -> io::Result<OwnedFd> {
    Ok(net::accept_with(listener, FLAGS)?)
}

/// Who connected or listened at the other end.
#[derive(Clone, Copy, Debug)]
pub struct Credentials {
    /// Its effective user.
    pub uid: u32,
    /// `None` if it has no number in our PID namespace.
    pub pid: Option<i32>,
}

/// `SO_PEERCRED`. rustix cannot express the pid 0 that the kernel gives for another namespace's process.
pub fn credentials(socket: impl AsFd) -> io::Result<Credentials> {
    let mut peer = MaybeUninit::<libc::ucred>::zeroed();
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (fd, value) = (socket.as_fd().as_raw_fd(), peer.as_mut_ptr());
    let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // SAFETY: `peer` has `len` bytes, and any bytes are valid in it.
    let peer = unsafe {
        if libc::syscall(libc::SYS_getsockopt, fd, level, name, value, &raw mut len) != 0 {
            return Err(io::Error::last_os_error());
        }
        peer.assume_init()
    };
    Ok(Credentials {
        uid: peer.uid,
        pid: (peer.pid > 0).then_some(peer.pid),
    })
}

/// Sends one message.
#[inline(never)]
pub fn send(socket: impl AsFd, number: u64, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    send_bytes(socket, &number.to_ne_bytes(), files)
}

/// Sends one message of any length but 0.
pub fn send_bytes(socket: impl AsFd, bytes: &[u8], files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    if files.is_empty() {
        net::send(socket, bytes, flags)?;
        return Ok(());
    }
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, flags)?;
    Ok(())
}

/// What the peer has sent.
#[derive(Debug)]
pub struct Message {
    /// Its meaning is the caller's.
    pub number: u64,
    /// They are closed on `exec`.
    pub files: Vec<OwnedFd>,
}

/// Takes one message, if there is one. The peer's end shows as [`io::ErrorKind::UnexpectedEof`].
pub fn receive(socket: impl AsFd) -> io::Result<Option<Message>> {
    let mut number = [0; 8];
    Ok(
        receive_bytes(socket, &mut number)?.map(|(_, files)| Message {
            number: u64::from_ne_bytes(number),
            files,
        }),
    )
}

/// The same for [`send_bytes`]: how much of `into` was filled, and the descriptors.
pub fn receive_bytes(
    socket: impl AsFd,
    into: &mut [u8],
) -> io::Result<Option<(usize, Vec<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); RECEIVED_CONTROL];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let len = loop {
        match net::recvmsg(&socket, &mut [IoSliceMut::new(into)], &mut control, flags) {
            Ok(received) => break received.bytes,
            Err(Errno::AGAIN) => return Ok(None),
            // A peer that left with a message unread shows as a reset, ahead of its last messages.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            Err(errno) => return Err(errno.into()),
        }
    };
    let files = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files),
        _ => None,
    });
    let mut files: Vec<_> = files.flatten().collect();
    if len == 0 || files.len() > MAX_FILES {
        for file in files.drain(..) {
            let cycle = cycle_with(file.as_fd());
            drop(file);
            drop(cycle);
        }
    }
    for file in &files {
        // Whoever closes a socket last waits out its `SO_LINGER`, which the sender has chosen.
        let _ = net::sockopt::set_socket_linger(file, None);
    }
    match len {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(Some((len, files))),
    }
}

/// Says whether the peer may send descriptors. Before Linux 6.16 it always may.
pub fn allow_files(socket: impl AsFd, allows: bool) {
    const SO_PASSRIGHTS: libc::c_int = 83;
    let (fd, value) = (socket.as_fd().as_raw_fd(), libc::c_int::from(allows));
    let (level, len) = (libc::SOL_SOCKET, size_of_val(&value));
    // SAFETY: the kernel reads `len` bytes of `value`.
    unsafe {
        libc::syscall(
            libc::SYS_setsockopt,
            fd,
            level,
            SO_PASSRIGHTS,
            &raw const value,
            len,
        )
    };
}

/// Whether a peer's descriptor is of the kind that [`socket`] and [`pair`] make.
pub fn is_socket(file: impl AsFd) -> bool {
    net::sockopt::socket_domain(&file) == Ok(AddressFamily::UNIX)
        && net::sockopt::socket_type(&file) == Ok(SocketType::SEQPACKET)
}

#[test]
fn a_peers_last_message_comes_before_its_end() -> io::Result<()> {
    let (ours, theirs) = pair()?;
    assert!(receive(&ours)?.is_none());
    assert_eq!(credentials(&ours)?.pid, Some(std::process::id() as i32));
    send(&ours, 1, &[])?;
    send(&theirs, 2, &[socket()?.as_fd()])?;
    drop(theirs);
    let message = receive(&ours)?.unwrap();
    assert_eq!((message.number, message.files.len()), (2, 1));
    let end = receive(&ours).unwrap_err();
    assert_eq!(end.kind(), io::ErrorKind::UnexpectedEof);
    Ok(())
}

/// A socket whose queue holds itself and a copy of `file`. Closed after `file`, it leaves the last
/// close of both to the kernel's collector of Unix sockets.
pub(crate) fn cycle_with(file: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let (sender, receiver) = pair()?;
    send(sender, 0, &[file, receiver.as_fd()])?;
    Ok(receiver)
}

#[test]
fn a_message_with_too_many_descriptors_is_received_without_any() -> io::Result<()> {
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
    let (ours, theirs) = pair()?;
    let file = socket()?;
    let files = [file.as_fd(); 100];
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    let bytes = [io::IoSlice::new(&[0; 8])];
    rustix::net::sendmsg(theirs, &bytes, &mut control, SendFlags::empty())?;
    assert_eq!(receive(ours)?.map(|it| it.files.len()), Some(0));
    Ok(())
}
