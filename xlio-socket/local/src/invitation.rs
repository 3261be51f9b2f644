//! The one message in which an end gives the other the memory.
//!
//! Its number names a [`Link`]. Its descriptors are the rings; then, for a new link, the inboxes and
//! the doorbell; then the handle of the sender's socket, unless the sender's user is proof enough.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use xlio_shm::{Foreign, Shared, unix};

use crate::link::Link;
use crate::ring::Rings;
use crate::{Channel, Obstacle, StreamSet};

const FILE_NAME: &std::ffi::CStr = c"xlio-local";

pub(crate) struct Invitation {
    link: u64,
    files: Vec<OwnedFd>,
    pub(crate) handle: Option<OwnedFd>,
}

impl Drop for Invitation {
    fn drop(&mut self) {
        let files = self.files.drain(..).chain(self.handle.take());
        (files.filter(|file| rustix::net::sockopt::socket_type(file).is_ok()))
            .for_each(|socket| drop(Foreign::new(socket)));
    }
}

impl Invitation {
    pub(crate) fn has_new_link(&self) -> bool {
        self.files.len() > 1
    }

    /// `None` if it is still to come.
    pub(crate) fn receive(socket: BorrowedFd<'_>) -> io::Result<Option<Self>> {
        Ok(unix::receive(socket)?.map(|mut message| Self {
            link: message.number,
            handle: match message.files.len() {
                2 | 4 => message.files.pop(),
                _ => None,
            },
            files: message.files,
        }))
    }
}

impl<T> StreamSet<T> {
    /// Sends an invitation to `process`, which is known to be the other end.
    pub(crate) fn invite(
        &mut self,
        socket: BorrowedFd<'_>,
        process: Option<u64>,
        handle: Option<BorrowedFd<'_>>,
    ) -> Result<Box<Channel>, Obstacle> {
        let (memory, file) = Shared::<Rings>::create(FILE_NAME)?;
        let send = |link: &Link, files: &[BorrowedFd<'_>]| {
            let files = [&[file.as_fd()], files, handle.as_slice()].concat();
            unix::send(socket, link.id, &files).map_err(|error| match error.kind() {
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Obstacle::PeerAbsent,
                _ => error.into(),
            })
        };
        let known = self.links.iter().find(|link| {
            let is_theirs = link.side == 0 && process.is_some() && link.process == process;
            is_theirs && !link.is_broken() && link.is_joined()
        });
        let link = match known.cloned() {
            Some(link) => send(&link, &[]).map(|()| link)?,
            None => {
                let mut id = [0; 8];
                rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
                let (inboxes, inbox_file) = Shared::create(FILE_NAME)?;
                let (ours, theirs) = unix::pair()?;
                let id = u64::from_ne_bytes(id);
                let link = Link::new(id, process, 0, inboxes, ours.as_fd(), socket)?;
                let link = self.add_link(link)?;
                send(&link, &[inbox_file.as_fd(), theirs.as_fd()])?;
                link
            }
        };
        Ok(self.channel(memory, link))
    }

    /// Takes up what `process`, which is known to be the other end, has sent on `socket`.
    pub(crate) fn accept(
        &mut self,
        socket: BorrowedFd<'_>,
        process: Option<u64>,
        invitation: &Invitation,
    ) -> Result<Box<Channel>, Obstacle> {
        let id = invitation.link;
        let (memory, link) = match &invitation.files[..] {
            [memory] => {
                let is_named = |link: &Link| link.side == 1 && link.id == id;
                let link = (self.links.iter()).find(|it| is_named(it) && it.process == process);
                // We have dropped it since. The peer will notice, and make another.
                (memory, link.cloned().ok_or(Obstacle::PeerAbsent)?)
            }
            [memory, inboxes, doorbell] if unix::is_socket(doorbell) => {
                let inboxes = Shared::open(inboxes)?;
                let link = Link::new(id, process, 1, inboxes, doorbell.as_fd(), socket)?;
                (memory, self.add_link(link)?)
            }
            _ => return Err(io::Error::other("the peer's invitation is incomplete").into()),
        };
        Ok(self.channel(Shared::open(memory)?, link))
    }

    fn channel(&self, memory: Shared<Rings>, link: std::sync::Arc<Link>) -> Box<Channel> {
        link.expect_stream();
        Box::new(Channel::new(memory.into(), link, self.wait_budget.clone()))
    }
}
