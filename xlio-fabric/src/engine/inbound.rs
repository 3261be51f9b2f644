//! Reading frames. Nothing in them is trusted: `None` from a handler means a malformed frame.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::Context;
use super::connection::Connection;
use super::matching::{Arrival, Slot};
use super::outbound::{Action, Stage};
use crate::provider::{Mechanism, Started, Transfer, Window};
use crate::wire::{
    BYTE_CREDIT, CONFIRM_ARRIVAL, CONFIRM_DELIVERY, Frame, HAS_DATA, HEADER, Header, MAGIC,
    MAX_EAGER, MAX_GREETING, MESSAGE_CREDIT, PLACED, TAGGED, VERSION,
};
use crate::{Access, Address, Buffer, Envelope, Fault, MAX_TRANSFER};

/// How many bytes one link may receive before the others get their turn.
const BUDGET: usize = 4 << 20;
/// More unsent frames than credit and queue depths allow mean a peer that asks without reading.
const MAX_OUTGOING: usize = 4 * MESSAGE_CREDIT as usize;

/// Where a frame's body goes. What does not fit is thrown away.
enum Sink {
    Greeting(Vec<u8>),
    Matched(Slot, Envelope),
    Unexpected(Vec<u8>),
    Part(Buffer),
    Region(Result<Buffer, Fault>),
    Reply(Buffer),
}

#[derive(Default)]
pub struct Reader {
    header: Header,
    /// How much of the header, or of the body, has arrived.
    filled: usize,
    sink: Option<Sink>,
}

impl Reader {
    pub fn is_between_frames(&self) -> bool {
        self.filled == 0 && self.sink.is_none()
    }

    pub fn withdraw(&mut self, key: u64) {
        if let Some(Sink::Region(target)) = &mut self.sink
            && self.header.key.get() == key
        {
            *target = Err(Fault::BadKey);
        }
    }

    pub fn into_slot(self) -> Option<(Slot, Envelope)> {
        match self.sink? {
            Sink::Matched(slot, envelope) => Some((slot, envelope)),
            _ => None,
        }
    }
}

/// A matched offer.
pub struct Fetch {
    pub slot: Slot,
    pub envelope: Envelope,
    missing: usize,
}

impl Connection {
    /// Says whether anything arrived.
    #[inline(never)]
    pub fn receive(&mut self, context: &mut Context<'_>) -> bool {
        let mut received = 0;
        while self.fault.is_none() && received < BUDGET {
            match self.read_some() {
                Ok(0) if self.is_mute => self.fail_link(&std::io::ErrorKind::BrokenPipe.into()),
                Ok(0) => break,
                Ok(len) => {
                    received += len;
                    self.reader.filled += len;
                    if self.advance(context).is_none() || self.outgoing.len() > MAX_OUTGOING {
                        self.fail(Fault::Protocol);
                    }
                }
                Err(error) => self.fail_link(&error),
            }
        }
        self.heard |= received != 0;
        received != 0
    }

    fn read_some(&mut self) -> std::io::Result<usize> {
        let Reader {
            header,
            filled,
            sink,
        } = &mut self.reader;
        let space = match sink {
            None => return self.link.receive(&mut header.as_mut_bytes()[*filled..]),
            Some(Sink::Greeting(bytes) | Sink::Unexpected(bytes)) => &mut bytes[..],
            Some(
                Sink::Matched(Slot { buffer, .. }, _)
                | Sink::Part(buffer)
                | Sink::Region(Ok(buffer))
                | Sink::Reply(buffer),
            ) => buffer.bytes_mut(),
            Some(Sink::Region(Err(_))) => &mut [],
        };
        let len = header.len.get() as usize;
        let end = len.min(space.len());
        if *filled < end {
            self.link.receive(&mut space[*filled..end])
        } else {
            let mut bin = vec![0; (len - *filled).min(MAX_EAGER)];
            self.link.receive(&mut bin)
        }
    }

    fn advance(&mut self, context: &mut Context<'_>) -> Option<()> {
        let header = self.reader.header;
        if self.reader.sink.is_none() && self.reader.filled == HEADER {
            self.reader.filled = 0;
            self.on_header(&header, context)?;
        }
        if self.reader.filled as u64 == header.len.get()
            && let Some(sink) = self.reader.sink.take()
        {
            self.reader.filled = 0;
            self.on_body(&header, sink, context)?;
        }
        Some(())
    }

    fn envelope(&self, header: &Header) -> Envelope {
        Envelope {
            len: header.len.get() as usize,
            tag: header.has(TAGGED).then(|| header.key.get()),
            data: header.completion_data(),
            peer: self.peer,
        }
    }

