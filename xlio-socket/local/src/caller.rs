//! The end that comes second: it makes sure that the peer is who listens at the peer's name, and only
//! then sends the memory, and the handle that proves who it is itself.
//!
//! Whoever has a handle can show it again. So it goes to nobody but the other end, for whom it opens
//! only that end's own door.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::net;
use xlio_host::{PrivateFd, Shadow};
use xlio_shm::{PeerSocket, unix};

use crate::identity::{Ends, Identity};
use crate::listener::private;
use crate::{Channel, Obstacle, StreamSet, flag};

impl<T> StreamSet<T> {
    /// The handle to call with, if the peer is listening. `ends` must be fresh.
    ///
    /// Without netlink it is slow to find that out, which is tried only if `is_last_resort`.
    pub(crate) fn prepare_call(
        &mut self,
        shadow: Shadow<'_>,
        ends: &Ends,
        is_last_resort: bool,
    ) -> Result<OwnedFd, Obstacle> {
        if !ends.knows_user {
            return Err(Obstacle::UnmappedUser);
        }
        let listens = match ends.peer.options {
            Some(options) => flag::is_raised(options),
            None => {
                is_last_resort
                    && !self.lock_table_budget.available().is_zero()
                    && connect(ends).is_ok()
                    && self.is_in_lock_table(shadow, ends)?
            }
        };
        if !listens {
            return Err(Obstacle::PeerAbsent);
        }
        self.unread.check_room(ends.tenant())?;
        shadow.handle().map_err(|error| match error.into() {
            Obstacle::Descriptors => Obstacle::Descriptors,
            _ => Obstacle::NoProof,
        })
    }

    /// Follows [`prepare_call`](Self::prepare_call).
    pub(crate) fn call(
        &mut self,
        shadow: Shadow<'_>,
        ends: &Ends,
        handle: &OwnedFd,
    ) -> Result<Box<Channel>, Obstacle> {
        let control = connect(ends)?;
        let listener = Identity::of(control.as_fd())?;
        if ends.peer.uid != Some(listener.uid) {
            return Err(Obstacle::NameTaken);
        }
        // The name may have changed hands since we saw the flag. But a connection that is still to be
        // accepted waits at the listener that has the name now.
        if !self.is_still_listening(shadow, ends)?
            || Shadow(control.as_fd()).unix_peer_inode().is_some()
        {
            return Err(Obstacle::PeerAbsent);
        }
        let doorbell = |link| {
            let socket = connect(ends)?;
            unix::send(&socket, link, &[]).map_err(|_| Obstacle::PeerAbsent)?;
            Ok(socket)
        };
        let peer = (listener.process, ends.tenant());
        self.invite(control, doorbell, peer, Some(handle.as_fd()))
    }

    fn is_still_listening(&self, shadow: Shadow<'_>, ends: &Ends) -> Result<bool, Obstacle> {
        match ends.peer.options {
            Some(_) => Ok((ends.refreshed(shadow)?.peer.options).is_some_and(flag::is_raised)),
            None => self.is_in_lock_table(shadow, ends),
        }
    }

    fn is_in_lock_table(&self, shadow: Shadow<'_>, ends: &Ends) -> Result<bool, Obstacle> {
        let start = Instant::now();
        let found = flag::is_in_lock_table(shadow, ends.peer.inode);
        self.lock_table_budget.spend(start.elapsed());
        found.map_err(|error| match error.into() {
            Obstacle::Descriptors => Obstacle::Descriptors,
            _ => Obstacle::FlagHidden,
        })
    }
}

fn connect(ends: &Ends) -> Result<PeerSocket<PrivateFd>, Obstacle> {
    let socket = private(unix::socket()?)?;
    net::connect(&socket, &ends.peers_name()?).map_err(|_| Obstacle::PeerAbsent)?;
    Ok(socket)
}
