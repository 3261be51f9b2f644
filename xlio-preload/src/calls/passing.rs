//! Sockets that go to another program or come from one, by `SCM_RIGHTS` or across `exec`.
//!
//! Such a socket is on the kernel until its [`holders`](crate::holders) are down to one. The giver
//! [marks](crate::holders::Marks) it as under way, and the taker replaces that mark with its own, but only
//! if nobody can have had the socket in between.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use libc::{SOL_SOCKET, msghdr};
use rustix::net::SocketAddrUnix;
use rustix::net::sockopt::socket_type;
use xlio_host::Shadow;
use xlio_socket::{Endpoint, Reason, Transport};

use super::descriptors::{is_trackable, new_descriptor, opened};
use super::hand_back_permanently;
use crate::holders::{Kind, Mark, Marks, SocketHolders, numbers_in};
use crate::inside::Inside;
use crate::table::{self, Entry, Tag};
use crate::{fork, process, real};

/// The mark for a program that this process is about to become, or with `Kind::Spawned` to start.
pub(super) unsafe fn program_mark(kind: Kind, process: u32, path: *const c_char) -> Mark {
    let path = path.as_ref().map_or(c"", |path| CStr::from_ptr(path));
    // A search of PATH changes the rest.
    let name = path.to_bytes().rsplit(|&byte| byte == b'/').next();
    let hash = (name.into_iter().flatten()).fold(5381u32, |hash, &byte| {
        hash.wrapping_mul(33).wrapping_add(byte.into())
    });
    Mark::new(kind, process, hash)
}

/// Makes a descriptor fit for another process, which is to replace `mark`.
pub(super) unsafe fn give(fd: RawFd, mark: Mark) {
    if table::tag(fd) == Tag::Epoll {
        return hand_back_permanently(fd, Reason::SharedWithProcess);
    }
    let Some((inside, endpoint, socket)) = followed_socket(fd) else {
        return;
    };
    let (marks, mut locked) = (Marks(socket), endpoint.lock(&inside));
    // Once it is marked, no other thread adopts it again.
    let is_marked = !endpoint.is_kernel_only()
        && SocketHolders::of(&mut locked).announce(marks)
        && (marks.add(mark).is_some() || marks.set(Mark::plain(Kind::Unknown)));
    let reason = match is_marked {
        true => Reason::SharedWithProcess,
        false => {
            marks.set(Mark::plain(Kind::KernelOnly));
            Reason::permanent("it was passed to another process")
        }
    };
    drop(locked);
    match process::is_vfork_child() {
        true => fork::hand_back_in_parent(&inside, &endpoint, reason),
        false => endpoint.lock(&inside).hand_back(reason),
    }
}

/// Undoes [`give`], after a call that has failed.
pub(super) unsafe fn take_back(fd: RawFd, mark: Mark) {
    if let Some((_inside, _, socket)) = followed_socket(fd)
        && let Some(copy) = Marks(socket).find(mark)
    {
        Marks(socket).remove(copy);
    }
}

/// A socket in the table that may carry data. In a `vfork` child the number may name another file.
unsafe fn followed_socket<'a>(fd: RawFd) -> Option<(Inside, Arc<Endpoint>, BorrowedFd<'a>)> {
    let is_socket = matches!(table::tag(fd), Tag::Socket | Tag::KernelOnly);
    let inside = is_socket.then(Inside::enter_anyway)??;
    let (endpoint, socket) = (table::socket(fd)?, BorrowedFd::borrow_raw(fd));
    let listens = Shadow(socket).int(SOL_SOCKET, libc::SO_ACCEPTCONN);
    matches!(listens, Ok(0)).then_some((inside, endpoint, socket))
}

