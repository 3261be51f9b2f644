//! How a connection's two ends find and recognise each other, with no byte on the connection.
//!
//! In one network namespace each end has an abstract socket name, made of the two sockets' inodes. The
//! first to come [listens](crate::listener) at its own, and the second [calls](crate::caller) there. Each proves that
//! it holds its TCP socket by changing that socket's [flag](crate::flag). A [handshake](crate::handshake) follows.
//!
//! Where the kernel lists no peer, the [daemon](crate::daemon) looks for one.

use std::path::Path;
use std::time::Instant;

use xlio_host::sync::lock;
use xlio_host::{LocalPeer, Shadow};

use crate::caller::{Call, find_listener};
use crate::daemon::{Daemon, Verdict};
use crate::flag::{Form, check_lowered};
use crate::handshake::Handshake;
use crate::identity::Ends;
use crate::listener::Listener;
use crate::offer::{Offer, OfferState, Progress};
use crate::setup::Turn;
use crate::{Channel, Obstacle, StreamSet};

/// Tries that follow each other at once while the two ends take turns, before there is a pause again.
const QUICK_TRIES: u8 = 6;

/// How far two ends have come.
#[non_exhaustive]
pub enum Pairing {
    /// The peer seems to be on another host. Unless the offer's [obstacle](Offer::obstacle) is
    /// [`Obstacle::NoDirectory`], a later try may still find it on this one.
    Remote,
    /// Keep the offer, and try again.
    Waiting(Obstacle),
    /// Both have the memory. [`StreamSet::attach`] starts to use it.
    Ready(Box<Channel>),
}

impl<T> StreamSet<T> {
    /// Has this set use the daemon in `directory`, whenever there is one. Only the first call counts.
    pub fn use_daemon(&mut self, directory: &Path) {
        self.daemon.get_or_insert_with(|| Daemon::new(directory));
    }

    /// Takes the next step towards sharing memory with the peer of a connected socket. Never waits for that peer.
    pub fn pair(&mut self, shadow: Shadow<'_>, offer: &mut Offer) -> Pairing {
        let progress = offer.0.get_or_insert_default();
        progress.beyond_namespace = None;
        let quick_tries = std::mem::take(&mut progress.quick_tries);
        let outcome = self.step(shadow, progress);
        if progress.quick_tries > 0 && quick_tries > 0 {
            progress.quick_tries = quick_tries - 1;
        }
        match outcome {
            Ok(mut channel) => {
                channel.ticket = channel.ticket.take().or(progress.ticket.take());
                offer.0 = None;
                Pairing::Ready(channel)
            }
            Err(Obstacle::Asking) => Pairing::Waiting(Obstacle::Asking),
            Err(_) if progress.beyond_namespace.is_some() => Pairing::Remote,
            Err(obstacle) => Pairing::Waiting(obstacle),
        }
    }

    fn step(
        &mut self,
        shadow: Shadow<'_>,
        progress: &mut Progress,
    ) -> Result<Box<Channel>, Obstacle> {
        if progress.has_other_version {
            return Err(Obstacle::OtherVersion);
        }
        let shared = match progress.state.take().filter(|it| lock(it).is_some()) {
            Some(shared) => shared,
            None => {
                let state = self.begin(shadow, progress)?;
                self.offers.add(state)
            }
        };
        let state = lock(&shared).take().ok_or(Obstacle::PeerAbsent)?;
        let state = self.advance(shadow, state).inspect_err(|obstacle| {
            progress.ticket = None;
            progress.has_other_version = *obstacle == Obstacle::OtherVersion;
        })?;
        let (obstacle, is_under_way) = match &state {
            OfferState::Listening(it) if it.has_caller() => (Obstacle::Handshake, true),
            OfferState::Listening(it)
                if !it.is_listening() && it.watch.ends.form == Form::Timer =>
            {
                (Obstacle::NoNetlink, true)
            }
            OfferState::Listening(it) => (Obstacle::PeerAbsent, !it.is_listening()),
            _ => (Obstacle::Handshake, true),
        };
        if let OfferState::Answered(channel) = state {
            return Ok(channel);
        }
        *lock(&shared) = Some(state);
        progress.state = Some(shared);
        progress.quick_tries = if is_under_way { QUICK_TRIES } else { 0 };
        progress.turns_began =
            is_under_way.then(|| progress.turns_began.unwrap_or_else(Instant::now));
        Err(obstacle)
    }

