//! What the owner of an endpoint asks of it.

use std::sync::Arc;

use super::Engine;
use super::connection::context;
use super::matching::{Payload, PostedReceive, Unexpected};
use super::request::{Action, Request};
use super::shared::{Shared, coarse_now};
use crate::address::Peer;
use crate::buffer::Buffer;
use crate::completion::{Claim, Envelope};
use crate::error::{Error, Fault, Result, invalid};
use crate::operation::Receive;

impl Engine {
    pub fn post(&mut self, to: Peer, request: Request, shared: &mut Shared) -> Result<()> {
        // Otherwise a caller who only posts would go on writing to a peer that has died.
        self.progress_if_due(shared);
        self.accounts.admit_transmit(&request, shared)?;
        // A key may have been revoked and given to another region since progress was last made.
        if request.action != Action::Send
            && let Some(&Some(index)) = self.routes.get(to.0 as usize)
            && self.connections[index].link.direct().is_some()
        {
            self.progress(shared);
        }
        let route = match self.routes.get(to.0 as usize) {
            Some(&Some(index)) if !self.connections[index].is_ending() => Some(index),
            _ => self.route(to, shared)?,
        };
        let Some(index) = route else {
            self.accounts.begin_transmit(&request, shared);
            self.accounts
                .end_transmit(&request, Some(to), Some(Fault::Unreachable), shared);
            return Ok(());
        };
        let connection = &mut self.connections[index];
        if request.injected
            && shared.options.cq_overcommit
            && !connection.throttle.admits(coarse_now())
        {
            return Err(Error::Again);
        }
        self.accounts.begin_transmit(&request, shared);
        connection.post(request, &mut context!(self, shared));
        if connection.fault.is_some() {
            self.drop_failed(shared);
        }
        Ok(())
    }

    /// Picks the connection to a peer: one that the peer made, or else a new one.
    fn route(&mut self, to: Peer, shared: &mut Shared) -> Result<Option<usize>> {
        let address = &shared.vectors[self.accounts.bound.vector]
            .address(to)?
            .clone();
        let existing = self.connections.iter().find(|(_, connection)| {
            connection.peer == Some(to)
                && !connection.is_ending()
                && connection.link.comes_from(address)
        });
        let index = match existing {
            Some((index, _)) => index,
            None => {
                let link = self.ports.iter_mut().find_map(|port| {
                    port.connect(address)
                        .inspect_err(|error| match error.raw_os_error() {
                            Some(libc::EMFILE) => tracing::warn!(
                                "cannot connect to {address}: {error}; `ulimit -n` raises the limit"
                            ),
                            _ => tracing::debug!(%address, %error, "cannot connect"),
                        })
                        .ok()
                });
                let Some(link) = link else {
                    return Ok(None);
                };
                let index = self.add(link, shared);
                self.connections[index].set_peer(Arc::new(address.clone()), to);
                index
            }
        };
        self.lost.remove(&to);
        self.routes
            .resize(self.routes.len().max(to.0 as usize + 1), None);
        self.routes[to.0 as usize] = Some(index);
        Ok(Some(index))
    }

    #[inline(always)]
    pub fn begin_receive(&mut self, which: &Receive, shared: &mut Shared) -> Result<()> {
        if let Some(peer) = which.from {
            shared.vectors[self.accounts.bound.vector].address(peer)?;
        }
        self.accounts.begin_receive(which.silent, shared)
    }

    #[inline(never)]
    pub fn receive(&mut self, buffer: Buffer, which: Receive, shared: &mut Shared) -> Result<()> {
        self.begin_receive(&which, shared)?;
        let mut posted = PostedReceive::new(buffer, which);
        while let Some(message) = self.matcher.take_unexpected(&which) {
            match posted.split(message.envelope.len) {
                Some(piece) => self.deliver(message, piece, shared),
                None => {
                    self.deliver(message, posted, shared);
                    return Ok(());
                }
            }
        }
        self.matcher.post(posted);
        // Only a new link can tell whether a lost peer is back, or would show that it is not.
        if let Some(peer) = which.from.filter(|peer| self.lost.contains(peer))
            && self.route(peer, shared)?.is_none()
        {
            self.fail_receives_from(peer, Fault::Unreachable, shared);
        }
        Ok(())
    }

    fn deliver(&mut self, message: Unexpected, receive: PostedReceive, shared: &mut Shared) {
        shared.counters.unexpected_bytes -= message.footprint();
        let mut context = context!(self, shared);
        let connection = self.connections.get_mut(message.connection.index as usize);
        match connection.filter(|connection| connection.id == message.connection) {
            Some(connection) => {
                connection.deliver(message, receive, &mut context);
                connection.transmit(&mut context);
                if connection.fault.is_some() {
                    self.drop_failed(shared);
                }
            }
            None => {
                let fault = match &message.payload {
                    Payload::Eager { bytes, .. } => {
                        receive.buffer.copy_from(bytes);
                        None
                    }
                    Payload::Rendezvous { .. } => Some(Fault::PeerLost),
                };
                self.accounts
                    .end_receive(receive, &message.envelope, fault, None, shared);
            }
        }
    }

    pub fn peek(&self, which: &Receive) -> Option<Envelope> {
        self.matcher.peek(which)
    }

    pub fn claim(&mut self, which: &Receive) -> Option<(Claim, Envelope)> {
        let message = self.matcher.take_unexpected(which)?;
        let envelope = message.envelope;
        self.serial += 1;
        self.matcher.claimed.insert(self.serial, message);
        Some((Claim(self.serial), envelope))
    }

    /// Receives a claimed message into a buffer, or throws it away.
    pub fn receive_claimed(
        &mut self,
        claim: Claim,
        into: Option<(Buffer, u64)>,
        shared: &mut Shared,
    ) -> Result<()> {
        if !self.matcher.claimed.contains_key(&claim.0) {
            return Err(invalid("that message is not claimed"));
        }
        self.accounts.begin_receive(into.is_none(), shared)?;
        let receive = into.map_or_else(PostedReceive::discarding, |(buffer, context)| {
            PostedReceive::new(buffer, Receive::new(context))
        });
        if let Some(message) = self.matcher.claimed.remove(&claim.0) {
            self.deliver(message, receive, shared);
        }
        Ok(())
    }

    pub fn cancel(&mut self, context: u64, shared: &mut Shared) -> bool {
        if let Some(receive) = self.matcher.take_by_context(context) {
            self.accounts
                .fail_receives([receive], Fault::Cancelled, shared);
            return true;
        }
        let mut engine = context!(self, shared);
        self.connections
            .iter_mut()
            .any(|(_, connection)| connection.cancel(context, &mut engine))
    }
}
