//! The end that comes first. It listens at its name, to which anyone can connect.
//!
//! It waits for the peer's [flag](crate::flag) to go from lowered to [`Step::Called`] while it has the name. The
//! peer's two connections are then in its queue. So if there are no others, it knows which they are.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net;
use xlio_host::{PrivateFd, Shadow};
use xlio_shm::{PeerSocket, unix};

use crate::Obstacle;
use crate::flag::{Flag, Step};
use crate::identity::Ends;
use crate::link::Sockets;
use crate::watch::Watch;

/// Linux queues one more.
const BACKLOG: usize = 8;
/// How long a connection may wait without the peer's flag, before we start again with an empty queue.
const FLAG_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Listener {
    socket: PeerSocket<PrivateFd>,
    pub(crate) watch: Watch,
    first_caller: Option<Instant>,
}

impl Listener {
    pub(crate) fn open(ends: Ends) -> Result<Self, Obstacle> {
        let socket = PrivateFd::copy_of(unix::socket()?)?;
        net::bind(&socket, &ends.own_name()?).map_err(|errno| match errno {
            Errno::ADDRINUSE => Obstacle::NameTaken,
            _ => errno.into(),
        })?;
        Ok(Self {
            socket: PeerSocket::new(socket),
            watch: Watch::new(ends),
            first_caller: None,
        })
    }

    /// It takes no call until it has seen the peer's flag lowered.
    pub(crate) fn is_listening(&self) -> bool {
        self.watch.has_seen_lowered()
    }

    pub(crate) fn has_caller(&self) -> bool {
        self.is_listening() && unix::is_readable(&self.socket)
    }

    /// The peer's connections, once it has called, and our flag that tells it so. After an error, close the listener.
    pub(crate) fn advance(
        &mut self,
        shadow: Shadow<'_>,
    ) -> Result<Option<(Sockets, Flag)>, Obstacle> {
        let form = self.watch.ends.form;
        if self.watch.has_expired() {
            return Err(Obstacle::PeerAbsent);
        }
        if !self.is_listening() {
            if self.watch.sees_lowered(shadow) {
                net::listen(&self.socket, BACKLOG as i32)?;
            }
            return Ok(None);
        }
        if !self.has_caller() {
            return Ok(None);
        }
        if !self.watch.sees(shadow, Step::Called(form)) {
            let waited = self.first_caller.get_or_insert_with(Instant::now).elapsed();
            return (waited < FLAG_TIMEOUT)
                .then_some(None)
                .ok_or(Obstacle::Handshake);
        }
        let Ok([control, doorbell]) = <[_; 2]>::try_from(self.accept_callers()?) else {
            return Err(Obstacle::Handshake);
        };
        let keep = |it: PeerSocket<OwnedFd>| it.renumber(|it| PrivateFd::one_of_many(it));
        let (control, doorbell) = (keep(control)?, keep(doorbell)?);
        let flag = Flag::raised(shadow, Step::Accepted(form), form)?;
        Ok(Some((Sockets { control, doorbell }, flag)))
    }

    /// All that were in the queue with a message such as the peer sends. None of their descriptors is opened.
    fn accept_callers(&self) -> io::Result<Vec<PeerSocket<OwnedFd>>> {
        let mut callers = Vec::new();
        for _ in 0..=BACKLOG {
            let caller = match unix::accept(&self.socket) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                accepted => PeerSocket::new(accepted?),
            };
            match unix::receive_number(&caller, 0) {
                Ok(Some(_)) => callers.push(caller),
                Ok(None) => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
                Err(error) if error.raw_os_error() == Some(libc::ETOOMANYREFS) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(callers)
    }
}