    /// Goes as far as it can without the peer.
    fn advance(&mut self, shadow: Shadow<'_>, state: OfferState) -> Result<OfferState, Obstacle> {
        Ok(match state {
            OfferState::Listening(mut listener) => {
                let was_listening = listener.is_listening();
                if let Some((sockets, flag)) = listener.advance(shadow)? {
                    return self
                        .greet(Handshake::direct(sockets, Some(flag))?)
                        .map(OfferState::Handshaking);
                }
                if !was_listening {
                    return Ok(OfferState::Listening(listener));
                }
                // The peer listens too if the two came at once.
                let ends = listener.watch.ends;
                match find_listener(&ends, ends.is_lower())? {
                    Some(form) => {
                        drop(listener);
                        let call = Call::begin(shadow, ends, form)?;
                        self.advance(shadow, OfferState::Calling(call))?
                    }
                    None => OfferState::Listening(listener),
                }
            }
            OfferState::Calling(mut call) => match call.advance(shadow)? {
                true => {
                    let handshake = Handshake::direct(call.into_sockets(), None)?;
                    self.advance(shadow, OfferState::Handshaking(handshake))?
                }
                false => OfferState::Calling(call),
            },
            OfferState::Handshaking(handshake) => match self.take_turn(handshake)? {
                Turn::Waiting(handshake) => OfferState::Handshaking(handshake),
                Turn::Done(channel) => OfferState::Answered(channel),
            },
            answered @ OfferState::Answered(_) => answered,
        })
    }

    fn begin(
        &mut self,
        shadow: Shadow<'_>,
        progress: &mut Progress,
    ) -> Result<OfferState, Obstacle> {
        let is_with_daemon = progress.ticket.as_ref().is_some_and(|it| it.needs_peer);
        let peer = match is_with_daemon {
            true => Ok(None),
            false => shadow.local_peer(),
        };
        let outcome = match peer {
            Ok(Some(peer)) => return self.begin_directly(shadow, &peer, progress),
            Ok(None) => self.ask_for_peer(shadow, progress),
            Err(error) => Err(error.into()),
        };
        outcome.inspect_err(|obstacle| progress.beyond_namespace = Some(obstacle.clone()))
    }

    fn begin_directly(
        &mut self,
        shadow: Shadow<'_>,
        peer: &LocalPeer,
        progress: &mut Progress,
    ) -> Result<OfferState, Obstacle> {
        if peer.uid.is_none() || !peer.established {
            return Err(Obstacle::PeerAbsent);
        }
        self.ask_for_admission(shadow, progress)?;
        let ends = Ends::new(shadow, peer)?;
        match find_listener(&ends, true)? {
            Some(form) => Call::begin(shadow, ends, form).map(OfferState::Calling),
            None => check_lowered(shadow)
                .and_then(|()| Listener::open(ends))
                .map(OfferState::Listening),
        }
    }

    fn ask_for_peer(
        &mut self,
        shadow: Shadow<'_>,
        progress: &mut Progress,
    ) -> Result<OfferState, Obstacle> {
        let daemon = self.daemon.as_ref().ok_or(Obstacle::NoDirectory)?;
        progress.ticket.take_if(|ticket| !ticket.needs_peer);
        let ticket = (progress.ticket).get_or_insert_with(|| daemon.ask(shadow, true));
        let verdict = match ticket.poll() {
            Verdict::Matched => ticket.collect(shadow),
            verdict => verdict,
        };
        let outcome = match verdict {
            Verdict::Pending => return Err(ticket.silence()),
            Verdict::Matched => return Err(Obstacle::NotIntroduced),
            Verdict::Admitted if ticket.silence() == Obstacle::Asking => {
                return Err(Obstacle::Asking);
            }
            Verdict::Admitted => return Err(Obstacle::Unmatched),
            Verdict::Introduced(it) if it.invites => Ok(Handshake::introduced(*it)),
            Verdict::Introduced(it) => self.greet(Handshake::introduced(*it)),
            // Its handshake was given up.
            Verdict::Collected => Err(Obstacle::Handshake),
            Verdict::Declined(obstacle) | Verdict::Revoked(obstacle) => Err(obstacle),
        };
        outcome
            .map(OfferState::Handshaking)
            .inspect_err(|_| progress.ticket = None)
    }

    /// A daemon that is there judges the connection first. One that is slow does so afterwards.
    fn ask_for_admission(
        &self,
        shadow: Shadow<'_>,
        progress: &mut Progress,
    ) -> Result<(), Obstacle> {
        let Some(daemon) = &self.daemon else {
            return Ok(());
        };
        let ticket = (progress.ticket).get_or_insert_with(|| daemon.ask(shadow, false));
        match ticket.poll() {
            Verdict::Pending if ticket.silence() == Obstacle::Asking => Err(Obstacle::Asking),
            Verdict::Declined(obstacle @ Obstacle::Asking) | Verdict::Revoked(obstacle) => {
                progress.ticket = None;
                Err(obstacle)
            }
            _ => Ok(()),
        }
    }
}
