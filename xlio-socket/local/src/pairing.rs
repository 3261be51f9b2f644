//! How a connection's two ends find and recognise each other, with no byte on the connection.
//!
//! Both derive one abstract socket name from the two sockets' cookies. The first to come listens
//! there; the second connects and sends the memory.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use xlio_host::{LocalPeer, PrivateFd, Shadow};
use xlio_shm::Shared;
use xlio_shm::unix::{self, Credentials, Message};

use crate::link::Link;
use crate::offer::{Offer, OfferState, lock};
use crate::ring::Rings;
use crate::{Channel, StreamSet};

/// Open offers in one process. Each holds a descriptor, and most peers never come.
const MAX_OFFERS: usize = 32;
const FILE_NAME: &std::ffi::CStr = c"xlio-local";
/// What a user with no name in our user namespace shows as.
const OVERFLOW_UID: u32 = 65_534;
const SO_PEERPIDFD: libc::c_int = 77;
const PIDFS_MAGIC: u64 = 0x5049_4446;

/// How far two ends have come.
#[non_exhaustive]
pub enum Pairing {
    /// The peer is on another host.
    Remote,
    /// It never will work, for this reason.
    Never(&'static str),
    /// The peer has not come yet. Keep the offer, and try again.
    Waiting,
    /// Both have the memory. [`StreamSet::attach`] starts to use it.
    Ready(Box<Channel>),
}

impl<T> StreamSet<T> {
    /// Takes the next step towards sharing memory with the peer of a connected socket. Never blocks.
    pub fn pair(&mut self, shadow: Shadow<'_>, offer: &mut Offer) -> io::Result<Pairing> {
        if let Some(shared) = offer.0.take() {
            let mut state = lock(&shared);
            self.answer(&mut state);
            match std::mem::replace(&mut *state, OfferState::Evicted) {
                OfferState::Answered(channel) => {
                    // It may have been accepted, or given away, since we made the offer.
                    let ours = shadow
                        .local_peer()?
                        .is_some_and(|peer| peer.uid.is_some_and(is_our_user));
                    return Ok(if ours {
                        Pairing::Ready(channel)
                    } else {
                        Pairing::Waiting
                    });
                }
                open @ OfferState::Open(..) => {
                    *state = open;
                    offer.0 = Some(shared.clone());
                    return Ok(Pairing::Waiting);
                }
                OfferState::Evicted => {}
            }
        }
        let Some(peer) = shadow.local_peer()? else {
            return Ok(Pairing::Remote);
        };
        if peer.uid.is_some_and(|uid| !is_our_user(uid)) {
            return Ok(Pairing::Never("its peer belongs to another user"));
        }
        if !peer.established {
            return Ok(Pairing::Waiting);
        }
        let (ours, theirs) = (shadow.cookie()?, peer.cookie);
        // The 1 is the version of everything in this crate that the two ends share.
        let name = SocketAddrUnix::new_abstract_name(
            format!("xlio-local-1-{:x}-{:x}", ours.min(theirs), ours.max(theirs)).as_bytes(),
        )?;
        let socket = unix::socket()?;
        match net::bind(&socket, &name) {
            Ok(()) => {
                net::listen(&socket, 2)?;
                let state = Arc::new(Mutex::new(OfferState::Open(
                    PrivateFd::copy_of(socket)?,
                    None,
                )));
                self.remember(&state);
                offer.0 = Some(state);
                Ok(Pairing::Waiting)
            }
            Err(Errno::ADDRINUSE) if net::connect(&socket, &name).is_ok() => {
                self.invite(&socket, peer)
            }
            Err(Errno::ADDRINUSE) => Ok(Pairing::Waiting),
            Err(errno) => Err(errno.into()),
        }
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
            if matches!(*oldest, OfferState::Open(..)) {
                *oldest = OfferState::Evicted;
            }
        }
    }

