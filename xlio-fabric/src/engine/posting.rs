//! What the owner of an endpoint asks of it.

use std::sync::Arc;

use super::matching::{Arrival, Slot};
use super::{Context, Engine, Request, Shared, coarse_now};
use crate::error::{Error, Result, invalid};
use crate::{Buffer, Claim, Envelope, Fault, Peer, QUEUE_DEPTH, Receive};

impl Engine {
    pub fn post(&mut self, to: Peer, request: Request, shared: &mut Shared) -> Result<()> {
        // Otherwise a caller who only posts would go on writing to a peer that has died.
        if self.swept != Some(coarse_now()) {
            self.progress(shared);
        }
        if self.mailbox.transmitting == QUEUE_DEPTH
            || !shared.queues[self.mailbox.transmit].has_room(request.how.silent)
        {
            return Err(Error::Again);
        }
        let route = match self.routes.get(to.0 as usize) {
            Some(&Some(index)) if !self.connections[index].parting => Some(index),
            _ => self.route(to, shared)?,
        };
        self.mailbox.begin(&request, shared);
        let Some(index) = route else {
            self.mailbox
                .end(&request, Some(to), Some(Fault::Unreachable), shared);
            return Ok(());
        };
        let connection = &mut self.connections[index];
        connection.post(
            request,
            &mut Context {
                shared,
                mailbox: &mut self.mailbox,
            },
        );
        if connection.fault.is_some() {
            self.reap(shared);
        }
        Ok(())
    }

    /// Picks the connection to a peer: one that the peer made, or else a new one.
    fn route(&mut self, to: Peer, shared: &Shared) -> Result<Option<usize>> {
        let address = shared.vectors[self.mailbox.vector].address(to)?;
        let existing = self.connections.iter().find(|(_, connection)| {
            connection.peer == Some(to)
                && !connection.parting
                && connection.link.vouches_for(address)
        });
        let index = match existing {
            Some((index, _)) => index,
            None => {
                let link = self.ports.iter_mut().find_map(|port| {
                    port.connect(address)
                        .inspect_err(|error| tracing::debug!(%address, %error, "cannot connect"))
                        .ok()
                });
                let Some(link) = link else {
                    return Ok(None);
                };
                let index = self.add(link);
                self.connections[index].dialled(Arc::new(address.clone()), to);
                index
            }
        };
        self.lost.remove(&to);
        self.routes
            .resize(self.routes.len().max(to.0 as usize + 1), None);
        self.routes[to.0 as usize] = Some(index);
        Ok(Some(index))
    }

    fn admit_receive(&mut self, silent: bool, shared: &mut Shared) -> Result<()> {
        let queue = &mut shared.queues[self.mailbox.receive];
        if self.mailbox.receiving == QUEUE_DEPTH || !queue.has_room(silent) {
            return Err(Error::Again);
        }
        if !silent {
            queue.reserve();
        }
        self.mailbox.receiving += 1;
        Ok(())
    }

    #[inline(always)]
    pub fn receive(&mut self, buffer: Buffer, which: Receive, shared: &mut Shared) -> Result<()> {
        if let Some(peer) = which.from {
            shared.vectors[self.mailbox.vector].address(peer)?;
        }
        self.admit_receive(which.silent, shared)?;
        if which.from.is_none() && !self.mailbox.has_arrivals(&which) {
            self.mailbox.post(Slot::new(buffer, which));
            return Ok(());
        }
        self.match_receive(buffer, which, shared)
    }

    #[inline(never)]
    fn match_receive(&mut self, buffer: Buffer, which: Receive, shared: &mut Shared) -> Result<()> {
        let mut posted = Slot::new(buffer, which);
        while let Some(arrival) = self.mailbox.take_arrival(&which) {
            match posted.split(arrival.envelope.len) {
                Some(piece) => self.deliver(arrival, piece, shared),
                None => {
                    self.deliver(arrival, posted, shared);
                    return Ok(());
                }
            }
        }
        self.mailbox.post(posted);
        // Only a new link can tell whether a lost peer is back, or would show that it is not.
        if let Some(peer) = which.from.filter(|peer| self.lost.contains(peer))
            && self.route(peer, shared)?.is_none()
        {
            self.mailbox.fail_receives(
                |which| which.from == Some(peer),
                Fault::Unreachable,
                shared,
            );
        }
        Ok(())
    }

    fn deliver(&mut self, arrival: Arrival, slot: Slot, shared: &mut Shared) {
        shared.counters.unexpected_bytes -= arrival.weight();
        let mut context = Context {
            shared,
            mailbox: &mut self.mailbox,
        };
        let connection = self.connections.get_mut(arrival.connection.index);
        match connection.filter(|connection| connection.id == arrival.connection) {
            Some(connection) => {
                connection.deliver(arrival, slot, &mut context);
                connection.transmit(&mut context);
                if connection.fault.is_some() {
                    self.reap(shared);
                }
            }
            None => {
                let mut slot = slot;
                let fault = match &arrival.body {
                    Some(body) => {
                        slot.fill(body);
                        None
                    }
                    None => Some(Fault::PeerLost),
                };
                self.mailbox
                    .complete(slot, &arrival.envelope, fault, None, shared);
            }
        }
    }

    pub fn peek(&self, which: &Receive) -> Option<Envelope> {
        self.mailbox.peek(which)
    }

    pub fn claim(&mut self, which: &Receive) -> Option<(Claim, Envelope)> {
        let arrival = self.mailbox.take_arrival(which)?;
        let envelope = arrival.envelope;
        self.serial += 1;
        self.mailbox.claimed.insert(self.serial, arrival);
        Some((Claim(self.serial), envelope))
    }

    /// Receives a claimed message into a buffer, or throws it away.
    pub fn redeem(
        &mut self,
        claim: Claim,
        into: Option<(Buffer, u64)>,
        shared: &mut Shared,
    ) -> Result<()> {
        if !self.mailbox.claimed.contains_key(&claim.0) {
            return Err(invalid("that message is not claimed"));
        }
        self.admit_receive(into.is_none(), shared)?;
        let slot = into.map_or_else(Slot::bin, |(buffer, context)| {
            Slot::new(buffer, Receive::new(context))
        });
        if let Some(arrival) = self.mailbox.claimed.remove(&claim.0) {
            self.deliver(arrival, slot, shared);
        }
        Ok(())
    }

    pub fn cancel(&mut self, context: u64, shared: &mut Shared) -> bool {
        let mut found = false;
        let first =
            |which: &Receive| which.context == context && !std::mem::replace(&mut found, true);
        self.mailbox.fail_receives(first, Fault::Cancelled, shared);
        let mut both = Context {
            shared,
            mailbox: &mut self.mailbox,
        };
        found
            || self
                .connections
                .iter_mut()
                .any(|(_, connection)| connection.cancel(context, &mut both))
    }
}
