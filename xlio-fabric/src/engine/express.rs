//! Short ways for the commonest case: a short message on a calm link, and a receive that waits
//! for it. Each either does all that the long way would, or nothing.

use zerocopy::FromBytes;

use super::connection::Connection;
use super::outbound::message_header;
use super::{Context, Engine, Shared, coarse_now};
use crate::wire::{CONFIRM_ARRIVAL, CONFIRM_DELIVERY, Frame, HEADER, Header, TAGGED};
use crate::{Envelope, Level, Peer, Transmit};

/// How many messages one link may deliver before the others get their turn.
const BUDGET: usize = 256;

impl Engine {
    /// Injects a message that needs no completion.
    #[inline]
    pub fn inject_at_once(
        &mut self,
        to: Peer,
        bytes: &[u8],
        how: &Transmit,
        shared: &Shared,
    ) -> bool {
        let Some(&Some(index)) = self.routes.get(to.0 as usize) else {
            return false;
        };
        let link = &mut self.connections[index];
        let (mut credit, header) = (link.credit, message_header(0, bytes.len(), how));
        let is_sent = how.silent
            && how.level == Level::Inject
            && link.operations.is_empty()
            && link.outgoing.is_empty()
            && !link.parting
            && shared.queues[self.mailbox.transmit].has_room(true)
            && credit.spend(bytes.len() as u64).is_some()
            && self.swept == Some(coarse_now())
            && link
                .link
                .send_short(zerocopy::transmute_ref!(&header), bytes);
        if is_sent {
            link.credit = credit;
        }
        is_sent
    }
}

impl Connection {
    /// Delivers messages straight from the link's memory. Gives whether it did, and whether that
    /// was all that has arrived.
    #[inline]
    pub fn receive_at_once(&mut self, context: &mut Context<'_>) -> (bool, bool) {
        if !self.greeted || self.is_mute || !self.reader.is_between_frames() {
            return (false, false);
        }
        for count in 0..BUDGET {
            match self.link.lend() {
                Some([]) => return (count != 0, true),
                Some(bytes)
                    if let Ok((header, rest)) = Header::read_from_prefix(bytes)
                        && header.kind == Frame::Message as u8
                        && !header.has(CONFIRM_ARRIVAL | CONFIRM_DELIVERY)
                        && let Some(body) = rest.get(..header.len.get() as usize)
                        && let mut allowance = self.allowance
                        && allowance.spend(body.len() as u64).is_some()
                        && let (len, tag) =
                            (body.len(), header.has(TAGGED).then(|| header.key.get()))
                        && let envelope = (Envelope {
                            len,
                            tag,
                            data: header.completion_data(),
                            peer: self.peer,
                        })
                        && context
                            .mailbox
                            .deliver_at_once(&envelope, body, context.shared) =>
                {
                    self.allowance = allowance;
                    self.owed.messages += 1;
                    self.owed.bytes += len as u64;
                    self.heard = true;
                    self.link.skip(HEADER + len);
                }
                _ => return (count != 0, false),
            }
        }
        (true, true)
    }
}
