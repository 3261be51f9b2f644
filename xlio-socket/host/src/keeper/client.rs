//! A process's side of the keeper.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::protocol::{Request, VERSION, decode, encode};
use super::{Launch, line};
use crate::error::Step;
use crate::{Error, PrivateFd, Severity};

#[derive(Debug)]
pub(crate) struct Keeper {
    door: PrivateFd,
    line: Option<PrivateFd>,
}

impl Keeper {
    pub(crate) fn start(launch: &Launch) -> io::Result<Self> {
        let (ours, theirs) = line::pair()?;
        launch.spawn(theirs.as_fd())?;
        Ok(Self {
            door: PrivateFd::copy_of(ours)?,
            line: None,
        })
    }

    pub(crate) fn hang_up(&mut self) {
        self.line = None;
    }

    pub(crate) fn ask(
        &mut self,
        request: &Request,
        socket: Option<BorrowedFd<'_>>,
    ) -> Result<(Vec<u8>, Vec<OwnedFd>), Error> {
        let (reply, descriptors) = self
            .exchange(&encode(request), socket)
            .step("asking the keeper")
            .map_err(|error| error.graded(Severity::Denied))?;
        let reply: Option<Result<Vec<u8>, Error>> = decode(&reply);
        Ok((
            reply
                .ok_or_else(|| Error::new(Severity::Lost, "the keeper's reply is malformed"))??,
            descriptors,
        ))
    }

    fn exchange(
        &mut self,
        request: &[u8],
        socket: Option<BorrowedFd<'_>>,
    ) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
        let line = match &mut self.line {
            Some(line) => line,
            empty => {
                let (ours, theirs) = line::pair()?;
                line::send(self.door.as_fd(), VERSION, &[theirs.as_fd()])?;
                empty.insert(PrivateFd::copy_of(ours)?)
            }
        };
        line::send(line.as_fd(), request, socket.as_slice())?;
        line::receive(line.as_fd())
    }
}