/// Starts to follow a socket that has come under these numbers, if it is TCP or UDP.
///
/// `origin` picks the giver's mark, and `otherwise` is for a socket that has none.
unsafe fn take(
    descriptors: &[RawFd],
    origin: impl FnOnce(Marks<'_>) -> Option<Mark>,
    otherwise: Kind,
) {
    let socket = BorrowedFd::borrow_raw(descriptors[0]);
    let Some(inside) = Inside::enter_as_owner() else {
        return;
    };
    let option = |name| Shadow(socket).int(SOL_SOCKET, name).ok();
    if !matches!(
        option(libc::SO_DOMAIN),
        Some(libc::AF_INET | libc::AF_INET6)
    ) {
        return;
    }
    let transport = match [libc::SO_TYPE, libc::SO_PROTOCOL, libc::SO_ACCEPTCONN].map(option) {
        [Some(libc::SOCK_STREAM), Some(libc::IPPROTO_TCP), Some(0)] => Transport::Tcp,
        [Some(libc::SOCK_DGRAM), Some(libc::IPPROTO_UDP), _] => Transport::Udp,
        _ => return,
    };
    let (marks, mut holders) = (Marks(socket), SocketHolders::private());
    if !holders.announce(marks) {
        return;
    }
    match origin(marks) {
        Some(mark) => marks.remove(mark),
        None if marks.set(Mark::plain(otherwise)) => {}
        None => return,
    }
    let endpoint = Endpoint::received(
        inside.runtime,
        &inside,
        descriptors,
        transport,
        Box::new(holders),
    );
    for &fd in descriptors {
        opened(&inside, fd, Some(Entry::Socket(endpoint.clone())));
    }
}

/// At start-up: follows the sockets that the program has inherited.
pub(crate) fn take_inherited() {
    let mut sockets = BTreeMap::<_, Vec<_>>::new();
    let all = numbers_in("/proc/self/fd").unwrap_or_default();
    // With the standard streams and the directory alone, there is nothing to look at.
    for fd in all.iter().map(|&fd| fd as RawFd).filter(|_| all.len() > 4) {
        // SAFETY: a number that is no longer open only makes the call fail.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        // On another kind of file, fstat(2) would wait for a file system that hangs.
        if socket_type(file).is_ok()
            && let Ok(stat) = rustix::fs::fstat(file)
        {
            sockets.entry(stat.st_ino).or_default().push(fd);
        }
    }
    // SAFETY: the kernel gives the path as a string, and the descriptors are open.
    unsafe {
        let path = libc::getauxval(libc::AT_EXECFN) as *const c_char;
        let origin = |marks: Marks<'_>| {
            let parent = libc::getppid() as u32;
            (marks.find(program_mark(Kind::Executed, std::process::id(), path)))
                .or_else(|| marks.find(program_mark(Kind::Spawned, parent, path)))
        };
        // A parent in another PID namespace has no id in this one.
        let otherwise = || match libc::getppid() {
            0 => Kind::Outside,
            _ => Kind::Unknown,
        };
        for descriptors in sockets.values() {
            if descriptors.iter().all(|&fd| is_trackable(fd)) {
                take(descriptors, origin, otherwise());
            }
        }
    }
}

/// Runs a call that sends `message` on the socket `carrier`, and [gives](give) away the descriptors in it.
pub(super) unsafe fn sending(
    carrier: RawFd,
    message: &msghdr,
    call: impl FnOnce() -> isize,
) -> isize {
    let mark = LazyCell::new(|| sent_mark(carrier, message));
    each_followed_right(message, |fd| give(fd, *mark));
    let result = call();
    if result < 0 {
        each_followed_right(message, |fd| take_back(fd, *mark));
    }
    result
}

pub(super) unsafe fn give_rights(carrier: RawFd, message: &msghdr) {
    sending(carrier, message, || 0);
}

unsafe fn sent_mark(carrier: RawFd, message: &msghdr) -> Mark {
    let errno = real::errno();
    let goes_to_peer = carrier >= 0 && (message.msg_name.is_null() || message.msg_namelen == 0);
    let receiver = goes_to_peer.then(|| Shadow(BorrowedFd::borrow_raw(carrier)).unix_peer_inode());
    real::set_errno(errno);
    Mark::sent(receiver.flatten())
}

