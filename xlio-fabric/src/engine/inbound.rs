//! Reading frames. Nothing in them is trusted: `None` from a handler means a malformed frame.

use std::sync::Arc;

use zerocopy::IntoBytes;

use super::connection::{Connection, Context, Remote};
use super::incoming::{Reader, Rendezvous, Sink};
use super::matching::{ConnectionId, Payload, PostedReceive, Unexpected};
use super::outgoing::Stage;
use super::request::Action;
use crate::address::Address;
use crate::atomic::Descriptor;
use crate::completion::{Envelope, Kind};
use crate::error::Fault;
use crate::memory::Access;
use crate::operation::MAX_TRANSFER;
use crate::span::SpanMut;
use crate::wire::{
    ADVANCES, BUFFERED, BYTE_CREDIT, CONFIRM_ARRIVAL, CONFIRM_DELIVERY, Frame, HAS_DATA, HEADER,
    Header, MAGIC, MAX_EAGER, MAX_HELLO, MESSAGE_CREDIT, PLACED, VERSION,
};

/// How many bytes one link may receive before the others get their turn.
const BUDGET: usize = 4 << 20;

impl Connection {
    /// Says whether anything arrived.
    #[inline(never)]
    pub fn receive(&mut self, context: &mut Context<'_>) -> bool {
        let mut received = 0;
        while self.fault.is_none() && self.paused_for.is_none() && received < BUDGET {
            match self.read_some() {
                Ok(0) if self.send_failed => self.fail_link(&std::io::ErrorKind::BrokenPipe.into()),
                Ok(0) => break,
                Ok(len) => {
                    received += len;
                    self.reader.filled += len;
                    if self.advance(context).is_none() || self.is_overrun() {
                        self.fail(Fault::Protocol);
                    }
                }
                Err(error) => self.fail_link(&error),
            }
        }
        self.heard |= received != 0;
        received != 0
    }

    /// More unsent frames than credit and operations explain mean a peer that asks without reading.
    fn is_overrun(&self) -> bool {
        let messages = (MESSAGE_CREDIT + self.window.peak_advanced) as usize;
        self.outgoing.len() > 4 * messages + 2 * self.operations.len()
    }

    fn read_some(&mut self) -> std::io::Result<usize> {
        let Reader {
            header,
            filled,
            sink,
        } = &mut self.reader;
        let space = match sink {
            None => {
                return self
                    .link
                    .receive((&mut header.as_mut_bytes()[*filled..]).into());
            }
            Some(Sink::Hello(bytes) | Sink::Unexpected(bytes) | Sink::Atomic(bytes, _)) => {
                SpanMut::from(&mut bytes[*filled..])
            }
            Some(
                Sink::Matched(PostedReceive { buffer, .. }, _)
                | Sink::Data(buffer)
                | Sink::Region(Ok(buffer))
                | Sink::Reply(buffer),
            ) => buffer.span_at_mut(buffer.len().min(*filled)),
            Some(Sink::Region(Err(_))) => SpanMut::from(&mut [][..]),
        };
        let left = header.len.get() as usize - *filled;
        match left.min(space.len()) {
            0 => self
                .link
                .receive(vec![0; left.min(64 << 10)].as_mut_slice().into()),
            len => self.link.receive(space.take(len)),
        }
    }

    fn advance(&mut self, context: &mut Context<'_>) -> Option<()> {
        let header = self.reader.header;
        if self.reader.sink.is_none() && self.reader.filled == HEADER {
            self.reader.filled = 0;
            self.on_header(&header, context)?;
            if self.reader.sink.is_some() {
                self.count_data(header.len.get() as usize);
            }
        }
        if self.reader.filled as u64 == header.len.get()
            && let Some(sink) = self.reader.sink.take()
        {
            self.reader.filled = 0;
            self.on_body(&header, sink, context)?;
        }
        Some(())
    }

