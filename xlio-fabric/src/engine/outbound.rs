//! Turning operations into frames, and frames into bytes.

use std::io;

use zerocopy::IntoBytes;

use super::connection::{Connection, Context};
use super::outgoing::{Body, Operation, Outgoing, Stage, message_header};
use super::request::{Action, Request};
use crate::buffer::Buffer;
use crate::error::Fault;
use crate::operation::Level;
use crate::provider::MAX_PARTS;
use crate::span::Span;
use crate::wire::{BUFFERED, CONFIRM_ARRIVAL, CONFIRM_DELIVERY, Frame, HEADER, Header};

/// How many frames go to the link in one call.
const FRAMES_AT_ONCE: usize = MAX_PARTS / 2;
/// How many bytes one link may send before the others get their turn.
const BUDGET: usize = 4 << 20;

impl Connection {
    /// Sends a short message that nothing is ahead of and that needs no answer, without queueing
    /// it. Gives its header and how much the link took.
    fn send_at_once(&mut self, request: &Request) -> Option<(Header, usize)> {
        let Request {
            action,
            buffer,
            how,
            ..
        } = request;
        let is_plain = *action == Action::Send
            && how.level == Level::Inject
            && buffer.len() <= self.inline_limit
            && buffer.is_contiguous();
        if !(is_plain
            && self.backlog.is_empty()
            && self.outgoing.is_empty()
            && self.grants.is_settled())
            || self.send_failed
        {
            return None;
        }
        self.credit.spend(buffer.len() as u64)?;
        self.count_data(buffer.len());
        let header = message_header(0, buffer.len(), how);
        let sent = self
            .link
            .send(&[header.as_bytes().into(), buffer.span_at(0)]);
        self.send_failed = sent.is_err();
        Some((header, sent.unwrap_or(0)))
    }

    pub fn post(&mut self, request: Request, context: &mut Context<'_>) {
        let (injected, len) = (request.injected, request.buffer.len());
        self.send_batch();
        let begun = self.send_at_once(&request);
        if begun.is_some_and(|(_, sent)| sent == HEADER + len) {
            return context
                .accounts
                .end_transmit(&request, self.peer, None, context.shared);
        }
        self.throttle.pending += usize::from(injected);
        let id = self.operations.insert(Operation {
            request,
            stage: if begun.is_some() {
                Stage::Leaving
            } else {
                Stage::Backlog
            },
            order: context.accounts.posts,
            frames: usize::from(begun.is_some()),
            zero_copy_send: 0,
        });
        match begun {
            Some((header, sent)) => self.outgoing.push_back(Outgoing {
                sent,
                ..Outgoing::new(header, Body::Operation { id, offset: 0, len })
            }),
            None => {
                self.backlog.push_back(id);
                self.transmit(context);
            }
        }
        if injected && let Some(operation) = self.operations.get_mut(id) {
            operation.request.buffer = Buffer::owning(operation.request.buffer.to_vec());
        }
    }

    pub fn cancel(&mut self, wanted: u64, context: &mut Context<'_>) -> bool {
        let position = self
            .backlog
            .iter()
            .position(|&id| self.operations[id].request.how.context == wanted);
        let id = position.and_then(|position| self.backlog.remove(position));
        id.map(|id| self.finish(id, Some(Fault::Cancelled), context))
            .is_some()
    }

    pub fn finish(&mut self, id: usize, fault: Option<Fault>, context: &mut Context<'_>) {
        let operation = self.operations.remove(id);
        self.throttle.pending -= usize::from(operation.request.injected);
        context
            .accounts
            .end_transmit(&operation.request, self.peer, fault, context.shared);
    }

    /// Starts what may start and sends what fits. Says whether anything moved.
    pub fn transmit(&mut self, context: &mut Context<'_>) -> bool {
        let (mut moved, mut sent) = (false, 0);
        while self.fault.is_none() && !self.send_failed && sent < BUDGET {
            while self.outgoing.len() < FRAMES_AT_ONCE
                && let Some(&id) = self.backlog.front()
                && self.start(id, context)
            {
                self.backlog.pop_front();
                moved = true;
            }
            match self.flush(context) {
                0 => break,
                len => sent += len,
            }
        }
        moved || sent != 0
    }

    /// False if the operation has to wait, and with it all later ones.
    fn start(&mut self, id: usize, context: &mut Context<'_>) -> bool {
        match self.operations[id].request.action {
            Action::Send => self.grants.is_settled() && self.start_message(id),
            Action::Write(at) => self.start_access(id, at, true, context),
            Action::Read(at) => self.start_access(id, at, false, context),
            Action::Atomic(at, atomic) => self.start_atomic(id, at, atomic, context),
        }
    }

