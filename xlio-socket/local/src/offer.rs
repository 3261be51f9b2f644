//! A connection's offer to share memory, while its peer has not come.

use std::sync::{Arc, Mutex};

use xlio_host::{LocalPeer, PrivateFd};
use xlio_shm::Foreign;

use crate::daemon::Ticket;
use crate::{Channel, Obstacle};

/// One connection's offer to its peer. Dropping it withdraws it.
#[derive(Default)]
pub struct Offer(pub(crate) Option<Box<Progress>>);

#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) state: Option<Arc<Mutex<OfferState>>>,
    pub(crate) ticket: Option<Ticket>,
    /// Set if the last try found no peer in this network namespace.
    pub(crate) beyond_namespace: Option<Obstacle>,
}

impl Offer {
    /// Keeps a channel that cannot be attached just now for the next [`StreamSet::pair`](crate::StreamSet::pair).
    pub fn keep(&mut self, channel: Box<Channel>) {
        let state = Arc::new(Mutex::new(OfferState::Answered(channel)));
        self.0.get_or_insert_default().state = Some(state);
    }

    /// After [`Pairing::Remote`](crate::Pairing::Remote): what stands in the way if the peer is on this host after all.
    pub fn obstacle(&self) -> Option<&Obstacle> {
        self.0.as_ref()?.beyond_namespace.as_ref()
    }
}

pub(crate) enum OfferState {
    /// It listens for this peer.
    Open {
        peer: LocalPeer,
        listener: Foreign<PrivateFd>,
        /// One whose message is still to come.
        caller: Option<Foreign<PrivateFd>>,
    },
    /// The daemon has joined it to this process, whose message is still to come.
    Introduced(PrivateFd, u64),
    Answered(Box<Channel>),
    /// The peer has come, in vain.
    Failed(Obstacle),
    /// It made room for a newer one, and is to be made again.
    Evicted,
}
