//! The Unix socket beside shared memory. It proves who the peer is, passes files, wakes a sleeper,
//! and ends when the peer does.
//!
//! Each message is one number and up to [`MAX_FILES`] descriptors. No call blocks.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

/// Descriptors in one message.
pub const MAX_FILES: usize = 3;
const CONTROL: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));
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
    let (number, flags) = (
        number.to_ne_bytes(),
        SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
    );
    if files.is_empty() {
        net::send(socket, &number, flags)?;
        return Ok(());
    }
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(files)) {
        return Err(Errno::TOOMANYREFS.into());
    }
    net::sendmsg(socket, &[IoSlice::new(&number)], &mut control, flags)?;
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
    let (mut number, mut space) = ([0; 8], [MaybeUninit::uninit(); CONTROL]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    loop {
        let into = &mut [IoSliceMut::new(&mut number)];
        match net::recvmsg(&socket, into, &mut control, flags) {
            Ok(received) if received.bytes != 0 => break,
            Ok(_) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Err(Errno::AGAIN) => return Ok(None),
            // A peer that left with a message unread shows as a reset, ahead of its last messages.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    let files = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files),
        _ => None,
    });
    Ok(Some(Message {
        number: u64::from_ne_bytes(number),
        files: files.flatten().collect(),
    }))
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