    fn on_header(&mut self, header: &Header, context: &mut Context<'_>) -> Option<()> {
        let frame = header
            .frame()
            .filter(|&frame| (frame == Frame::Hello) != self.greeted)?;
        let (id, key, offset, len) = (
            header.id.get(),
            header.key.get(),
            header.offset.get(),
            header.len.get(),
        );
        require(len <= MAX_TRANSFER as u64 || frame == Frame::Grant)?;
        let len = len as usize;
        match frame {
            Frame::Hello => {
                require(key == MAGIC && offset == VERSION && len <= MAX_GREETING)?;
                self.reader.sink = Some(Sink::Greeting(vec![0; len]));
            }
            Frame::Message => {
                require(len <= MAX_EAGER)?;
                self.allowance.spend(len as u64)?;
                let envelope = self.envelope(header);
                self.reader.sink = Some(match context.mailbox.take_slot(&envelope) {
                    Some(slot) => Sink::Matched(slot, envelope),
                    None => Sink::Unexpected(vec![0; len]),
                });
            }
            Frame::Offer => {
                self.allowance.spend(0)?;
                self.arrive(header, None, context)?;
            }
            Frame::Request => self.on_request(header, context)?,
            Frame::Part => {
                let fetch = self.fetches.get(&id)?;
                require(len <= fetch.missing && offset <= (fetch.slot.buffer.len() - len) as u64)?;
                match header.has(PLACED) {
                    true => self.fetched(id, len, context),
                    false => {
                        self.reader.sink = Some(Sink::Part(
                            fetch.slot.buffer.clone().part(offset as usize, len),
                        ))
                    }
                }
            }
            Frame::Write | Frame::Notice => {
                if header.has(HAS_DATA) {
                    self.allowance.spend(0)?;
                }
                let target = context
                    .shared
                    .resolve(key, offset, len as u64, Access::REMOTE_WRITE);
                match frame {
                    Frame::Write => self.reader.sink = Some(Sink::Region(target)),
                    _ => self.announce(header, target.is_ok(), context),
                }
            }
            Frame::Read => self.on_read(header, context),
            Frame::Reply => {
                let operation = self.operations.get_mut(id as usize)?;
                let buffer = &operation.request.buffer;
                require(
                    matches!(operation.request.action, Action::Read(_))
                        && operation.stage == Stage::Framed
                        && buffer.len() == len,
                )?;
                operation.stage = Stage::Answered;
                self.reader.sink = Some(Sink::Reply(buffer.clone()));
            }
            Frame::Done => self.on_done(id as usize, header.fault(), context)?,
            Frame::Ask => self.on_ask(key, context),
            Frame::Grant => self.on_grant(header, context)?,
            Frame::Revoke => self.on_revoke(key),
            Frame::Revoked => self.on_revoked()?,
            Frame::Credit => {
                self.credit.messages = self.credit.messages.checked_add(header.data.get())?;
                self.credit.bytes += len as u64;
                require(
                    self.credit.messages <= MESSAGE_CREDIT && self.credit.bytes <= BYTE_CREDIT,
                )?;
            }
            Frame::Ping => self.queue(Header::new(Frame::Pong, 0)),
            Frame::Pong => {}
            Frame::Goodbye => self.parting = true,
        }
        Some(())
    }

    fn on_body(&mut self, header: &Header, sink: Sink, context: &mut Context<'_>) -> Option<()> {
        let done = Header::new(Frame::Done, header.id.get());
        if header.frame() == Some(Frame::Message) && header.has(CONFIRM_ARRIVAL) {
            self.queue(done);
        }
        match sink {
            Sink::Greeting(text) => {
                let claimed: Address = str::from_utf8(&text).ok()?.parse().ok()?;
                let address = self.address.get_or_insert_with(|| Arc::new(claimed));
                self.peer = context.shared.vectors[context.mailbox.vector].peer(address);
                self.greeted = true;
            }
            Sink::Matched(slot, envelope) => self.consume(header, slot, &envelope, context),
            Sink::Unexpected(body) => self.arrive(header, Some(body), context)?,
            Sink::Part(buffer) => self.fetched(header.id.get(), buffer.len(), context),
            Sink::Region(target) => {
                self.announce(header, target.is_ok(), context);
                self.queue(done.with_fault(target.err()));
            }
            Sink::Reply(_) => {}
        }
        Some(())
    }

    fn on_done(
        &mut self,
        id: usize,
        fault: Option<Fault>,
        context: &mut Context<'_>,
    ) -> Option<()> {
        let operation = self
            .operations
            .get(id)
            .filter(|operation| operation.frames == 0)?;
        match (operation.request.action, operation.stage) {
            (Action::Send, Stage::Framed | Stage::Offered) => {}
            (Action::Write(_), Stage::Framed) => self.grants.framed_writes -= 1,
            (Action::Read(_), Stage::Answered) => self.grants.framed_reads -= 1,
            (Action::Read(_), Stage::Framed) if fault.is_some() => self.grants.framed_reads -= 1,
            _ => return None,
        }
        self.finish(id, fault, context);
        Some(())
    }

    fn arrive(
        &mut self,
        header: &Header,
        body: Option<Vec<u8>>,
        context: &mut Context<'_>,
    ) -> Option<()> {
        let arrival = Arrival {
            envelope: self.envelope(header),
            header: *header,
            body,
            sender: self.address.clone()?,
            connection: self.id,
        };
        match context.mailbox.take_slot(&arrival.envelope) {
            Some(slot) => self.deliver(arrival, slot, context),
            None => context.mailbox.hold(arrival, context.shared),
        }
        Some(())
    }

