//! How a connection's two ends find and recognise each other, with no byte on the connection.
//!
//! In one network namespace, both derive one abstract socket name from the two sockets' inodes. The
//! first to come listens there; the second connects and sends the memory. Each checks that the other
//! runs as the owner of the peer's TCP socket.
//!
//! A process that is not its socket's owner, as after `accept` and `setuid`, never listens. It checks
//! the listener, and only then shows the handle of its socket, with which others could pose as it.
//!
//! An end whose user namespace has no id for the peer's user cannot check a listener. It listens at a
//! second name, where the peer shows its handle.
//!
//! Where the kernel lists no peer, the [daemon](crate::daemon) looks for one.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use xlio_host::sync::lock;
use xlio_host::{LocalPeer, PrivateFd, Shadow, SocketFile};
use xlio_shm::{Foreign, unix};

use crate::daemon::{Daemon, Verdict};
use crate::identity::{Identity, is_handle_of, is_mapped};
use crate::invitation::Invitation;
use crate::offer::{Offer, OfferState, Progress};
use crate::{Channel, Obstacle, StreamSet};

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
            if let OfferState::Open { peer, .. } = &*state
                && let Ok(channel) = self.call_second_name(shadow, peer)
            {
                return Ok(channel);
            }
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
                    return Err(match &*state {
                        OfferState::Introduced(..) => Obstacle::Introduced,
                        OfferState::Open { peer, .. } => absence(peer),
                        _ => Obstacle::PeerAbsent,
                    });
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
            Verdict::Introduced {
                socket,
                process,
                invites: true,
            } => self.invite(socket.as_fd(), Some(process), None),
            Verdict::Introduced {
                socket, process, ..
            } => {
                let state = OfferState::Introduced(socket, process);
                progress.state = Some(Arc::new(Mutex::new(state)));
                return self.step(shadow, progress);
            }
            Verdict::Declined(obstacle) | Verdict::Revoked(obstacle) => Err(obstacle),
        };
        outcome.inspect_err(|_| progress.ticket = None)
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
        let own = SocketFile::of(shadow)?;
        let is_owner = own.uid == rustix::process::geteuid().as_raw();
        if let Ok(channel) = self.call_second_name(shadow, &peer) {
            return Ok(channel);
        }
        let name = name_for(&own, &peer, !knows_user(&peer))?;
        let socket = unix::socket()?;
        match is_owner.then(|| net::bind(&socket, &name)) {
            Some(Ok(())) => {
                net::listen(&socket, 2)?;
                let obstacle = absence(&peer);
                let state = Arc::new(Mutex::new(OfferState::Open {
                    peer,
                    listener: Foreign::new(PrivateFd::copy_of(socket)?),
                    caller: None,
                }));
                self.remember(&state);
                progress.state = Some(state);
                return Err(obstacle);
            }
            Some(Err(Errno::ADDRINUSE)) | None => {}
            Some(Err(errno)) => return Err(errno.into()),
        }
        if !knows_user(&peer) {
            return Err(Obstacle::UnmappedUser);
        }
        net::connect(&socket, &name).map_err(|_| match is_owner {
            true => Obstacle::PeerAbsent,
            false => Obstacle::NotOwner(own.uid),
        })?;
        self.invite_listener(socket, &peer, (!is_owner).then_some(shadow))
    }

    /// Invites a peer that has no id for our user, if it is listening.
    fn call_second_name(
        &mut self,
        shadow: Shadow<'_>,
        peer: &LocalPeer,
    ) -> Result<Box<Channel>, Obstacle> {
        if !knows_user(peer) {
            return Err(Obstacle::UnmappedUser);
        }
        let socket = unix::socket()?;
        net::connect(&socket, &name_for(&SocketFile::of(shadow)?, peer, true)?)?;
        self.invite_listener(socket, peer, Some(shadow))
    }

    /// Checks who listens at the far end of `socket`, and only then shows the handle of `proof`.
    fn invite_listener(
        &mut self,
        socket: OwnedFd,
        peer: &LocalPeer,
        proof: Option<Shadow<'_>>,
    ) -> Result<Box<Channel>, Obstacle> {
        let listener = Identity::of(socket.as_fd())?;
        if !listener.owns(peer) {
            drop(Foreign::new(socket));
            return Err(Obstacle::NameTaken(listener.uid));
        }
        let handle_of = |shadow: Shadow<'_>| {
            let owner = SocketFile::of(shadow)?.uid;
            shadow.handle().map_err(|_| Obstacle::NoProof(owner))
        };
        let handle = proof.map(handle_of).transpose()?;
        self.invite(
            socket.as_fd(),
            listener.process,
            handle.as_ref().map(AsFd::as_fd),
        )
    }

    fn remember(&mut self, state: &Arc<Mutex<OfferState>>) {
        self.offers.retain(|offer| offer.strong_count() > 0);
        self.offers.push_back(Arc::downgrade(state));
        if let Some(oldest) = (self.offers.len() > MAX_OFFERS)
            .then(|| self.offers.pop_front()?.upgrade())
            .flatten()
        {
            let mut oldest = lock(&oldest);
            self.answer(&mut oldest);
            if matches!(*oldest, OfferState::Open { .. }) {
                *oldest = OfferState::Evicted;
            }
        }
    }

    /// Takes the peer's invitation, if it has come. Anyone else's is dropped.
    fn answer(&mut self, state: &mut OfferState) {
        let answered = match state {
            OfferState::Introduced(socket, process) => match Invitation::receive(socket.as_fd()) {
                Ok(None) => return,
                Ok(Some(invitation)) => self.accept(socket.as_fd(), Some(*process), &invitation),
                Err(_) => Err(Obstacle::PeerAbsent),
            },
            OfferState::Open {
                peer,
                listener,
                caller,
            } => {
                // A newer caller replaces a silent one, who may be anybody.
                let received = |socket: &Foreign<PrivateFd>| Invitation::receive(socket.as_fd());
                let mut invitation = caller.as_ref().map_or(Ok(None), received);
                if !matches!(invitation, Ok(Some(_)))
                    && let Ok(next) = unix::accept(&*listener).and_then(PrivateFd::copy_of)
                {
                    invitation = received(caller.insert(Foreign::new(next)));
                }
                let Some(socket) = caller.take_if(|_| !matches!(invitation, Ok(None))) else {
                    return;
                };
                let (Ok(Some(invitation)), Ok(who)) = (invitation, Identity::of(socket.as_fd()))
                else {
                    return;
                };
                let shows_handle = || invitation.handle.iter().any(|it| is_handle_of(peer, it));
                if !who.owns(peer) && !shows_handle() {
                    return;
                }
                let accepted = self.accept(socket.as_fd(), who.process, &invitation);
                // A new link keeps it, and its peer must see it close at once.
                if accepted.is_ok() && invitation.has_new_link() {
                    socket.close_now();
                }
                accepted
            }
            _ => return,
        };
        let answered = answered.map_or_else(OfferState::Failed, OfferState::Answered);
        if let OfferState::Open { listener, .. } = std::mem::replace(state, answered) {
            free_name(listener);
        }
    }
}

/// Closes a listener at once if nobody waits in it, since the connection's next pairing needs its name.
fn free_name(listener: Foreign<PrivateFd>) {
    let is_shut = net::shutdown(&listener, net::Shutdown::Both).is_ok();
    let caller = unix::accept(&listener).map(Foreign::new);
    if is_shut && caller.is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock) {
        listener.close_now();
    }
}

fn name_for(own: &SocketFile, peer: &LocalPeer, is_second: bool) -> Result<SocketAddrUnix, Errno> {
    let (low, high) = (own.inode.min(peer.inode), own.inode.max(peer.inode));
    let suffix = if is_second { "-unmapped" } else { "" };
    // The 2 is the version of everything in this crate that the two ends share.
    SocketAddrUnix::new_abstract_name(format!("xlio-local-2-{low:x}-{high:x}{suffix}").as_bytes())
}

fn knows_user(peer: &LocalPeer) -> bool {
    peer.uid.is_some_and(is_mapped)
}

/// Why an open offer has had no answer.
fn absence(peer: &LocalPeer) -> Obstacle {
    match knows_user(peer) {
        true => Obstacle::PeerAbsent,
        false => Obstacle::UnmappedUser,
    }
}
