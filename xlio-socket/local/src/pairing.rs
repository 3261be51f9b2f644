//! How a connection's two ends find and recognise each other, with no byte on the connection.
//!
//! In one network namespace each end has an abstract socket name, made of the two sockets' inodes. The
//! first to come [listens](crate::listener) at its own, and raises a [flag](crate::flag) on its TCP socket to
//! prove that. The second [calls](crate::caller) there, with the memory and the handle of its TCP socket.
//!
//! The caller also checks that the listener runs as the owner of the peer's socket, so that no other user
//! gains from a flag that was left raised. So an end that is not its socket's owner, as after `accept` and
//! `setuid`, never listens, and one whose user namespace has no id for the peer's user never calls.
//!
//! Where the kernel lists no peer, the [daemon](crate::daemon) looks for one.

use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};

use xlio_host::sync::lock;
use xlio_host::{LocalPeer, Shadow};
use xlio_shm::{PassedFile, unix};

use crate::daemon::{Daemon, Introduction, Verdict};
use crate::identity::{Ends, Identity};
use crate::invitation::{self, Invitation};
use crate::link::Sockets;
use crate::listener::Listener;
use crate::offer::{Offer, OfferState, Progress};
use crate::{Channel, Obstacle, StreamSet};

/// Tries for which an end without netlink only listens, since a peer with it can call at less cost.
const PATIENT_TRIES: u32 = 6;
/// Tries for which one of two listening ends leaves the call to the other, which may be unable to make it.
const DEFERRALS: u32 = 2;
/// Open offers in one process. Each holds a descriptor, and most peers never come.
const MAX_OFFERS: usize = 32;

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

    /// Takes the next step towards sharing memory with the peer of a connected socket. Never blocks.
    pub fn pair(&mut self, shadow: Shadow<'_>, offer: &mut Offer) -> Pairing {
        let progress = offer.0.get_or_insert_default();
        progress.beyond_namespace = None;
        match self.step(shadow, progress) {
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
        if let Some(shared) = progress.state.take() {
            let mut state = lock(&shared);
            self.answer(&mut state);
            let obstacle = match &mut *state {
                OfferState::Open(_) => match self.call_if_both_listen(shadow, &mut state) {
                    Ok(channel) => return Ok(channel),
                    Err(obstacle) => obstacle,
                },
                _ => Obstacle::Introduced,
            };
            match std::mem::replace(&mut *state, OfferState::Evicted) {
                OfferState::Answered(channel) => return Ok(channel),
                OfferState::Failed(obstacle) => {
                    progress.ticket = None;
                    return Err(obstacle);
                }
                OfferState::Evicted => {}
                waiting => {
                    *state = waiting;
                    progress.state = Some(shared.clone());
                    return Err(obstacle);
                }
            }
        }
        let is_with_daemon = progress.ticket.as_ref().is_some_and(|it| it.needs_peer);
        let peer = match is_with_daemon {
            true => Ok(None),
            false => shadow.local_peer(),
        };
        let outcome = match peer {
            Ok(Some(peer)) => return self.meet(shadow, peer, progress),
            Ok(None) => self.ask_for_peer(shadow, progress),
            Err(error) => Err(error.into()),
        };
        outcome.inspect_err(|obstacle| {
            progress.beyond_namespace = progress.state.is_none().then(|| obstacle.clone());
        })
    }

    fn ask_for_peer(
        &mut self,
        shadow: Shadow<'_>,
        progress: &mut Progress,
    ) -> Result<Box<Channel>, Obstacle> {
        let daemon = self.daemon.as_ref().ok_or(Obstacle::NoDirectory)?;
        progress.ticket.take_if(|ticket| !ticket.needs_peer);
        let ticket = (progress.ticket).get_or_insert_with(|| daemon.ask(shadow, true));
        let outcome = match ticket.poll() {
            Verdict::Pending => return Err(ticket.silence()),
            Verdict::Admitted if ticket.silence() == Obstacle::Asking => {
                return Err(Obstacle::Asking);
            }
            Verdict::Admitted => return Err(Obstacle::Unmatched),
            Verdict::Introduced(peer)
                if peer.invites && self.unread.check_room(Some(peer.tenant)).is_ok() =>
            {
                self.invite_introduced(peer)
            }
            Verdict::Introduced(peer) => {
                if peer.invites {
                    // A message without descriptors leaves the invitation to the peer.
                    let _ = unix::send(&peer.sockets.control, 0, &[]);
                }
                let state = OfferState::Introduced(peer);
                progress.state = Some(Arc::new(Mutex::new(state)));
                return self.step(shadow, progress);
            }
            Verdict::Declined(obstacle) | Verdict::Revoked(obstacle) => Err(obstacle),
        };
        outcome.inspect_err(|_| progress.ticket = None)
    }

    fn invite_introduced(&mut self, peer: Introduction) -> Result<Box<Channel>, Obstacle> {
        let Sockets { control, doorbell } = peer.sockets;
        let doorbell = |_| doorbell.ok_or(Obstacle::PeerAbsent);
        self.invite(
            control,
            doorbell,
            (Some(peer.process), Some(peer.tenant)),
            None,
        )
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

    fn meet(
        &mut self,
        shadow: Shadow<'_>,
        peer: LocalPeer,
        progress: &mut Progress,
    ) -> Result<Box<Channel>, Obstacle> {
        if peer.uid.is_none() || !peer.established {
            return Err(Obstacle::PeerAbsent);
        }
        self.ask_for_admission(shadow, progress)?;
        let ends = Ends::new(shadow, peer)?;
        let is_owner = ends.own.uid == rustix::process::geteuid().as_raw();
        let can_listen = is_owner && PassedFile::has_room();
        let obstacle = match self.prepare_call(shadow, &ends, !can_listen) {
            Ok(handle) => return self.call(shadow, &ends, &handle),
            Err(obstacle) => obstacle,
        };
        if !can_listen {
            return Err(match obstacle {
                Obstacle::PeerAbsent if !is_owner => Obstacle::NotOwner(ends.own.uid),
                Obstacle::PeerAbsent => Obstacle::UnclosedFiles,
                _ => obstacle,
            });
        }
        let state = Arc::new(Mutex::new(OfferState::Open(Listener::open(shadow, ends)?)));
        self.remember(&state);
        progress.state = Some(state);
        Err(obstacle)
    }

    /// For an open offer without an answer. Its peer listens too if the two came at once, or if it cannot call.
    fn call_if_both_listen(
        &mut self,
        shadow: Shadow<'_>,
        state: &mut OfferState,
    ) -> Result<Box<Channel>, Obstacle> {
        let OfferState::Open(listener) = state else {
            return Err(Obstacle::PeerAbsent);
        };
        if !PassedFile::has_room() {
            *state = OfferState::Evicted;
            return Err(Obstacle::UnclosedFiles);
        }
        listener.flag.raise_again(shadow)?;
        listener.tries = listener.tries.saturating_add(1);
        let ends = listener.ends.refreshed(shadow)?;
        let handle = self.prepare_call(shadow, &ends, listener.tries > PATIENT_TRIES)?;
        // Two ends in step would both stop listening at every try, so the lower inode goes first.
        if ends.own.inode > ends.peer.inode && listener.deferrals < DEFERRALS {
            listener.deferrals += 1;
            return Err(Obstacle::PeerAbsent);
        }
        // Otherwise each might call the other, and neither answer.
        self.evict(state);
        match state {
            OfferState::Evicted => self.call(shadow, &ends, &handle),
            _ => Err(Obstacle::PeerAbsent),
        }
    }

    fn remember(&mut self, state: &Arc<Mutex<OfferState>>) {
        self.offers.retain(|offer| offer.strong_count() > 0);
        self.offers.push_back(Arc::downgrade(state));
        if let Some(oldest) = (self.offers.len() > MAX_OFFERS)
            .then(|| self.offers.pop_front()?.upgrade())
            .flatten()
        {
            self.evict(&mut lock(&oldest));
        }
    }

    /// Stops listening, but takes an invitation that has come.
    fn evict(&mut self, state: &mut OfferState) {
        if let OfferState::Open(listener) = state {
            listener.flag.lower();
        }
        self.answer(state);
        if matches!(state, OfferState::Open(_)) {
            *state = OfferState::Evicted;
        }
    }

    /// Takes the peer's invitation, if it has come.
    fn answer(&mut self, state: &mut OfferState) {
        let answered = match std::mem::replace(state, OfferState::Evicted) {
            OfferState::Introduced(peer) => {
                match invitation::receive(peer.sockets.control.as_fd()) {
                    Ok(None) => return *state = OfferState::Introduced(peer),
                    Ok(Some((_, files))) if files.is_empty() => {
                        (self.unread.check_room(Some(peer.tenant)))
                            .and_then(|()| self.invite_introduced(peer))
                    }
                    Ok(Some((link, files))) => Invitation::new(link, files)
                        .ok_or(Obstacle::PeerAbsent)
                        .and_then(|invitation| {
                            self.accept(peer.sockets, Some(peer.process), &invitation)
                        }),
                    Err(_) if !PassedFile::has_room() => Err(Obstacle::UnclosedFiles),
                    Err(_) => Err(Obstacle::PeerAbsent),
                }
            }
            OfferState::Open(mut listener) => match listener.take_invitation() {
                None => return *state = OfferState::Open(listener),
                Some((invitation, sockets)) => Identity::of(sockets.control.as_fd())
                    .map_err(Obstacle::from)
                    .and_then(|caller| self.accept(sockets, caller.process, &invitation)),
            },
            settled => return *state = settled,
        };
        *state = answered.map_or_else(OfferState::Failed, OfferState::Answered);
    }
}
