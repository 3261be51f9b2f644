//! Setting up a channel's memory and link: one end makes them and sends an [`Invitation`], and the other maps them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use xlio_host::PrivateFd;
use xlio_shm::{PeerSocket, Shared, unix};

use crate::invitation::Invitation;
use crate::link::{Link, Sockets};
use crate::ring::Rings;
use crate::unread::{Tenant, Unread};
use crate::{Channel, Obstacle, StreamSet};

const FILE_NAME: &std::ffi::CStr = c"xlio-local";

impl<T> StreamSet<T> {
    /// Sends an invitation to `process`, which is known to be the other end. If that takes a new link,
    /// `doorbell` is given its id. [`Unread::check_room`](crate::unread::Unread::check_room) comes first.
    pub(crate) fn invite(
        &mut self,
        control: PeerSocket<PrivateFd>,
        doorbell: impl FnOnce(u64) -> Result<PeerSocket<PrivateFd>, Obstacle>,
        (process, tenant): (Option<u64>, Tenant),
        handle: Option<BorrowedFd<'_>>,
    ) -> Result<Box<Channel>, Obstacle> {
        let (memory, file) = Shared::<Rings>::create(FILE_NAME)?;
        let send = |unread: &mut Unread, socket: &Arc<_>, id, files: &[BorrowedFd<'_>]| {
            unread.add(tenant, socket)?;
            let files = [&[file.as_fd()], files, handle.as_slice()].concat();
            unix::send(socket, id, &files).map_err(|error| match error.kind() {
                io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => Obstacle::PeerAbsent,
                _ => error.into(),
            })
        };
        let known = self.links.iter().find(|link| {
            let is_theirs = link.side == 0 && process.is_some() && link.process == process;
            is_theirs && !link.is_broken() && link.is_joined()
        });
        let link = match known.cloned() {
            Some(link) => {
                send(&mut self.unread, &Arc::new(control), link.id, &[]).map(|()| link)?
            }
            None => {
                let mut id = [0; 8];
                rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
                let id = u64::from_ne_bytes(id);
                let (inboxes, inbox_file) = Shared::create(FILE_NAME)?;
                let link = Link::new(id, process, 0, inboxes, doorbell(id)?, control)?;
                let link = self.add_link(link)?;
                send(&mut self.unread, &link.control, id, &[inbox_file.as_fd()])?;
                link
            }
        };
        Ok(self.channel(memory, link))
    }

    /// Takes up what `process`, which is known to be the other end, has sent.
    pub(crate) fn accept(
        &mut self,
        sockets: Sockets,
        process: Option<u64>,
        invitation: &Invitation,
    ) -> Result<Box<Channel>, Obstacle> {
        let id = invitation.link;
        let link = match &invitation.inboxes {
            None => {
                let is_named = |link: &Link| link.side == 1 && link.id == id;
                let link = (self.links.iter()).find(|it| is_named(it) && it.process == process);
                // We have dropped it since. The peer will notice, and make another.
                link.cloned().ok_or(Obstacle::PeerAbsent)?
            }
            Some(inboxes) => {
                let doorbell = sockets.doorbell.ok_or(Obstacle::PeerAbsent)?;
                let inboxes = Shared::open(inboxes)?;
                let link = Link::new(id, process, 1, inboxes, doorbell, sockets.control)?;
                self.add_link(link)?
            }
        };
        Ok(self.channel(Shared::open(&invitation.rings)?, link))
    }

    fn channel(&self, memory: Shared<Rings>, link: Arc<Link>) -> Box<Channel> {
        Box::new(Channel::new(memory.into(), link, self.wait_budget.clone()))
    }
}
