//! The steps of a [`Handshake`], in which one end makes a channel's memory and link, and the other maps them.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use xlio_shm::Shared;

use crate::daemon::DaemonsMemory;
use crate::handshake::Handshake;
use crate::identity::can_signal_us;
use crate::link::Link;
use crate::message::Message;
use crate::ring::{FILE_NAME, Rings};
use crate::{Channel, Obstacle, StreamSet};

/// What has come of a step.
pub(crate) enum Turn {
    Waiting(Handshake),
    Done(Box<Channel>),
}

impl<T> StreamSet<T> {
    pub(crate) fn greet(&mut self, mut handshake: Handshake) -> Result<Handshake, Obstacle> {
        let (control, is_introduced) = (
            &handshake.sockets.control,
            handshake.daemons_memory.is_some(),
        );
        handshake.is_trusted = !is_introduced && can_signal_us(control.as_fd());
        let can_receive =
            is_introduced || handshake.is_trusted || self.inspector.is_available(handshake.user()?);
        handshake.has_greeted = true;
        Message::Greeting { can_receive }.send(control, &[])?;
        Ok(handshake)
    }

    /// Answers the peer's message, if it has come.
    pub(crate) fn take_turn(&mut self, mut handshake: Handshake) -> Result<Turn, Obstacle> {
        let received = match Message::receive(&handshake.sockets.control, 0) {
            Err(Obstacle::Descriptors) => self.receive_with_memory(&handshake),
            Err(Obstacle::OtherVersion) if !handshake.has_greeted => {
                // So the peer learns of it too.
                let _ = self.greet(handshake);
                return Err(Obstacle::OtherVersion);
            }
            received => received,
        };
        let Some((message, files)) = received? else {
            return Ok(Turn::Waiting(handshake));
        };
        handshake.flag = None;
        let can_invite = match message {
            Message::Invitation { link, is_new } => {
                return self.accept(handshake, link, is_new, &files).map(Turn::Done);
            }
            Message::Greeting { .. } if handshake.daemons_memory.is_some() => Ok(()),
            Message::Greeting { can_receive: true } => {
                self.unread.check_room(handshake.peer.tenant)
            }
            Message::Greeting { can_receive: false } => Err(Obstacle::NoInspection),
        };
        match can_invite {
            Ok(()) => self.invite(handshake).map(Turn::Done),
            Err(obstacle) if handshake.has_greeted => Err(obstacle),
            Err(_) => self.greet(handshake).map(Turn::Waiting),
        }
    }

    fn receive_with_memory(
        &mut self,
        handshake: &Handshake,
    ) -> Result<Option<(Message, Vec<OwnedFd>)>, Obstacle> {
        let control = handshake.sockets.control.as_fd();
        let is_harmless = handshake.is_trusted
            || handshake.daemons_memory.is_none()
                && (self.inspector.finds_only_memory(control, handshake.user()?)).map_err(
                    |error| match error.raw_os_error() {
                        Some(libc::EMFILE) => Obstacle::Descriptors,
                        Some(libc::ETOOMANYREFS) => Obstacle::FilesInTransit,
                        _ => Obstacle::NoInspection,
                    },
                )?;
        match is_harmless {
            true => Message::receive(control, 2),
            false => Err(Obstacle::NotMemory),
        }
    }

    fn invite(&mut self, handshake: Handshake) -> Result<Box<Channel>, Obstacle> {
        let Handshake { sockets, peer, .. } = handshake;
        let mut files = Vec::new();
        let (rings, inboxes) = match handshake.daemons_memory {
            Some(DaemonsMemory { rings, inboxes }) => (rings, Some(inboxes)),
            None => (create(&mut files)?, None),
        };
        let known = self.links.iter().find(|link| {
            let is_theirs =
                link.side == 0 && peer.process.is_some() && link.process == peer.process;
            is_theirs && !link.is_broken() && link.is_joined()
        });
        let (link, control, is_new) = match known.cloned() {
            Some(link) => (link, Arc::new(sockets.control), false),
            None => {
                let mut id = [0; 8];
                rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
                let inboxes = inboxes.map_or_else(|| create(&mut files), Ok)?;
                let link = Link::new(u64::from_ne_bytes(id), peer.process, 0, inboxes, sockets);
                let link = self.add_link(link)?;
                (link.clone(), link.control.clone(), true)
            }
        };
        if !files.is_empty() {
            self.unread.add(peer.tenant, &control)?;
        }
        let files: Vec<BorrowedFd<'_>> = files.iter().map(AsFd::as_fd).collect();
        Message::Invitation {
            link: link.id,
            is_new,
        }
        .send(control, &files)?;
        Ok(self.channel(rings, link))
    }

    fn accept(
        &mut self,
        handshake: Handshake,
        id: u64,
        is_new: bool,
        files: &[OwnedFd],
    ) -> Result<Box<Channel>, Obstacle> {
        let (rings, inboxes) = match (handshake.daemons_memory, files) {
            (Some(DaemonsMemory { rings, inboxes }), _) => (rings, Some(inboxes)),
            (None, [rings]) => (Shared::open(rings)?, None),
            (None, [rings, inboxes]) => (Shared::open(rings)?, Some(Shared::open(inboxes)?)),
            _ => return Err(Obstacle::NotMemory),
        };
        let process = handshake.peer.process;
        let link = match inboxes.filter(|_| is_new) {
            Some(inboxes) => {
                self.add_link(Link::new(id, process, 1, inboxes, handshake.sockets))?
            }
            None => {
                let is_named = |link: &Link| link.side == 1 && link.id == id;
                let link = (self.links.iter()).find(|it| is_named(it) && it.process == process);
                // We have dropped it since. The peer will notice, and make another.
                link.cloned().ok_or(Obstacle::PeerAbsent)?
            }
        };
        Ok(self.channel(rings, link))
    }

    fn channel(&self, memory: Shared<Rings>, link: Arc<Link>) -> Box<Channel> {
        Box::new(Channel::new(memory.into(), link, self.wait_budget.clone()))
    }
}

/// Makes memory, and adds its file to those that are to be sent.
fn create<M: xlio_shm::Shareable>(files: &mut Vec<OwnedFd>) -> std::io::Result<Shared<M>> {
    let (memory, file) = Shared::create(FILE_NAME)?;
    files.push(file);
    Ok(memory)
}
