//! Messages with descriptors over a Unix stream socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::{Errno, retry_on_intr};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};

/// Room for a connection's two queues at their largest.
const MAX_MESSAGE: usize = 600 << 20;
const CONTROL: usize = rustix::cmsg_space!(ScmRights(xlio_ring::RingParts::MAX_DESCRIPTORS));

pub(super) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?)
}

/// Repeats a call, with `on_timeout` in between if the socket has a timeout and that passes.
fn retry<T>(
    on_timeout: &mut impl FnMut(),
    mut call: impl FnMut() -> rustix::io::Result<T>,
) -> io::Result<T> {
    loop {
        match retry_on_intr(&mut call) {
            Err(Errno::AGAIN) => on_timeout(),
            result => return Ok(result?),
        }
    }
}

/// A short message is written in one piece, so several processes may share a socket for those.
pub(super) fn send(
    socket: BorrowedFd<'_>,
    body: &[u8],
    descriptors: &[BorrowedFd<'_>],
    mut on_timeout: impl FnMut(),
) -> io::Result<()> {
    let len = (body.len() as u32).to_ne_bytes();
    let mut slices = [IoSlice::new(&len), IoSlice::new(body)];
    let mut rest = &mut slices[..];
    let mut space = [MaybeUninit::uninit(); CONTROL];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() && !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    while !rest.is_empty() {
        let sent = retry(&mut on_timeout, || {
            rustix::net::sendmsg(socket, rest, &mut control, SendFlags::NOSIGNAL)
        })?;
        IoSlice::advance_slices(&mut rest, sent);
        control.clear();
    }
    Ok(())
}

pub(super) fn receive(
    socket: BorrowedFd<'_>,
    mut on_timeout: impl FnMut(),
) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let mut descriptors = Vec::new();
    let mut len = [0; 4];
    fill(socket, &mut len, &mut descriptors, &mut on_timeout)?;
    let len = u32::from_ne_bytes(len) as usize;
    if len > MAX_MESSAGE {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut body = vec![0; len];
    fill(socket, &mut body, &mut Vec::new(), &mut on_timeout)?;
    Ok((body, descriptors))
}

fn fill(
    socket: BorrowedFd<'_>,
    mut buffer: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
    on_timeout: &mut impl FnMut(),
) -> io::Result<()> {
    while !buffer.is_empty() {
        let mut space = [MaybeUninit::uninit(); CONTROL];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let message = retry(on_timeout, || {
            rustix::net::recvmsg(
                socket,
                &mut [IoSliceMut::new(buffer)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        if message.bytes == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        for message in control.drain() {
            if let (RecvAncillaryMessage::ScmRights(received), true) =
                (message, descriptors.is_empty())
            {
                descriptors.extend(received);
            }
        }
        buffer = &mut buffer[message.bytes..];
    }
    Ok(())
}
