//! A connection's offer to share memory, until it has a channel.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};
use xlio_host::sync::lock;

use crate::caller::Call;
use crate::daemon::Ticket;
use crate::flag::Flag;
use crate::handshake::Handshake;
use crate::listener::Listener;
use crate::{Channel, Obstacle};

/// Offers in one process whose peer has not come. Each holds a descriptor, and most peers never do.
fn max_offers() -> usize {
    let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (descriptors / 16).clamp(32, 1024) as usize
}

/// How much longer an offer is kept if its peer has come.
const GRACE: Duration = Duration::from_secs(1);

/// One connection's offer to its peer. Dropping it withdraws it, which is due before the socket is closed.
#[derive(Default)]
pub struct Offer(pub(crate) Option<Box<Progress>>);

#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) state: Option<SharedState>,
    pub(crate) ticket: Option<Ticket>,
    /// Set if the last try found no peer in this network namespace.
    pub(crate) beyond_namespace: Option<Obstacle>,
    /// Tries that are left to follow each other without a pause.
    pub(crate) quick_tries: u8,
    /// Since when the two ends have been taking turns.
    pub(crate) turns_began: Option<Instant>,
    pub(crate) has_other_version: bool,
}

/// It is `None` once it has made room for a newer offer.
pub(crate) type SharedState = Arc<Mutex<Option<OfferState>>>;

pub(crate) enum OfferState {
    Listening(Listener),
    Calling(Call),
    Handshaking(Handshake),
    Answered(Box<Channel>),
}

impl Offer {
    /// Whether this socket option may be changed while an offer stands. [Suspend](Self::suspend_for_option) the offer
    /// before the program reads or sets it.
    pub fn uses_option(level: i32, name: i32) -> bool {
        crate::flag::uses_option(level, name)
    }

    /// Keeps a channel that cannot be attached just now for the next [`StreamSet::pair`](crate::StreamSet::pair).
    pub fn keep(&mut self, channel: Box<Channel>) {
        let state = Arc::new(Mutex::new(Some(OfferState::Answered(channel))));
        self.0.get_or_insert_default().state = Some(state);
    }

    /// Gives the socket the program's own options back. The next [`StreamSet::pair`](crate::StreamSet::pair) starts again if need be.
    ///
    /// Call it too before closing one of several descriptors of the socket, or letting another process have it.
    pub fn suspend(&mut self) {
        self.suspend_if(|_| true);
    }

    /// The same, only if this option has another value than the program's. Some programs set keepalive for each request.
    pub fn suspend_for_option(&mut self, level: i32, name: i32) {
        self.suspend_if(|flag| flag.changes(level, name));
    }

    fn suspend_if(&mut self, is_in_the_way: impl Fn(&Flag) -> bool) {
        if let Some(state) = self.0.as_ref().and_then(|it| it.state.as_ref()) {
            lock(state).take_if(|state| match state {
                OfferState::Calling(call) => is_in_the_way(&call.flag),
                OfferState::Handshaking(it) => it.flag.as_ref().is_some_and(is_in_the_way),
                OfferState::Listening(_) | OfferState::Answered(_) => false,
            });
        }
    }

    /// Whether the next try is best made at the program's very next call, since the two ends are taking turns.
    pub fn is_under_way(&self) -> bool {
        self.0.as_ref().is_some_and(|it| it.quick_tries > 0)
    }

    /// Whether the peer's turn is likely to come soon, so that the pause before the next try should not grow.
    pub fn expects_peer(&self) -> bool {
        const LONGEST: Duration = Duration::from_secs(2);
        let began = self.0.as_ref().and_then(|it| it.turns_began);
        began.is_some_and(|it| it.elapsed() < LONGEST)
    }

    /// After [`Pairing::Remote`](crate::Pairing::Remote): what stands in the way if the peer is on this host after all.
    pub fn obstacle(&self) -> Option<&Obstacle> {
        self.0.as_ref()?.beyond_namespace.as_ref()
    }
}

/// A process's offers, of which the oldest make room for new ones.
#[derive(Default)]
pub(crate) struct Offers {
    newest: VecDeque<Weak<Mutex<Option<OfferState>>>>,
    /// Older ones whose peer had come, and since when they are here.
    under_way: VecDeque<(Weak<Mutex<Option<OfferState>>>, Instant)>,
}

impl Offers {
    pub(crate) fn add(&mut self, state: OfferState) -> SharedState {
        let state = Arc::new(Mutex::new(Some(state)));
        self.newest.retain(|offer| offer.strong_count() > 0);
        self.newest.push_back(Arc::downgrade(&state));
        if self.newest.len() > max_offers()
            && let Some(oldest) = self.newest.pop_front().and_then(|it| it.upgrade())
        {
            let is_alone = |it: &mut _| matches!(it, OfferState::Listening(it) if !it.has_caller());
            if lock(&oldest).take_if(is_alone).is_none() {
                self.under_way
                    .push_back((Arc::downgrade(&oldest), Instant::now()));
            }
        }
        while let Some((late, _)) = self
            .under_way
            .pop_front_if(|(_, since)| since.elapsed() > GRACE)
        {
            late.upgrade().into_iter().for_each(|it| *lock(&it) = None);
        }
        state
    }
}
