//! A process's side of the keeper.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use serde::de::DeserializeOwned;

use super::protocol::{Request, VERSION, decode, encode};
use super::{Launch, framing};
use crate::error::Step;
use crate::sync::{poll, readable};
use crate::{Error, PrivateFd, Severity};

#[derive(Debug)]
pub(crate) struct Keeper {
    control: PrivateFd,
    connection: Option<PrivateFd>,
    has_failed: bool,
}

/// The descriptors for a keeper that has yet to start.
#[derive(Debug)]
pub(crate) struct Unstarted {
    keeper: Keeper,
    their_control: PrivateFd,
}

impl Unstarted {
    pub(crate) fn new() -> io::Result<Self> {
        let (ours, theirs) = framing::pair()?;
        Ok(Self {
            keeper: Keeper {
                control: PrivateFd::copy_of(ours)?,
                connection: None,
                has_failed: false,
            },
            their_control: PrivateFd::copy_of(theirs)?,
        })
    }

    pub(crate) fn connect(&mut self) -> io::Result<()> {
        self.keeper.connect().map(drop)
    }

    /// It opens no descriptor in this process.
    pub(crate) fn start(self, launch: &Launch) -> io::Result<Keeper> {
        launch.spawn(self.their_control.as_fd())?;
        Ok(self.keeper)
    }
}

impl Keeper {
    /// This process's own connection, which is made at first use without waiting for the keeper.
    pub(crate) fn connect(&mut self) -> io::Result<&PrivateFd> {
        Ok(match &mut self.connection {
            Some(connection) => connection,
            empty => {
                let (ours, theirs) = framing::pair()?;
                framing::send(self.control.as_fd(), VERSION, &[theirs.as_fd()], || ())?;
                empty.insert(PrivateFd::copy_of(ours)?)
            }
        })
    }

    pub(crate) fn disconnect(&mut self) {
        self.connection = None;
    }

    /// Whether the last request did not get through.
    pub(crate) fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Gives the answer, and the descriptors that came with it.
    pub(crate) fn ask<T: DeserializeOwned>(
        &mut self,
        request: &Request,
        socket: Option<BorrowedFd<'_>>,
    ) -> Result<(T, Vec<OwnedFd>), Error> {
        let exchanged = self.exchange(request, socket);
        self.has_failed = exchanged.is_err();
        let (reply, descriptors) = exchanged
            .step("asking the keeper")
            .map_err(|error| error.graded(Severity::Denied))?;
        let malformed = || Error::new(Severity::Lost, "the keeper's reply is malformed");
        let reply: Result<T, Error> = decode(&reply).ok_or_else(malformed)?;
        Ok((reply?, descriptors))
    }

    /// Sends a request that [gets no reply](Request::is_answered). A keeper that is gone needs none of them.
    pub(crate) fn share(&mut self, request: &Request, descriptor: BorrowedFd<'_>) {
        self.has_failed = self.send(request, Some(descriptor)).is_err();
    }

    fn send(
        &mut self,
        request: &Request,
        socket: Option<BorrowedFd<'_>>,
    ) -> io::Result<BorrowedFd<'_>> {
        let connection = self.connect()?.as_fd();
        framing::send(connection, &encode(request), socket.as_slice(), || ())?;
        Ok(connection)
    }

    fn exchange(
        &mut self,
        request: &Request,
        socket: Option<BorrowedFd<'_>>,
    ) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
        let connection = self.send(request, socket)?;
        // A thread that sleeps in `recvmsg` is also woken when the keeper reads the request.
        let _ = poll(&mut [readable(connection.as_raw_fd())], None);
        framing::receive(connection, || ())
    }
}
