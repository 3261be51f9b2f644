//! The commonest case: a short message on a link with nothing queued, and a receive that waits for
//! it. Each function here either does all that the general path would, or nothing.

use super::Engine;
use super::connection::{Connection, Context};
use super::outgoing::message_header;
use super::shared::{Shared, coarse_now};
use crate::address::Peer;
use crate::completion::Kind;
use crate::operation::{Level, Transmit};
use crate::wire::{CONFIRM_ARRIVAL, CONFIRM_DELIVERY, Frame, HEADER, Header};

/// How many messages one link may deliver before the others get their turn.
const BUDGET: usize = 256;

impl Engine {
    /// Sends a message whose send ends as soon as the link has it. False if it did nothing.
    ///
    /// # Safety
    /// `bytes` is readable.
    #[inline(always)]
    pub unsafe fn send_short(
        &mut self,
        to: Peer,
        bytes: *const [u8],
        how: &Transmit,
        shared: &mut Shared,
    ) -> bool {
        let Some(&Some(index)) = self.routes.get(to.0 as usize) else {
            return false;
        };
        let connection = &mut self.connections[index];
        let (mut credit, header) = (connection.credit, message_header(0, bytes.len(), how));
        let is_sent = how.level == Level::Inject
            && connection.backlog.is_empty()
            && connection.outgoing.is_empty()
            && connection.grants.is_settled()
            && !connection.peer_is_closing
            && shared.queues[self.accounts.bound.transmit_queue].has_room(how.silent)
            && credit.spend(bytes.len() as u64).is_some()
            && self.polled == Some(coarse_now())
            // SAFETY: the caller's promise.
            && unsafe { connection.link.send_short(&header, bytes) };
        if is_sent {
            connection.credit = credit;
            self.accounts
                .report_transmit(Kind::Send, bytes.len(), how, Some(to), None, shared);
        }
        is_sent
    }
}

impl Connection {
    /// Delivers messages straight from the link's memory. Gives whether it did, and whether that
    /// was all that has arrived.
    #[inline]
    pub fn receive_at_once(&mut self, context: &mut Context<'_>) -> (bool, bool) {
        if !self.has_hello || self.send_failed || !self.reader.is_between_frames() {
            return (false, false);
        }
        for count in 0..BUDGET {
            match self.link.peek() {
                Some(bytes) if bytes.is_empty() => return (count != 0, true),
                // SAFETY: the link keeps the bytes readable until its next call.
                Some(bytes) if unsafe { self.deliver_in_place(bytes, context) }.is_some() => {}
                _ => return (count != 0, false),
            }
        }
        (true, true)
    }

    /// # Safety
    /// `bytes` is readable. The peer may change it at any time, so each byte is copied once.
    #[inline(always)]
    unsafe fn deliver_in_place(
        &mut self,
        bytes: *const [u8],
        context: &mut Context<'_>,
    ) -> Option<()> {
        let room = bytes.len().checked_sub(HEADER)?;
        // SAFETY: a header's worth is readable, and any bytes are a header.
        let header = unsafe { bytes.cast::<Header>().read_unaligned() };
        let (envelope, mut allowed) = (header.envelope(self.peer), self.window.allowed);
        if header.kind != Frame::Message as u8 || header.has(CONFIRM_ARRIVAL) || envelope.len > room
        {
            return None;
        }
        allowed.spend(envelope.len as u64)?;
        let receive = context.matcher.take_posted(&envelope)?;
        let body =
            std::ptr::slice_from_raw_parts(bytes.cast::<u8>().wrapping_add(HEADER), envelope.len);
        // SAFETY: the body is inside `bytes`, which is the link's memory and not the program's.
        unsafe { receive.buffer.copy_from_raw(body) };
        self.window.allowed = allowed;
        self.heard = true;
        self.link.consume(HEADER + envelope.len);
        let confirm = header.has(CONFIRM_DELIVERY).then(|| header.id.get());
        self.end_eager(confirm, receive, &envelope, context);
        Some(())
    }
}
