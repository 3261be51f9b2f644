//! Admission in the keeper where there is one, and otherwise in this process.
//!
//! The keeper goes on reading the policy after the process has dropped its privileges, and ends
//! the conntrack entries of a process that has died.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use rustix::event::{EventfdFlags, eventfd};
use xlio_netstack::IcmpHeader;

use super::Agent;
use crate::policy::{Admission, Refusal, Release, Request, Review, Ticket, WithoutNetlink};
use crate::{Error, PrivateFd, Severity, Shadow, keeper, netlink};

#[derive(Debug, Default)]
pub(super) struct Flows {
    next_ticket: Ticket,
    own: Option<Admission>,
    without_netlink: Option<WithoutNetlink>,
    in_keeper: BTreeSet<Ticket>,
    /// Whether the keeper has conntrack entries to end. Otherwise a release only frees its memory, and
    /// waits in `released` for the next admission or review.
    is_tracked: bool,
    released: Vec<(Ticket, Release)>,
    review_requests: Option<PrivateFd>,
}

impl Agent {
    /// [`Admission::admit`] for a flow of `shadow`, or of a connection that it has accepted.
    pub fn admit(&mut self, shadow: Shadow<'_>, request: &Request) -> Result<Ticket, Refusal> {
        if self.acts_itself() {
            // Even with a keeper, this process injects unread datagrams itself, and the keeper may die.
            let _ = crate::spare::reserve();
        }
        self.flows.next_ticket += 1;
        let (ticket, request) = (self.flows.next_ticket, *request);
        let released = std::mem::take(&mut self.flows.released);
        let admit = keeper::Request::Admit {
            released,
            ticket,
            request,
        };
        match self.ask::<(Result<(), Refusal>, bool)>(&admit, Some(shadow)) {
            Ok((verdict, is_tracked)) => {
                self.flows.is_tracked = is_tracked;
                verdict?;
                self.flows.in_keeper.insert(ticket);
            }
            // There is no keeper, or it has gone.
            Err(Error {
                severity: Severity::Denied,
                ..
            }) => match &mut self.flows.own {
                Some(own) => own.admit(ticket, &request)?,
                empty => match Admission::open() {
                    Err(error) if netlink::is_denied(&error) => {
                        (self.flows.without_netlink.get_or_insert_default())
                            .admit(ticket, &request)?
                    }
                    opened => empty.insert(opened?).admit(ticket, &request)?,
                },
            },
            Err(error) => return Err(Refusal::unreadable(error)),
        }
        Ok(ticket)
    }

    /// [`Admission::accepts_icmp`].
    pub fn accepts_icmp(&mut self, ticket: Ticket, header: IcmpHeader) -> bool {
        match self.flows.in_keeper.contains(&ticket) {
            true => self.ask(&keeper::Request::JudgeIcmp { ticket, header }, None) == Ok(true),
            false => (self.flows.own.as_mut()).is_some_and(|own| own.accepts_icmp(ticket, header)),
        }
    }

    /// Polls readable when the keeper wants a [review](Self::review) now.
    pub fn review_requests(&self) -> Option<RawFd> {
        Some(self.flows.review_requests.as_ref()?.as_fd().as_raw_fd())
    }

    pub(super) fn open_review_requests(&mut self) -> io::Result<()> {
        let fd = PrivateFd::copy_of(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)?;
        self.share(&keeper::Request::ShareEventFd, fd.as_fd());
        self.flows.review_requests = Some(fd);
        Ok(())
    }

    /// [`Admission::release`].
    pub fn release_flow(&mut self, ticket: Ticket, how: Release) {
        if self.flows.in_keeper.remove(&ticket) {
            self.flows.released.push((ticket, how));
            if self.flows.is_tracked {
                self.send_releases();
            }
        } else if let Some(own) = &mut self.flows.own {
            own.release(ticket, how);
        } else if let Some(own) = &mut self.flows.without_netlink {
            own.release(ticket);
        }
    }

    /// Tells the keeper now of the releases that were waiting for the next admission or review.
    pub fn send_releases(&mut self) {
        let released = std::mem::take(&mut self.flows.released);
        if !released.is_empty() {
            let _ = self.ask::<()>(&keeper::Request::ReleaseFlows { released }, None);
        }
    }

    /// [`Admission::review`].
    pub fn review(&mut self) -> Review {
        (self.flows.review_requests.iter()).for_each(|fd| _ = rustix::io::read(fd, &mut [0; 8]));
        let mut review = self
            .flows
            .own
            .as_mut()
            .map(Admission::review)
            .unwrap_or_default();
        if let Some(own) = &mut self.flows.without_netlink {
            review.refused.append(&mut own.review());
        }
        let released = std::mem::take(&mut self.flows.released);
        if self.flows.in_keeper.is_empty() && released.is_empty() {
            return review;
        }
        match self.ask::<(Review, bool)>(&keeper::Request::Review { released }, None) {
            Ok((mut theirs, is_tracked)) => {
                self.flows.is_tracked = is_tracked;
                review.refused.append(&mut theirs.refused);
                review.is_unfinished |= theirs.is_unfinished;
            }
            Err(_) => {
                let gone = |&ticket| (ticket, Refusal::unreadable("the keeper is gone"));
                review.refused.extend(self.flows.in_keeper.iter().map(gone));
            }
        }
        review
    }

    /// Closes what admission has open in this process, unless it has flows.
    pub fn close_admission(&mut self) {
        self.flows.own.take_if(|own| own.is_empty());
        self.flows.without_netlink.take_if(|own| own.is_empty());
    }
}