    fn on_header(&mut self, header: &Header, context: &mut Context<'_>) -> Option<()> {
        let frame = header
            .frame()
            .filter(|&frame| (frame == Frame::Hello) != self.remote.is_some())?;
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
                require(key == MAGIC && offset == VERSION && len <= MAX_HELLO)?;
                self.peer_advances = header.has(ADVANCES);
                self.reader.sink = Some(Sink::Hello(vec![0; len]));
            }
            Frame::Message => {
                require(len <= MAX_EAGER)?;
                self.window.allowed.spend(len as u64)?;
                let envelope = header.envelope(self.peer);
                self.reader.sink = Some(match context.matcher.take_posted(&envelope) {
                    Some(receive) => Sink::Matched(receive, envelope),
                    None => Sink::Unexpected(vec![0; len]),
                });
            }
            Frame::ReadyToSend => {
                self.window
                    .allowed
                    .spend(if header.has(BUFFERED) { len as u64 } else { 0 })?;
                let address = header.address.get();
                self.on_message(header, Payload::Rendezvous { address }, context)?;
            }
            Frame::ClearToSend => self.on_clear_to_send(header, context)?,
            Frame::Data => {
                let Rendezvous {
                    receive, missing, ..
                } = self.rendezvous.get(&id)?;
                require(len <= *missing && offset <= (receive.buffer.len() - len) as u64)?;
                match header.has(PLACED) {
                    true => self.on_data(id, len, context),
                    false => {
                        self.reader.sink = Some(Sink::Data(
                            receive.buffer.clone().part(offset as usize, len),
                        ))
                    }
                }
            }
            Frame::Write | Frame::Notice => {
                if header.has(HAS_DATA) {
                    self.window.allowed.spend(0)?;
                }
                let target = context
                    .shared
                    .resolve(key, offset, len as u64, Access::REMOTE_WRITE);
                match frame {
                    Frame::Write => self.reader.sink = Some(Sink::Region(target)),
                    _ => self.report_remote(Kind::RemoteWrite, header, target.is_ok(), context),
                }
            }
            Frame::Read => self.on_read(header, context),
            Frame::Reply => {
                let operation = self.operations.get_mut(id as usize)?;
                let buffer = operation.request.reply_buffer()?;
                require(operation.stage == Stage::Framed && buffer.len() == len)?;
                operation.stage = Stage::Answered;
                self.reader.sink = Some(Sink::Reply(buffer.clone()));
            }
            Frame::Atomic => {
                let atomic = Descriptor::unpack(header.address.get())?;
                require(len == atomic.values_len())?;
                if header.has(HAS_DATA) {
                    self.window.allowed.spend(0)?;
                }
                self.reader.sink = Some(Sink::Atomic(vec![0; len], atomic));
            }
            Frame::Done => self.on_done(id as usize, header.fault(), context)?,
            Frame::Ask => self.on_ask(key, context),
            Frame::Grant => self.on_grant(header, context)?,
            Frame::Revoke => self.on_revoke(key),
            Frame::Revoked => self.on_revoked()?,
            Frame::Credit => {
                self.peer_advances = header.has(ADVANCES);
                self.credit.messages = self.credit.messages.checked_add(header.data.get())?;
                self.credit.bytes += len as u64;
                require(
                    self.credit.messages <= MESSAGE_CREDIT && self.credit.bytes <= BYTE_CREDIT,
                )?;
            }
            Frame::Ping => self.queue(Header::new(Frame::Pong, 0)),
            Frame::Pong => {}
            Frame::Retire => {
                require(!self.is_active)?;
                self.is_retired = true;
                self.fail(Fault::PeerLost);
            }
            Frame::Resume => {
                require(self.is_active)?;
                self.paused_for = Some(ConnectionId::unpack(header.data.get()));
            }
            Frame::Goodbye => self.peer_is_closing = true,
        }
        Some(())
    }

    fn on_body(&mut self, header: &Header, sink: Sink, context: &mut Context<'_>) -> Option<()> {
        let done = Header::new(Frame::Done, header.id.get());
        if header.frame() == Some(Frame::Message) && header.has(CONFIRM_ARRIVAL) {
            self.queue(done);
        }
        match sink {
            Sink::Hello(text) => {
                let claimed: Address = str::from_utf8(&text).ok()?.parse().ok()?;
                let address = self.address.get_or_insert_with(|| Arc::new(claimed));
                self.peer = context.shared.vectors[context.accounts.bound.vector].peer(address);
                self.remote = Some(Remote {
                    id: ConnectionId::unpack(header.data.get()),
                    nonce: header.address.get(),
                });
                tracing::info!("connected to {address} through {}", self.link.path());
            }
            Sink::Matched(receive, envelope) => {
                let confirm = header.has(CONFIRM_DELIVERY).then(|| header.id.get());
                self.end_eager(confirm, receive, &envelope, context);
            }
            Sink::Unexpected(bytes) => {
                let payload = Payload::Eager {
                    bytes: bytes.into(),
                    confirms_delivery: header.has(CONFIRM_DELIVERY),
                };
                self.on_message(header, payload, context)?;
            }
            Sink::Atomic(values, atomic) => self.on_atomic(header, atomic, &values, context),
            Sink::Data(buffer) => self.on_data(header.id.get(), buffer.len(), context),
            Sink::Region(target) => {
                self.report_remote(Kind::RemoteWrite, header, target.is_ok(), context);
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
        let request = &operation.request;
        let lacks_reply = request.reply_buffer().is_some() && fault.is_none();
        match (request.action, operation.stage) {
            (_, Stage::Framed) if lacks_reply => return None,
            (Action::Send, Stage::Framed | Stage::Rendezvous) => {}
            (Action::Read(_), Stage::Framed | Stage::Answered) => self.grants.framed_reads -= 1,
            (_, Stage::Framed | Stage::Answered) => self.grants.framed_writes -= 1,
            _ => return None,
        }
        if operation.zero_copy_send == 0 {
            self.finish(id, fault, context);
        } else {
            self.operations[id].stage = Stage::Releasing;
            self.releasing.push_back((id, fault));
        }
        Some(())
    }

    /// A message has arrived that was not read straight into a receive.
    fn on_message(
        &mut self,
        header: &Header,
        payload: Payload,
        context: &mut Context<'_>,
    ) -> Option<()> {
        let mut message = Unexpected {
            envelope: header.envelope(self.peer),
            payload,
            id: header.id.get(),
            sender: self.address.clone()?,
            connection: self.id,
            sequence: context.matcher.next_sequence(),
        };
        let receive = context.matcher.take_posted(&message.envelope);
        if header.frame() == Some(Frame::ReadyToSend) && header.has(BUFFERED) {
            let must_buffer = receive.is_none() && !header.has(CONFIRM_DELIVERY);
            if !(must_buffer && self.fetch_unexpected(&mut message, context)) {
                self.window.consumed.bytes += header.len.get();
            }
        }
        match receive {
            Some(receive) => self.deliver(message, receive, context),
            None => {
                context.shared.counters.unexpected_bytes += message.footprint();
                context.matcher.hold(message);
            }
        }
        Some(())
    }

    /// Gives a message to the receive that it matched.
    pub fn deliver(
        &mut self,
        message: Unexpected,
        receive: PostedReceive,
        context: &mut Context<'_>,
    ) {
        let Unexpected { envelope, id, .. } = message;
        match message.payload {
            Payload::Eager {
                bytes,
                confirms_delivery,
            } => {
                receive.buffer.copy_from(&bytes);
                self.end_eager(confirms_delivery.then_some(id), receive, &envelope, context);
            }
            Payload::Rendezvous { address } => {
                let missing = envelope.len.min(receive.buffer.len());
                self.start_rendezvous(
                    id,
                    address,
                    Rendezvous {
                        receive,
                        envelope,
                        missing,
                    },
                    context,
                );
            }
        }
        self.return_credit();
    }

    /// Ends a receive whose message came in one frame. `confirm` is the send that waits for that.
    fn end_eager(
        &mut self,
        confirm: Option<u32>,
        receive: PostedReceive,
        envelope: &Envelope,
        context: &mut Context<'_>,
    ) {
        self.window.consumed.bytes += envelope.len as u64;
        if let Some(id) = confirm {
            self.queue(Header::new(Frame::Done, id));
        }
        self.end_receive(receive, envelope, context);
    }

    pub fn end_receive(
        &mut self,
        receive: PostedReceive,
        envelope: &Envelope,
        context: &mut Context<'_>,
    ) {
        let read_count = receive.is_piece().then(|| self.window.read_count.clone());
        self.window.consumed.messages += u64::from(read_count.is_none());
        context
            .accounts
            .end_receive(receive, envelope, None, read_count, context.shared);
    }
}

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
