//! The kernel's part of a connection.

use std::io::{self, IoSlice, IoSliceMut};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{RecvAncillaryBuffer, RecvFlags, SendAncillaryBuffer, SendFlags, sockopt};
use xlio_host::{KernelTcpInfo, Shadow, repair};
use xlio_netstack::{Readiness, RecvMode, TcpState};

const SEND: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);
/// Two calls give one consistent picture only if no segment came between them.
const TRIES: usize = 16;

/// How many bytes the program has read since the connection began.
pub(super) fn bytes_read(shadow: Shadow<'_>) -> io::Result<u64> {
    for _ in 0..TRIES {
        let (before, unread, after) = (
            shadow.tcp_info()?,
            ioctl_fionread(shadow)?,
            shadow.tcp_info()?,
        );
        if after.state != TcpState::Established as u8 {
            break;
        } else if before.bytes_received == after.bytes_received {
            return after
                .bytes_received
                .checked_sub(unread)
                .ok_or_else(|| io::ErrorKind::InvalidData.into());
        }
    }
    Err(io::Error::other("it is closing, or never at rest"))
}

/// How many bytes the program has written since the connection began, and how many are still queued.
///
/// The active opener's acknowledged bytes include its SYN. Unless the caller `is_sure` which end that
/// was, the count of bytes sent must agree. That runs ahead for good once the host has refused a
/// segment, as a firewall's output chain does.
pub(super) fn bytes_written(
    shadow: Shadow<'_>,
    accepted: bool,
    is_sure: bool,
) -> Option<(u64, usize)> {
    (0..TRIES).find_map(|_| {
        let (before, queued) = (shadow.tcp_info().ok()?, shadow.unacknowledged().ok()?);
        let written = (before.bytes_acked + queued as u64).checked_sub(u64::from(!accepted))?;
        let is_right = match is_sure {
            true => shadow.tcp_info().is_ok_and(|after| {
                after.bytes_acked == before.bytes_acked
                    && after.state == TcpState::Established as u8
            }),
            false => taken(&before) == written,
        };
        is_right.then_some((written, queued))
    })
}

fn taken(info: &KernelTcpInfo) -> u64 {
    info.bytes_sent.saturating_sub(info.bytes_retrans) + u64::from(info.notsent_bytes)
}

/// Whether the program has certainly written more than this many bytes.
pub(super) fn has_written_beyond(shadow: Shadow<'_>, accepted: bool, bytes: u64) -> bool {
    let Ok(info) = shadow.tcp_info() else {
        return false;
    };
    // The queue is read last, so that an acknowledgment in between can only lower the sum.
    let counted = info.bytes_acked + shadow.unacknowledged().unwrap_or(0) as u64;
    let fin = u64::from(info.state != TcpState::Established as u8);
    counted > bytes + u64::from(!accepted) + fin
}

pub(super) fn is_established(shadow: Shadow<'_>) -> bool {
    (shadow.tcp_info()).is_ok_and(|info| info.state == TcpState::Established as u8)
}

/// Transmits what `TCP_CORK` or Nagle's algorithm holds back.
pub(super) fn push(shadow: Shadow<'_>) {
    let had_nodelay = sockopt::tcp_nodelay(shadow).unwrap_or(false);
    let _ = sockopt::set_tcp_nodelay(shadow, true);
    let _ = sockopt::set_tcp_nodelay(shadow, had_nodelay);
}

/// Sends a delayed acknowledgment now, since no answer will come through the kernel to carry it.
pub(super) fn acknowledge(shadow: Shadow<'_>) {
    let (level, name) = (libc::IPPROTO_TCP, libc::TCP_QUICKACK);
    // With an even value, Linux goes back to delaying them afterwards.
    let value: libc::c_int = if shadow.flag(level, name) { 1 } else { 2 };
    let _ = shadow.set(level, name, &value);
}

pub(super) fn send(shadow: Shadow<'_>, data: &[IoSlice<'_>]) -> Result<usize, Errno> {
    rustix::net::sendmsg(shadow, data, &mut SendAncillaryBuffer::default(), SEND)
}

/// Sends what it can of `data` from `skip` on.
pub(super) fn send_rest(shadow: Shadow<'_>, data: &[IoSlice<'_>], skip: usize) -> usize {
    if is_broken(shadow) {
        return 0;
    }
    let mut data = data.to_vec();
    let mut rest = &mut data[..];
    IoSlice::advance_slices(&mut rest, skip);
    send(shadow, rest).unwrap_or(0)
}

/// Sends bytes that the reader could already have had, so none are held back.
///
/// False if the kernel has no room. A connection that is already broken reports that by itself.
pub(super) fn send_all(shadow: Shadow<'_>, mut left: &[u8]) -> bool {
    if left.is_empty() {
        return true;
    }
    let _room = repair::Room::make(shadow, left.len() + shadow.unacknowledged().unwrap_or(0), 0);
    while !left.is_empty() && !is_broken(shadow) {
        match send(shadow, &[IoSlice::new(left)]) {
            Ok(sent) => left = &left[sent..],
            Err(errno) => return errno != Errno::AGAIN,
        }
    }
    push(shadow);
    true
}

/// If so, a send would take the pending error that the program is owed.
pub(super) fn is_broken(shadow: Shadow<'_>) -> bool {
    readiness(shadow).intersects(Readiness::ERROR | Readiness::HANG_UP)
}

pub(super) fn recv(
    shadow: Shadow<'_>,
    into: &mut [IoSliceMut<'_>],
    mode: RecvMode,
) -> Result<usize, Errno> {
    let flags = match mode {
        RecvMode::Consume => RecvFlags::empty(),
        RecvMode::Peek => RecvFlags::PEEK,
        RecvMode::Discard => RecvFlags::TRUNC,
    };
    rustix::net::recvmsg(
        shadow,
        into,
        &mut RecvAncillaryBuffer::default(),
        flags | RecvFlags::DONTWAIT,
    )
    .map(|message| message.bytes)
}

/// The same, for no more than `most` bytes.
pub(super) fn recv_at_most(
    shadow: Shadow<'_>,
    into: &mut [IoSliceMut<'_>],
    mode: RecvMode,
    mut most: usize,
) -> Result<usize, Errno> {
    let shortened = into.iter_mut().map(|slice| {
        let len = slice.len().min(most);
        most -= len;
        IoSliceMut::new(&mut slice[..len])
    });
    recv(shadow, &mut shortened.collect::<Vec<_>>(), mode)
}

/// `POLLPRI` shows as [`Readiness::URGENT`].
pub(super) fn readiness(shadow: Shadow<'_>) -> Readiness {
    let mut set = [PollFd::new(
        &shadow,
        PollFlags::IN | PollFlags::OUT | PollFlags::RDHUP | PollFlags::PRI,
    )];
    let _ = poll(&mut set, Some(&Timespec::default()));
    let mut readiness = Readiness::from_bits_truncate(set[0].revents().bits().into());
    readiness.set(Readiness::URGENT, set[0].revents().contains(PollFlags::PRI));
    readiness
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn the_rest_of_a_write_leaves_a_reset_for_the_next_call() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (shadow, data) = (Shadow(stream.as_fd()), [IoSlice::new(b"begun")]);
        assert_eq!(send_rest(shadow, &data, 2), 3);
        let peer = listener.accept().unwrap().0;
        peer.peek(&mut [0]).unwrap();
        drop(peer);
        poll(&mut [PollFd::new(&shadow, PollFlags::empty())], None).unwrap();
        assert_eq!(send_rest(shadow, &data, 2), 0);
        assert_eq!(send(shadow, &data), Err(Errno::CONNRESET));
    }
}
