//! The Unix socket beside shared memory. It proves who the peer is, passes files, wakes a sleeper,
//! and ends when the peer does.
//!
//! Each message is one number, or some bytes, and up to [`MAX_FILES`] descriptors. No call blocks.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

/// Descriptors in one message. One that comes with more is refused.
pub const MAX_FILES: usize = 4;
pub(crate) const CONTROL: usize = rustix::cmsg_space!(ScmRights(MAX_FILES));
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
    let received = receive_number(socket, MAX_FILES)?;
    for file in received.iter().flat_map(|(_, files)| files) {
        // Whoever closes a socket last waits out its `SO_LINGER`, which the sender has chosen.
        let _ = net::sockopt::set_socket_linger(file, None);
    }
    Ok(received.map(|(number, files)| Message { number, files }))
}

/// The same with [`receive_bytes`]'s limit on descriptors.
pub fn receive_number(
    socket: impl AsFd,
    max_files: usize,
) -> io::Result<Option<(u64, Vec<OwnedFd>)>> {
    let mut number = [0; 8];
    let received = receive_bytes(socket, &mut number, max_files)?;
    Ok(received.map(|(_, files)| (u64::from_ne_bytes(number), files)))
}

/// The same for [`send_bytes`]: how much of `into` was filled, and the descriptors. For an untrusted peer,
/// allow none until an [`Inspector`](crate::Inspector) has seen them, and make the socket a [`PeerSocket`](crate::PeerSocket).
///
/// A message with more than `max_files`, or more than the process can open, is an error and stays in the
/// socket. If it were taken, the kernel would close the rest within our call.
pub fn receive_bytes(
    socket: impl AsFd,
    into: &mut [u8],
    max_files: usize,
) -> io::Result<Option<(usize, Vec<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let room = if max_files == 0 { 0 } else { CONTROL };
    let mut control = RecvAncillaryBuffer::new(&mut space[..room]);
    let Some(peeked) = recvmsg(&socket, into, &mut control, RecvFlags::PEEK)? else {
        return Ok(None);
    };
    let files = control.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(files) => Some(files),
        _ => None,
    });
    let files: Vec<_> = files.flatten().collect();
    if peeked.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    if peeked.flags.contains(ReturnFlags::CTRUNC) || files.len() > max_files {
        return Err(Errno::TOOMANYREFS.into());
    }
    recvmsg(&socket, into, &mut Default::default(), RecvFlags::empty())?;
    Ok(Some((peeked.bytes, files)))
}

pub(crate) fn recvmsg(
    socket: impl AsFd,
    into: &mut [u8],
    control: &mut RecvAncillaryBuffer<'_>,
    flags: RecvFlags,
) -> io::Result<Option<net::RecvMsg>> {
    let flags = flags | RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    loop {
        match net::recvmsg(&socket, &mut [IoSliceMut::new(into)], control, flags) {
            Ok(received) => return Ok(Some(received)),
            Err(Errno::AGAIN) => return Ok(None),
            // A peer that left with a message unread shows as a reset, ahead of its last messages.
            Err(Errno::INTR | Errno::CONNRESET) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// Whether a socket that is about to be closed may have a message, even an empty one.
pub(crate) fn has_message(socket: impl AsFd) -> bool {
    // A message then comes with credentials, for which we leave no room. The end of the stream has none.
    if net::sockopt::set_socket_passcred(&socket, true).is_err() {
        return true;
    }
    match recvmsg(&socket, &mut [], &mut Default::default(), RecvFlags::PEEK) {
        Ok(peeked) => peeked.is_some_and(|it| it.flags.contains(ReturnFlags::CTRUNC)),
        Err(error) => error.kind() != io::ErrorKind::NotConnected,
    }
}

/// Whether a message, a connection to a listener, or the peer's end has come.
pub fn is_readable(socket: impl AsFd) -> bool {
    polls(socket, PollFlags::IN)
}

/// Whether the peer has gone, even if its messages are still to be read.
pub fn has_ended(socket: impl AsFd) -> bool {
    polls(socket, PollFlags::RDHUP)
}

fn polls(socket: impl AsFd, events: PollFlags) -> bool {
    poll(
        &mut [PollFd::new(&socket, events)],
        Some(&Timespec::default()),
    ) == Ok(1)
}

/// Whether nothing that was sent on it still waits at its other end.
pub fn is_read(socket: impl AsFd) -> bool {
    // SAFETY: the request writes one `int`.
    let queued = unsafe {
        let request = rustix::ioctl::Getter::<{ libc::TIOCOUTQ as _ }, libc::c_int>::new();
        rustix::ioctl::ioctl(socket, request)
    };
    queued == Ok(0)
}

/// Drops up to eight messages in one call. It would close their descriptors, so there must be none.
pub fn discard(socket: impl AsFd) {
    // SAFETY: zeros are headers without any buffer, in which the kernel sets only lengths and flags.
    unsafe {
        let mut headers: [libc::mmsghdr; 8] = std::mem::zeroed();
        let (fd, flags) = (socket.as_fd().as_raw_fd(), libc::MSG_DONTWAIT);
        libc::syscall(
            libc::SYS_recvmmsg,
            fd,
            headers.as_mut_ptr(),
            headers.len(),
            flags,
            0usize,
        );
    }
}

/// Says whether the peer may send descriptors. False before Linux 6.16, where it always may.
pub fn allow_files(socket: impl AsFd, allows: bool) -> bool {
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
        ) == 0
    }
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

#[test]
fn a_message_with_too_many_descriptors_is_refused_and_stays() -> io::Result<()> {
    let (ours, theirs) = pair()?;
    let file = socket()?;
    let files = [file.as_fd(); 100];
    let mut space = [std::mem::MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(100))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
    let bytes = [io::IoSlice::new(&[0; 8])];
    rustix::net::sendmsg(theirs, &bytes, &mut control, SendFlags::empty())?;
    assert!(receive(&ours).is_err() && has_message(&ours));
    Ok(())
}