/// The mark of the copy that has just been read from `carrier`, whose other end was made by `peer`.
///
/// A mark for any other Unix socket is that of a copy which went elsewhere, and may have been passed on.
fn mark_of_received(marks: Marks<'_>, carrier: BorrowedFd<'_>, peer: Option<u32>) -> Option<Mark> {
    let inode = rustix::fs::fstat(carrier).ok()?.st_ino;
    // A connection has no inode until it is accepted, so it is known by the process that made it. That
    // would not do for a socket pair, which has no name: its maker need hold neither end.
    let has_name = || {
        let name = rustix::net::getsockname(carrier).and_then(SocketAddrUnix::try_from);
        name.is_ok_and(|name| !name.is_unnamed())
    };
    let is_from_peer = |mark: Mark| peer.is_some_and(|peer| mark.is_from(peer)) && has_name();
    (marks.all().into_iter())
        .find(|&mark| mark.is_sent_to(Some(inode)) || (mark.is_sent_to(None) && is_from_peer(mark)))
}

/// Takes the descriptors in a message that a call with these flags has received on `carrier`.
pub(super) unsafe fn take_rights(carrier: RawFd, message: &msghdr, flags: c_int) {
    each_right(message, |fd| {
        if !is_trackable(new_descriptor(fd)) {
            return;
        }
        let peer = peer_of(carrier);
        let origin = |marks: Marks<'_>| {
            let is_last_copy = flags & libc::MSG_PEEK == 0;
            mark_of_received(marks, BorrowedFd::borrow_raw(carrier), peer).filter(|_| is_last_copy)
        };
        let otherwise = if peer == Some(0) {
            Kind::Outside
        } else {
            Kind::Unknown
        };
        take(&[fd], origin, otherwise);
    });
}

/// The process at the other end of a Unix socket, which is 0 if it is outside our PID namespace.
unsafe fn peer_of(carrier: RawFd) -> Option<u32> {
    let errno = real::errno();
    let credentials = (carrier >= 0)
        .then(|| Shadow(BorrowedFd::borrow_raw(carrier)).get(SOL_SOCKET, libc::SO_PEERCRED));
    real::set_errno(errno);
    // `struct ucred`. A datagram socket without a peer has no user.
    let [process, user, _]: [u32; 3] = credentials?.ok()?;
    (user != u32::MAX).then_some(process)
}

/// Spares the question to the kernel that [`sent_mark`] asks, where only files or pipes are sent.
unsafe fn each_followed_right(message: &msghdr, visit: impl Fn(c_int)) {
    each_right(message, |fd| {
        if matches!(table::tag(fd), Tag::Socket | Tag::KernelOnly | Tag::Epoll) {
            visit(fd);
        }
    });
}

/// Visits the descriptors in a message's `SCM_RIGHTS`.
unsafe fn each_right(message: &msghdr, visit: impl Fn(c_int)) {
    if message.msg_control.is_null() || process::runtime().is_none() {
        return;
    }
    let end = message.msg_control as usize + message.msg_controllen;
    let mut next = libc::CMSG_FIRSTHDR(message);
    while !next.is_null() {
        let header = next.read_unaligned();
        if (header.cmsg_level, header.cmsg_type) == (SOL_SOCKET, libc::SCM_RIGHTS) {
            let len = header
                .cmsg_len
                .min(end - next as usize)
                .saturating_sub(libc::CMSG_LEN(0) as usize);
            for index in 0..len / size_of::<c_int>() {
                visit(
                    libc::CMSG_DATA(next)
                        .cast::<c_int>()
                        .add(index)
                        .read_unaligned(),
                );
            }
        }
        next = libc::CMSG_NXTHDR(message, next);
    }
}