    fn invite(&mut self, socket: &OwnedFd, peer: LocalPeer) -> io::Result<Pairing> {
        let (uid, process) = identify(socket.as_fd())?;
        if peer.uid != Some(uid) || !is_our_user(uid) {
            return Ok(Pairing::Waiting);
        }
        let (memory, file) = Shared::<Rings>::create(FILE_NAME)?;
        let known = self.links.iter().find(|link| {
            link.side == 0 && process.is_some() && link.process == process && !link.is_broken()
        });
        let link = match known.filter(|link| link.is_joined()).cloned() {
            Some(link) => {
                unix::send(socket, link.id, &[file.as_fd()])?;
                link
            }
            None => {
                let mut id = [0; 8];
                rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
                let (inboxes, inbox_file) = Shared::create(FILE_NAME)?;
                let (ours, theirs) = unix::pair()?;
                let link = self.add_link(Link::new(
                    u64::from_ne_bytes(id),
                    process,
                    0,
                    inboxes,
                    &ours,
                    socket,
                )?)?;
                unix::send(
                    socket,
                    link.id,
                    &[file.as_fd(), inbox_file.as_fd(), theirs.as_fd()],
                )?;
                link
            }
        };
        Ok(Pairing::Ready(Box::new(Channel::new(memory.into(), link))))
    }

    /// Takes an invitation, if a good one has come. Anything else is dropped.
    fn answer(&mut self, state: &mut OfferState) {
        let OfferState::Open(listener, waiting) = state else {
            return;
        };
        let caller = match waiting.take() {
            Some(caller) => caller.as_fd().try_clone_to_owned().ok(),
            None => unix::accept(&*listener).ok(),
        };
        let Some(caller) = caller else { return };
        match self.accept_invitation(&caller) {
            Ok(channel) => *state = OfferState::Answered(Box::new(channel)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                *waiting = PrivateFd::copy_of(caller).ok()
            }
            Err(_) => {}
        }
    }

    fn accept_invitation(&mut self, caller: &OwnedFd) -> io::Result<Channel> {
        let (uid, process) = identify(caller.as_fd())?;
        if !is_our_user(uid) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        let Message { number: id, files } =
            unix::receive(caller)?.ok_or(io::ErrorKind::WouldBlock)?;
        let (memory, link): (Shared<Rings>, _) = match &files[..] {
            [memory] => {
                let link = self
                    .links
                    .iter()
                    .find(|link| link.side == 1 && link.id == id && link.process == process);
                (
                    Shared::open(memory)?,
                    link.cloned().ok_or(io::ErrorKind::NotFound)?,
                )
            }
            [memory, inboxes, doorbell] => (
                Shared::open(memory)?,
                self.add_link(Link::new(
                    id,
                    process,
                    1,
                    Shared::open(inboxes)?,
                    doorbell,
                    caller,
                )?)?,
            ),
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        Ok(Channel::new(memory.into(), link))
    }
}

fn is_our_user(uid: u32) -> bool {
    let maps_everyone = || {
        std::fs::read_to_string("/proc/self/uid_map")
            .is_ok_and(|map| map.split_whitespace().eq(["0", "0", "4294967295"]))
    };
    uid == rustix::process::geteuid().as_raw() && (uid != OVERFLOW_UID || maps_everyone())
}

/// The user at the other end of a Unix socket, and a name for its process.
fn identify(socket: BorrowedFd<'_>) -> io::Result<(u32, Option<u64>)> {
    let Credentials { uid, pid } = unix::credentials(socket)?;
    // A process in another PID namespace has no number here, but since Linux 6.9 it has an inode.
    let inode = || {
        // SAFETY: the option makes a new descriptor.
        let pidfd = unsafe {
            OwnedFd::from_raw_fd(Shadow(socket).int(libc::SOL_SOCKET, SO_PEERPIDFD).ok()?)
        };
        (rustix::fs::fstatfs(&pidfd).ok()?.f_type as u64 == PIDFS_MAGIC)
            .then_some(rustix::fs::fstat(&pidfd).ok()?.st_ino | 1 << 63)
    };
    Ok((uid, pid.map(|pid| pid as u64).or_else(inode)))
}
