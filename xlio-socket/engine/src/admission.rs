//! The host policy's permission for one flow to bypass the kernel.

use std::time::Duration;

use xlio_host::Host;
use xlio_host::policy::{Refusal, Release, Request, Review, Ticket};
use xlio_netstack::IcmpHeader;

/// The pause within a [review](Host::review) of many flows, which lets others use the keeper.
pub const REVIEW_PAUSE: Duration = Duration::from_millis(1);

/// A flow that the host's [policy](xlio_host::policy) lets bypass the kernel, until a review refuses it.
///
/// An engine carries no connection without one. Dropping it tells the host that the kernel sees the
/// flow's packets again.
pub struct Admitted<H: Host> {
    host: H,
    ticket: Ticket,
    request: Request,
    release: Release,
}

impl<H: Host> Admitted<H> {
    /// Asks about a flow of `socket`, or of a connection that it has accepted.
    pub fn new(host: &H, socket: H::Socket<'_>, request: Request) -> Result<Self, Refusal> {
        Ok(Self {
            ticket: host.admit(socket, &request)?,
            host: host.clone(),
            request,
            release: Release::Returned,
        })
    }

    /// What was asked for.
    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Why the policy now refuses it, if it does.
    pub fn refusal<'a>(&self, review: &'a Review) -> Option<&'a Refusal> {
        review.refused.get(&self.ticket)
    }

    pub(crate) fn accepts_icmp(&self, header: IcmpHeader) -> bool {
        self.host.accepts_icmp(self.ticket, header)
    }

    /// Ends it, and says what became of the flow.
    pub fn release(mut self, how: Release) {
        self.release = how;
    }
}

impl<H: Host> Drop for Admitted<H> {
    fn drop(&mut self) {
        self.host.release_flow(self.ticket, self.release);
    }
}
