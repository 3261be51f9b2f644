//! The commonest case: a short message on a link with nothing queued, and a receive that waits for
//! it. Each function here either does all that the general path would, or nothing.

use super::Engine;
use super::connection::{Connection, Context};
use super::matching::PostedReceive;
use super::outgoing::message_header;
use super::shared::{Shared, coarse_now};
use crate::address::Peer;
use crate::buffer::Buffer;
use crate::completion::Kind;
use crate::copy::{copy_short, load_word};
use crate::error::Result;
use crate::operation::{Level, Receive, Transmit};
use crate::wire::{CONFIRM_ARRIVAL, CONFIRM_DELIVERY, Frame, HEADER, Header, HeaderWords};

/// How many messages one link may deliver before the others get their turn.
const BUDGET: usize = 256;
/// How many sends to a peer leave at once between two rounds of progress. Later ones are batched.
const UNBATCHED_SENDS: usize = 2;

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
        let may_send = how.level == Level::Inject
            && bytes.len() <= connection.inline_limit
            && connection.backlog.is_empty()
            && connection.outgoing.is_empty()
            && connection.grants.is_settled()
            && !connection.peer_is_closing
            && shared.queues[self.accounts.bound.transmit_queue].has_room(how.silent)
            && credit.spend(bytes.len() as u64).is_some()
            // Somebody has to look for the peer's death.
            && (shared.options.progress_thread || self.polled == Some(coarse_now()));
        if !may_send {
            return false;
        }
        connection.burst += 1;
        let header: HeaderWords = zerocopy::transmute!(header);
        // The program has to make progress to get the completion, and that sends the batch. If it
        // computes first, the thread does.
        if connection.burst > UNBATCHED_SENDS
            && !how.silent
            && bytes.len() <= connection.batch_limit / 4
            && shared.options.progress_thread
        {
            // SAFETY: the caller's promise.
            unsafe { connection.add_to_batch(header, bytes) };
            shared.has_batches = true;
        } else {
            // SAFETY: the caller's promise.
            let is_sent = connection.batch.is_empty()
                && unsafe { connection.link.send_short(&header, bytes) };
            if !is_sent {
                return false;
            }
        }
        connection.credit = credit;
        self.accounts
            .report_transmit(Kind::Send, bytes.len(), how, Some(to), None, shared);
        true
    }

    /// Posts a receive for one message that cannot have arrived yet. False if it did nothing.
    ///
    /// # Safety
    /// As for [`Buffer::from_raw`].
    #[inline(always)]
    pub unsafe fn post_at_once(
        &mut self,
        bytes: *mut [u8],
        which: &Receive,
        shared: &mut Shared,
    ) -> Result<bool> {
        if which.multi.is_some() || !self.lost.is_empty() || self.matcher.has_unexpected(which) {
            return Ok(false);
        }
        // Copied field by field, it stays in registers.
        let which = Receive {
            multi: None,
            ..*which
        };
        self.begin_receive(&which, shared)?;
        // SAFETY: the caller's promise.
        let buffer = unsafe { Buffer::from_raw(bytes.cast(), bytes.len()) };
        self.matcher.post(PostedReceive::new(buffer, which));
        Ok(true)
    }
}

impl Connection {
    /// # Safety
    /// `body` is readable.
    #[inline(always)]
    unsafe fn add_to_batch(&mut self, header: HeaderWords, body: *const [u8]) {
        self.traffic.count(body.len());
        self.batch.reserve(HEADER + body.len());
        // SAFETY: there is room for both, and they fill it; the rest is the caller's promise.
        unsafe {
            let end = self.batch.as_mut_ptr().add(self.batch.len());
            end.cast::<HeaderWords>().write_unaligned(header);
            copy_short(body.cast(), end.add(HEADER), body.len());
            self.batch.set_len(self.batch.len() + HEADER + body.len());
        }
        if self.batch.len() >= self.batch_limit {
            self.send_batch();
        }
    }

    /// Delivers messages straight from the link's memory. Gives whether it did, and whether that
    /// was all that has arrived.
    #[inline(always)]
    pub fn receive_at_once(&mut self, context: &mut Context<'_>) -> (bool, bool) {
        if self.send_failed || self.paused_for.is_some() {
            return (false, false);
        }
        match self.link.peek() {
            None => (false, false),
            Some(bytes) if bytes.is_empty() => (false, true),
            // SAFETY: the link keeps the bytes readable until its next call.
            Some(bytes) => unsafe { self.deliver_all_in_place(bytes, context) },
        }
    }

    /// # Safety
    /// `bytes` is what `peek` has just given.
    #[inline(never)]
    unsafe fn deliver_all_in_place(
        &mut self,
        mut bytes: *const [u8],
        context: &mut Context<'_>,
    ) -> (bool, bool) {
        if self.remote.is_none() || !self.reader.is_between_frames() {
            return (false, false);
        }
        for count in 0..BUDGET {
            // SAFETY: the link keeps the bytes readable until its next call.
            let Some(len) = (unsafe { self.deliver_in_place(bytes, context) }) else {
                return (count != 0, false);
            };
            self.link.consume(len);
            // Looking for another message may be a cache miss, which this one would wait for.
            if !context.matcher.has_posted() {
                break;
            }
            bytes = match self.link.peek() {
                None => return (true, false),
                Some(bytes) if bytes.is_empty() => break,
                Some(bytes) => bytes,
            };
        }
        (true, true)
    }

    /// Gives the length of the frame.
    ///
    /// # Safety
    /// `bytes` is readable. The peer may change it at any time, so each byte is copied once.
    #[inline(always)]
    unsafe fn deliver_in_place(
        &mut self,
        bytes: *const [u8],
        context: &mut Context<'_>,
    ) -> Option<usize> {
        let room = bytes.len().checked_sub(HEADER)?;
        // SAFETY: a header's worth is readable.
        let words: HeaderWords =
            std::array::from_fn(|index| unsafe { load_word(bytes.cast::<u8>().add(8 * index)) });
        let header: Header = zerocopy::transmute!(words);
        let (envelope, mut allowed) = (header.envelope(self.peer), self.window.allowed);
        if header.kind != Frame::Message as u8 || header.has(CONFIRM_ARRIVAL) || envelope.len > room
        {
            return None;
        }
        allowed.spend(envelope.len as u64)?;
        let Context {
            matcher,
            accounts,
            shared,
        } = context;
        matcher.take_first_posted(&envelope, |receive| {
            let target = receive.buffer.start();
            // SAFETY: the body is inside `bytes`, which is the link's memory and not the program's,
            // and the receive has room for it in one piece.
            unsafe { copy_short(bytes.cast::<u8>().add(HEADER), target, envelope.len) };
            accounts.end_plain_receive(receive.which.context, target.addr(), &envelope, shared);
        })?;
        self.window.allowed = allowed;
        self.window.consumed.messages += 1;
        self.window.consumed.bytes += envelope.len as u64;
        self.heard = true;
        if header.has(CONFIRM_DELIVERY) {
            self.queue(Header::new(Frame::Done, header.id.get()));
        }
        Some(HEADER + envelope.len)
    }
}
