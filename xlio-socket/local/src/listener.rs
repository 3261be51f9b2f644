//! The end that comes first: it listens at its name, and takes the invitation of the caller who shows
//! the handle of the peer's socket. Any process of the network namespace can call.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;
use rustix::net;
use xlio_host::{PrivateFd, Shadow};
use xlio_shm::{PeerSocket, unix};

use crate::Obstacle;
use crate::flag::Flag;
use crate::identity::{Ends, is_handle_of};
use crate::invitation::{self, Invitation};
use crate::link::Sockets;

const BACKLOG: usize = 8;
/// Callers that are kept between two tries. The peer makes two connections, and newer ones replace older.
const MAX_WAITING: usize = 2;

pub(crate) struct Listener {
    /// Declared first, so that it is lowered before the name is free.
    pub(crate) flag: Flag,
    socket: PeerSocket<PrivateFd>,
    callers: Vec<Caller>,
    pub(crate) ends: Ends,
    /// Tries at which the peer had not come.
    pub(crate) tries: u32,
    /// Tries at which the peer was listening too, and the call was left to it.
    pub(crate) deferrals: u32,
}

struct Caller {
    socket: PeerSocket<PrivateFd>,
    /// The link whose doorbell it says that it is.
    doorbell_of: Option<u64>,
}

impl Listener {
    pub(crate) fn open(shadow: Shadow<'_>, ends: Ends) -> Result<Self, Obstacle> {
        let socket = PrivateFd::copy_of(unix::socket()?)?;
        net::bind(&socket, &ends.own_name()?).map_err(|errno| match errno {
            Errno::ADDRINUSE => Obstacle::NameTaken,
            _ => errno.into(),
        })?;
        net::listen(&socket, BACKLOG as i32)?;
        let socket = PeerSocket::new(socket);
        Ok(Self {
            flag: Flag::raised(shadow, &ends.own)?,
            socket,
            callers: Vec::new(),
            ends,
            tries: 0,
            deferrals: 0,
        })
    }

    /// The peer's invitation, if it has come. Anyone else's is dropped.
    pub(crate) fn take_invitation(&mut self) -> Option<(Invitation, Sockets)> {
        let found = self.hear_callers().map(|(invitation, control)| {
            let mut doorbell = None;
            if invitation.has_new_link() {
                // The peer connected that before it sent the invitation, but maybe after we last looked.
                self.hear_callers();
                let is_named = |it: &Caller| it.doorbell_of == Some(invitation.link);
                let index = self.callers.iter().position(is_named);
                doorbell = index.map(|index| self.callers.remove(index).socket);
            }
            (invitation, Sockets { control, doorbell })
        });
        let excess = self.callers.len().saturating_sub(MAX_WAITING);
        self.callers.drain(..excess);
        found
    }

    /// Accepts those who wait, and reads each one's first message.
    fn hear_callers(&mut self) -> Option<(Invitation, PeerSocket<PrivateFd>)> {
        let accepted = std::iter::from_fn(|| unix::accept(&self.socket).and_then(private).ok());
        let new = accepted.take(BACKLOG + 1).map(|socket| Caller {
            socket,
            doorbell_of: None,
        });
        self.callers.extend(new);
        let mut found = None;
        for mut caller in std::mem::take(&mut self.callers) {
            let message = match caller.doorbell_of {
                Some(_) => Ok(None),
                None => invitation::receive(caller.socket.as_fd()),
            };
            match message {
                Ok(None) => self.callers.push(caller),
                Ok(Some((link, mut files))) => match files.pop() {
                    None => {
                        caller.doorbell_of = Some(link);
                        self.callers.push(caller);
                    }
                    Some(handle) => {
                        if is_handle_of(&self.ends.peer, handle) {
                            found = Invitation::new(link, files).zip(Some(caller.socket));
                        }
                    }
                },
                Err(_) => {}
            }
        }
        found
    }
}

/// Moves a new socket out of the program's range of numbers.
pub(crate) fn private(socket: OwnedFd) -> io::Result<PeerSocket<PrivateFd>> {
    PeerSocket::new(socket).renumber(|it| PrivateFd::copy_of(it))
}
