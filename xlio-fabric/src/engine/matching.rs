//! Posted receives, unexpected messages, and an endpoint's accounts with its queues.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::{Action, Request, Shared, connection};
use crate::queue::Receipt;
use crate::wire::Header;
use crate::{Address, Buffer, Completion, Envelope, Fault, Kind, Peer, Receive};

/// A posted buffer, or the piece of a multi-receive buffer that one message gets.
pub struct Slot {
    pub buffer: Buffer,
    which: Receive,
    offset: usize,
    /// Shared by the pieces of a multi-receive buffer, so that the last to complete knows it.
    pieces: Option<Arc<()>>,
    discards: bool,
}

impl Slot {
    pub fn new(buffer: Buffer, which: Receive) -> Self {
        Self {
            buffer,
            which,
            offset: 0,
            pieces: which.multi.map(|_| Arc::new(())),
            discards: false,
        }
    }

    pub fn bin() -> Self {
        Self {
            discards: true,
            ..Self::new(Buffer::empty(), Receive::new(0).report(false))
        }
    }

    /// Cuts off `len` bytes, if this is a multi-receive buffer with enough left after that.
    pub fn split(&mut self, len: usize) -> Option<Self> {
        let left = self
            .buffer
            .len()
            .checked_sub(len)
            .filter(|&left| self.which.multi.is_some_and(|least| left >= least))?;
        let piece = Self {
            buffer: self.buffer.clone().part(0, len),
            pieces: self.pieces.clone(),
            ..*self
        };
        self.buffer = self.buffer.clone().part(len, left);
        self.offset += len;
        Some(piece)
    }

    pub fn fill(&mut self, body: &[u8]) {
        let len = body.len().min(self.buffer.len());
        self.buffer.bytes_mut()[..len].copy_from_slice(&body[..len]);
    }

    pub fn is_piece(&self) -> bool {
        self.pieces.is_some()
    }
}

/// A message that no receive has taken yet.
pub struct Arrival {
    pub envelope: Envelope,
    pub header: Header,
    /// `None` while the sender still has the bytes.
    pub body: Option<Vec<u8>>,
    pub sender: Arc<Address>,
    pub connection: connection::Id,
}

impl Arrival {
    pub fn weight(&self) -> u64 {
        (size_of::<Self>() + self.body.as_ref().map_or(0, Vec::len)) as u64
    }
}

fn matches(which: &Receive, envelope: &Envelope) -> bool {
    (which.tag.unwrap_or(0) ^ envelope.tag.unwrap_or(0)) & !which.ignore == 0
        && which.from.is_none_or(|peer| envelope.peer == Some(peer))
}

fn lane(tag: Option<u64>) -> usize {
    usize::from(tag.is_some())
}

#[derive(Default)]
pub struct Mailbox {
    pub vector: usize,
    pub transmit: usize,
    pub receive: usize,
    pub transmitting: usize,
    pub receiving: usize,
    /// Operations end without completions.
    pub closing: bool,
    /// How many transmit operations there have been.
    pub posts: u64,
    /// Untagged, then tagged.
    posted: [VecDeque<Slot>; 2],
    unexpected: [VecDeque<Arrival>; 2],
    pub claimed: HashMap<u64, Arrival>,
}

impl Mailbox {
    pub fn new(vector: usize, transmit: usize, receive: usize) -> Self {
        Self {
            vector,
            transmit,
            receive,
            ..Self::default()
        }
    }

    #[inline(always)]
    pub fn post(&mut self, slot: Slot) {
        self.posted[lane(slot.which.tag)].push_back(slot);
    }

    pub fn hold(&mut self, arrival: Arrival, shared: &mut Shared) {
        shared.counters.unexpected_bytes += arrival.weight();
        self.unexpected[lane(arrival.envelope.tag)].push_back(arrival);
    }

    /// The oldest posted receive that takes this message.
    pub fn take_slot(&mut self, envelope: &Envelope) -> Option<Slot> {
        let posted = &mut self.posted[lane(envelope.tag)];
        let position = posted
            .iter()
            .position(|slot| matches(&slot.which, envelope))?;
        posted[position]
            .split(envelope.len)
            .or_else(|| posted.remove(position))
    }

    /// Completes the oldest receive, if it is a plain one that takes this message whole.
    #[inline]
    pub fn deliver_at_once(
        &mut self,
        envelope: &Envelope,
        body: &[u8],
        shared: &mut Shared,
    ) -> bool {
        let posted = &mut self.posted[lane(envelope.tag)];
        let is_plain = |slot: &&mut Slot| {
            !slot.is_piece()
                && !slot.which.silent
                && body.len() <= slot.buffer.len()
                && matches(&slot.which, envelope)
        };
        let Some(slot) = posted.front_mut().filter(is_plain) else {
            return false;
        };
        slot.fill(body);
        let Envelope {
            len,
            tag,
            data,
            peer,
        } = *envelope;
        let queue = &mut shared.queues[self.receive];
        queue.release();
        queue.push(
            Completion {
                len,
                tag,
                data,
                peer,
                address: slot.buffer.start().addr(),
                ..Completion::new(Kind::Receive, slot.which.context)
            },
            None,
        );
        posted.pop_front();
        self.receiving -= 1;
        true
    }