    /// Gives a message to the receive that it matched.
    pub fn deliver(&mut self, arrival: Arrival, mut slot: Slot, context: &mut Context<'_>) {
        match &arrival.body {
            Some(body) => {
                slot.fill(body);
                self.consume(&arrival.header, slot, &arrival.envelope, context);
            }
            None => self.fetch(&arrival.header, slot, arrival.envelope, context),
        }
        self.return_credit();
    }

    /// Ends a receive whose message came in one frame.
    fn consume(
        &mut self,
        header: &Header,
        slot: Slot,
        envelope: &Envelope,
        context: &mut Context<'_>,
    ) {
        self.owed.bytes += envelope.len as u64;
        if header.has(CONFIRM_DELIVERY) {
            self.queue(Header::new(Frame::Done, header.id.get()));
        }
        self.complete(slot, envelope, context);
    }

    fn complete(&mut self, slot: Slot, envelope: &Envelope, context: &mut Context<'_>) {
        let receipt = slot.is_piece().then(|| self.receipt.clone());
        self.owed.messages += u64::from(receipt.is_none());
        context
            .mailbox
            .complete(slot, envelope, None, receipt, context.shared);
    }

    /// Gets the bytes of an offer. Where each side can reach the other's memory, each copies half.
    fn fetch(&mut self, offer: &Header, slot: Slot, envelope: Envelope, context: &mut Context<'_>) {
        let id = offer.id.get();
        if self.fetches.contains_key(&id) {
            self.fail(Fault::Protocol);
            return context.mailbox.complete(
                slot,
                &envelope,
                Some(Fault::Protocol),
                None,
                context.shared,
            );
        }
        let buffer = slot.buffer.clone();
        let len = envelope.len.min(buffer.len());
        let is_near = self
            .link
            .direct()
            .is_some_and(|direct| direct.reaches_any_memory());
        let own_share = match len {
            _ if !is_near || offer.address == 0 => 0,
            0..=MAX_EAGER => len,
            _ => len / 2,
        };
        let request = |offset: usize, len: usize| Header {
            offset: (offset as u64).into(),
            len: (len as u64).into(),
            address: if is_near {
                buffer.start().addr() as u64
            } else {
                0
            }
            .into(),
            ..Header::new(Frame::Request, id)
        };
        self.fetches.insert(
            id,
            Fetch {
                slot,
                envelope,
                missing: len,
            },
        );
        if own_share < len {
            self.queue(request(own_share, len - own_share));
            self.flush(context);
        }
        if own_share == 0
            || self.copy(
                false,
                &buffer.clone().part(0, own_share),
                offer.address.get(),
                0,
                context,
            )
        {
            self.fetched(id, own_share, context);
        } else {
            self.queue(request(0, own_share));
        }
    }

    /// Copies part of a message straight to or from the peer's buffer, if that is possible.
    fn copy(
        &mut self,
        write: bool,
        local: &Buffer,
        address: u64,
        offset: u64,
        context: &mut Context<'_>,
    ) -> bool {
        let window = Window {
            address,
            token: 0,
            mappable: false,
        };
        let transfer = Transfer {
            write,
            local,
            window,
            offset,
            prefer: Mechanism::BulkOnly,
        };
        let direct = self
            .link
            .direct()
            .filter(|direct| address != 0 && direct.reaches_any_memory());
        direct.is_some_and(|direct| {
            matches!(
                direct.start(transfer, &mut context.shared.counters),
                Ok(Started::Done)
            )
        })
    }

    fn fetched(&mut self, id: u32, len: usize, context: &mut Context<'_>) {
        let std::collections::hash_map::Entry::Occupied(mut fetch) = self.fetches.entry(id) else {
            return;
        };
        fetch.get_mut().missing -= len;
        if fetch.get().missing == 0 {
            let Fetch { slot, envelope, .. } = fetch.remove();
            self.queue(Header::new(Frame::Done, id));
            self.complete(slot, &envelope, context);
        }
    }

    fn on_request(&mut self, header: &Header, context: &mut Context<'_>) -> Option<()> {
        let (id, offset, len) = (
            header.id.get() as usize,
            header.offset.get(),
            header.len.get() as usize,
        );
        let operation = self
            .operations
            .get(id)
            .filter(|operation| operation.stage == Stage::Offered)?;
        let buffer = &operation.request.buffer;
        require(offset <= buffer.len().checked_sub(len)? as u64)?;
        let local = buffer.clone().part(offset as usize, len);
        let part = Header {
            offset: header.offset,
            len: header.len,
            ..Header::new(Frame::Part, id as u32)
        };
        match self.copy(true, &local, header.address.get(), offset, context) {
            true => self.queue(Header {
                flags: PLACED,
                ..part
            }),
            false => self.queue_part(part, id, offset as usize, len),
        }
        Some(())
    }
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
