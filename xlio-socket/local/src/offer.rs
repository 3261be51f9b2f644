//! A connection's offer to share memory, while its peer has not come.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use xlio_host::PrivateFd;

use crate::Channel;

/// One connection's offer to its peer. Dropping it withdraws it.
#[derive(Default)]
pub struct Offer(pub(crate) Option<Arc<Mutex<OfferState>>>);

impl Offer {
    /// Keeps a channel that cannot be attached just now for the next [`StreamSet::pair`](crate::StreamSet::pair).
    pub fn keep(&mut self, channel: Box<Channel>) {
        self.0 = Some(Arc::new(Mutex::new(OfferState::Answered(channel))));
    }
}

pub(crate) enum OfferState {
    /// The listener, and a caller whose message is still to come.
    Open(PrivateFd, Option<PrivateFd>),
    Answered(Box<Channel>),
    /// It made room for a newer one, and is to be made again.
    Evicted,
}

pub(crate) fn lock(state: &Mutex<OfferState>) -> MutexGuard<'_, OfferState> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}