    #[inline]
    pub fn has_arrivals(&self, which: &Receive) -> bool {
        !self.unexpected[lane(which.tag)].is_empty()
    }

    /// The oldest unexpected message that this receive takes.
    pub fn take_arrival(&mut self, which: &Receive) -> Option<Arrival> {
        let unexpected = &mut self.unexpected[lane(which.tag)];
        unexpected.remove(
            unexpected
                .iter()
                .position(|arrival| matches(which, &arrival.envelope))?,
        )
    }

    pub fn peek(&self, which: &Receive) -> Option<Envelope> {
        let mut envelopes = self.unexpected[lane(which.tag)]
            .iter()
            .map(|arrival| arrival.envelope);
        envelopes.find(|envelope| matches(which, envelope))
    }

    /// Whether a receive waits for this very peer.
    pub fn expects(&self, peer: Peer) -> bool {
        self.posted
            .iter()
            .flatten()
            .any(|slot| slot.which.from == Some(peer))
    }

    pub fn arrivals(&mut self) -> impl Iterator<Item = &mut Arrival> {
        self.unexpected
            .iter_mut()
            .flatten()
            .chain(self.claimed.values_mut())
    }

    pub fn fail_receives(
        &mut self,
        mut chosen: impl FnMut(&Receive) -> bool,
        fault: Fault,
        shared: &mut Shared,
    ) {
        for lane in 0..self.posted.len() {
            for slot in std::mem::take(&mut self.posted[lane]) {
                if chosen(&slot.which) {
                    let envelope = Envelope {
                        len: 0,
                        tag: slot.which.tag,
                        data: None,
                        peer: slot.which.from,
                    };
                    self.complete(slot, &envelope, Some(fault), None, shared);
                } else {
                    self.posted[lane].push_back(slot);
                }
            }
        }
    }

    /// Ends a receive. `receipt` counts the completion when it has been read, or at once if
    /// there is none.
    pub fn complete(
        &mut self,
        slot: Slot,
        envelope: &Envelope,
        fault: Option<Fault>,
        receipt: Option<Receipt>,
        shared: &mut Shared,
    ) {
        let queue = &mut shared.queues[self.receive];
        let is_piece = slot.is_piece();
        let is_last = slot
            .pieces
            .is_none_or(|pieces| Arc::into_inner(pieces).is_some());
        if is_last {
            self.receiving -= 1;
            if !slot.which.silent {
                queue.release();
            }
        }
        let fitted = envelope.len.min(slot.buffer.len());
        let completion = Completion {
            len: if fault.is_none() { fitted } else { 0 },
            fault: fault.or((fitted < envelope.len).then_some(Fault::Truncated)),
            overflow: envelope.len - fitted,
            offset: slot.offset,
            tag: envelope.tag,
            data: envelope.data,
            peer: envelope.peer,
            released: is_piece && is_last,
            address: slot.buffer.start().addr(),
            ..Completion::new(Kind::Receive, slot.which.context)
        };
        let is_wanted = !slot.which.silent || completion.fault.is_some() || completion.released;
        if is_wanted && !slot.discards && !self.closing {
            queue.push(completion, receipt);
        } else if let Some(receipt) = receipt {
            receipt.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        }
    }

    pub fn begin(&mut self, request: &Request, shared: &mut Shared) {
        self.transmitting += 1;
        self.posts += 1;
        if !request.how.silent {
            shared.queues[self.transmit].reserve();
        }
    }

    /// Ends a send, a write or a read.
    pub fn end(
        &mut self,
        request: &Request,
        peer: Option<Peer>,
        fault: Option<Fault>,
        shared: &mut Shared,
    ) {
        self.transmitting -= 1;
        let queue = &mut shared.queues[self.transmit];
        if !request.how.silent {
            queue.release();
        }
        if self.closing || (request.how.silent && fault.is_none()) {
            return;
        }
        let kind = match request.action {
            Action::Send => Kind::Send,
            Action::Write(_) => Kind::Write,
            Action::Read(_) => Kind::Read,
        };
        let len = if fault.is_none() {
            request.buffer.len()
        } else {
            0
        };
        queue.push(
            Completion {
                fault,
                len,
                tag: request.how.tag,
                peer,
                ..Completion::new(kind, request.how.context)
            },
            None,
        );
    }
}
