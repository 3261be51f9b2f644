//! A connection's offer to share memory, while its peer has not come.

use std::sync::{Arc, Mutex};

use xlio_host::sync::lock;

use crate::daemon::{Introduction, Ticket};
use crate::listener::Listener;
use crate::{Channel, Obstacle};

/// One connection's offer to its peer. Dropping it withdraws it, which is due before the socket is closed.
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
    /// Whether this socket option is changed while an offer stands. [Suspend](Self::suspend) the offer
    /// before the program reads it, and drop the offer before the program sets it.
    pub fn uses_option(level: i32, name: i32) -> bool {
        level == libc::IPPROTO_IP && crate::flag::OPTIONS.contains(&name)
    }

    /// Keeps a channel that cannot be attached just now for the next [`StreamSet::pair`](crate::StreamSet::pair).
    pub fn keep(&mut self, channel: Box<Channel>) {
        let state = Arc::new(Mutex::new(OfferState::Answered(channel)));
        self.0.get_or_insert_default().state = Some(state);
    }

    /// Stops telling the peer that this process is listening, until the next [`StreamSet::pair`](crate::StreamSet::pair).
    ///
    /// Call it before closing one of several descriptors of the socket, or letting another process have it.
    /// If the socket outlived this process with the offer standing, a stranger could listen in its place.
    pub fn suspend(&mut self) {
        if let Some(state) = self.0.as_ref().and_then(|it| it.state.as_ref())
            && let OfferState::Open(listener) = &*lock(state)
        {
            listener.flag.lower();
        }
    }

    /// After [`Pairing::Remote`](crate::Pairing::Remote): what stands in the way if the peer is on this host after all.
    pub fn obstacle(&self) -> Option<&Obstacle> {
        self.0.as_ref()?.beyond_namespace.as_ref()
    }
}

pub(crate) enum OfferState {
    Open(Listener),
    /// The daemon has joined it to this process, whose message is still to come.
    Introduced(Introduction),
    Answered(Box<Channel>),
    /// The peer has come, in vain.
    Failed(Obstacle),
    /// It made room for a newer one, and is to be made again.
    Evicted,
}
