//! Merging the two links of peers that connected to each other at the same time.
//!
//! With a link for each direction, TCP's acknowledgments cannot ride on replies, which doubles the
//! time of a round trip. So one peer moves to the other's link. It sends `Retire` as the last frame
//! on its own, and `Resume` on the other. Its peer reads nothing after `Resume` until it has read
//! `Retire`, which keeps the messages in order without making the sender wait.

use std::collections::HashMap;

use super::Engine;
use super::connection::Connection;
use crate::wire::{Frame, Header};

impl Connection {
    fn is_idle(&self) -> bool {
        self.operations.is_empty()
            && self.rendezvous.is_empty()
            && self.outgoing.is_empty()
            && self.batch.is_empty()
            && self.grants.is_unused()
    }
}

impl Engine {
    /// Says whether there may be more to merge later.
    #[inline(never)]
    pub(super) fn merge_links(&mut self) -> bool {
        let mut is_unfinished = false;
        let mut accepted = HashMap::new();
        for (index, connection) in &self.connections {
            match (connection.remote, connection.peer) {
                (None, _) => is_unfinished = true,
                // The endpoint with the greater nonce is the one that moves.
                (Some(remote), Some(peer))
                    if !connection.is_active && remote.nonce < self.nonce =>
                {
                    accepted.insert((peer, remote.nonce), index);
                }
                _ => {}
            }
        }
        for ((peer, nonce), theirs) in accepted {
            let Some(route) = self
                .routes
                .get_mut(peer.0 as usize)
                .and_then(Option::as_mut)
            else {
                continue;
            };
            let Some((own, other)) = (*route != theirs)
                .then(|| self.connections.get2_mut(*route, theirs))
                .flatten()
            else {
                continue;
            };
            let is_same_peer =
                (own.address.as_ref()).is_some_and(|address| other.link.comes_from(address));
            let Some(remote) = own.remote.filter(|remote| remote.nonce == nonce) else {
                continue;
            };
            if !own.is_active || !is_same_peer || own.is_ending() || other.is_ending() {
                continue;
            }
            if !own.is_idle() {
                is_unfinished |= own.grants.is_unused();
                continue;
            }
            own.queue(Header::new(Frame::Retire, 0));
            own.is_retired = true;
            other.queue(Header {
                data: remote.id.pack().into(),
                ..Header::new(Frame::Resume, 0)
            });
            *route = theirs;
        }
        is_unfinished
    }

    /// Lets links go on whose peer's earlier link has ended, and says whether there were any.
    #[inline(never)]
    pub(super) fn resume_links(&mut self) -> bool {
        let mut is_any_resumed = false;
        let paused = self
            .connections
            .iter()
            .filter_map(|(index, connection)| Some((index, connection.paused_for?)));
        for (index, earlier) in paused.collect::<Vec<_>>() {
            let connection = self.connections.get(earlier.index as usize);
            if !connection
                .is_some_and(|connection| connection.id == earlier && !connection.is_active)
            {
                self.connections[index].paused_for = None;
                self.connections[index].readable = true;
                is_any_resumed = true;
            }
        }
        is_any_resumed
    }
}