    fn start_message(&mut self, id: usize) -> bool {
        let Request {
            buffer,
            how,
            injected,
            ..
        } = &self.operations[id].request;
        let (len, level, mut header) = (
            buffer.len(),
            how.level,
            message_header(id, buffer.len(), how),
        );
        // An injected buffer is about to move.
        let address = (!injected && buffer.is_contiguous()).then(|| buffer.start().addr() as u64);
        let is_eager = len <= self.eager_limit && self.credit.spend(len as u64).is_some();
        let waits_for_credit = len <= self.eager_limit && self.peer_advances;
        if !is_eager && (waits_for_credit || self.credit.spend(0).is_none()) {
            return false;
        }
        let address =
            address.filter(|_| (!is_eager || len > self.inline_limit) && self.reaches_any_memory());
        if is_eager && address.is_none() {
            let (stage, flag) = match level {
                Level::Inject => (Stage::Leaving, 0),
                Level::Transmit => (Stage::Framed, CONFIRM_ARRIVAL),
                Level::Delivery => (Stage::Framed, CONFIRM_DELIVERY),
            };
            header.flags |= flag;
            self.operations[id].stage = stage;
            self.queue_part(header, id, 0, len);
        } else {
            header.kind = Frame::ReadyToSend as u8;
            header.address = address.unwrap_or(0).into();
            header.flags |= if is_eager { BUFFERED } else { 0 };
            header.flags |= if level == Level::Delivery {
                CONFIRM_DELIVERY
            } else {
                0
            };
            self.operations[id].stage = Stage::Rendezvous;
            self.queue(header);
        }
        true
    }

    /// Sends the batched messages, which come before anything in `outgoing`.
    #[inline]
    pub fn send_batch(&mut self) {
        if self.batch.is_empty() {
            return;
        }
        let sent = self.link.send(&[self.batch[..].into()]);
        self.send_failed |= sent.is_err();
        if let rest @ [_, ..] = &self.batch[sent.unwrap_or(0)..] {
            // It has its headers inside, so its own counts as sent.
            let rest = Outgoing::new(Header::default(), Body::Buffer(Buffer::owning(rest.into())));
            self.outgoing.push_front(Outgoing {
                sent: HEADER,
                ..rest
            });
        }
        self.batch.clear();
    }

    pub fn queue_part(&mut self, header: Header, id: usize, offset: usize, len: usize) {
        self.count_data(len);
        self.operations[id].frames += 1;
        self.outgoing
            .push_back(Outgoing::new(header, Body::Operation { id, offset, len }));
    }

    /// Offers the link some frames, and says how many bytes it took.
    pub fn flush(&mut self, context: &mut Context<'_>) -> usize {
        self.send_batch();
        if self.outgoing.is_empty() {
            return 0;
        }
        let sent =
            (self.send_zero_copy().unwrap_or_else(|| self.send_frames())).unwrap_or_else(|error| {
                tracing::debug!(peer = ?self.address, %error, "cannot send");
                self.send_failed = true;
                0
            });
        self.advance_outgoing(sent, context);
        sent
    }

    /// The operation that a frame's body belongs to, if the link can send that where it lies. Its
    /// buffer must last until the peer's `Done`.
    fn zero_copy_source(&self, frame: &Outgoing) -> Option<usize> {
        let Body::Operation { id, len, .. } = frame.body else {
            return None;
        };
        let Operation { request, stage, .. } = &self.operations[id];
        (*stage != Stage::Leaving && self.zero_copy?.takes(&request.buffer, len)).then_some(id)
    }

    fn send_zero_copy(&mut self) -> Option<io::Result<usize>> {
        let frame = self.outgoing.front()?;
        let (id, skip) = (
            self.zero_copy_source(frame)?,
            frame.sent.checked_sub(HEADER)?,
        );
        let Body::Operation { offset, len, .. } = frame.body else {
            return None;
        };
        let operation = &mut self.operations[id];
        let run = operation.request.buffer.span_at(offset + skip);
        // SAFETY: the link's terms take the buffer. `on_done` has an operation wait until its sends
        // have ended, and the link is dropped before the operations of a connection that has failed.
        let result = unsafe { self.link.send_zero_copy(run.take(len - skip)) };
        self.zero_copy.take_if(|_| result.is_none());
        Some(result?.map(|(sent, number)| {
            operation.zero_copy_send = number;
            sent
        }))
    }

    fn send_frames(&mut self) -> io::Result<usize> {
        static ZEROS: [u8; 4096] = [0; 4096];
        let mut parts = [Span::default(); MAX_PARTS];
        let mut count = 0;
        for frame in self.outgoing.iter().take(FRAMES_AT_ONCE) {
            let skip = frame.sent.saturating_sub(HEADER);
            let left = frame.len() - HEADER - skip;
            let run = match &frame.body {
                Body::None => Span::default(),
                _ if self.zero_copy_source(frame).is_some() => Span::default(),
                Body::Operation { id, offset, .. } => {
                    self.operations[*id].request.buffer.span_at(offset + skip)
                }
                Body::Buffer(buffer) => buffer.span_at(skip),
                Body::Zeros(_) => ZEROS[..].into(),
            };
            parts[count] = frame.header.as_bytes()[frame.sent - skip..].into();
            parts[count + 1] = run.take(left);
            count += 2;
            if run.len() < left {
                break;
            }
        }
        self.link.send(&parts[..count])
    }

    fn advance_outgoing(&mut self, sent: usize, context: &mut Context<'_>) {
        let mut left = sent;
        while let Some(frame) = self.outgoing.front_mut() {
            let taken = left.min(frame.len() - frame.sent);
            frame.sent += taken;
            left -= taken;
            if frame.sent < frame.len() {
                break;
            }
            if let Some(Outgoing {
                body: Body::Operation { id, .. },
                ..
            }) = self.outgoing.pop_front()
            {
                self.operations[id].frames -= 1;
                if self.operations[id].stage == Stage::Leaving {
                    self.finish(id, None, context);
                }
            }
        }
    }
}
