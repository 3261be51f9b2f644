//! Messages whose bytes stay with the sender until they have matched.

use std::collections::hash_map::Entry;

use super::connection::{Connection, Context};
use super::incoming::{Rendezvous, SHARED_COPY_FROM};
use super::matching::{Payload, Unexpected};
use super::outgoing::Stage;
use crate::buffer::Buffer;
use crate::error::Fault;
use crate::provider::{Mechanism, Started, Transfer, Window};
use crate::wire::{Frame, Header, PLACED};

/// The receiver's side.
impl Connection {
    /// Gets the bytes of the send `id`, which are at the sender's `address`. Where each side can
    /// reach the other's memory, each copies half.
    pub fn start_rendezvous(
        &mut self,
        id: u32,
        address: u64,
        matched: Rendezvous,
        context: &mut Context<'_>,
    ) {
        if self.rendezvous.contains_key(&id) {
            self.fail(Fault::Protocol);
            let Rendezvous {
                receive, envelope, ..
            } = matched;
            return context.accounts.end_receive(
                receive,
                &envelope,
                Some(Fault::Protocol),
                None,
                context.shared,
            );
        }
        let (buffer, len) = (matched.receive.buffer.clone(), matched.missing);
        let is_near = buffer.is_contiguous() && self.reaches_any_memory();
        let own_share = match len {
            _ if !is_near || address == 0 => 0,
            0..SHARED_COPY_FROM => len,
            _ => len / 2,
        };
        let target = if is_near {
            buffer.start().addr() as u64
        } else {
            0
        };
        let clear_to_send = |offset: usize, len: usize| Header {
            offset: (offset as u64).into(),
            len: (len as u64).into(),
            address: target.into(),
            ..Header::new(Frame::ClearToSend, id)
        };
        self.rendezvous.insert(id, matched);
        if own_share < len {
            self.queue(clear_to_send(own_share, len - own_share));
            self.flush(context);
        }
        if own_share == 0 || self.copy(false, &buffer.part(0, own_share), address, 0, context) {
            self.on_data(id, own_share, context);
        } else {
            self.queue(clear_to_send(0, own_share));
        }
    }

    /// Fetches a message that has not matched, so that its send ends. False if that is not possible.
    pub fn fetch_unexpected(
        &mut self,
        message: &mut Unexpected,
        context: &mut Context<'_>,
    ) -> bool {
        let Payload::Rendezvous { address } = message.payload else {
            return false;
        };
        let mut bytes = vec![0; message.envelope.len].into_boxed_slice();
        // SAFETY: nothing else uses the bytes until the copy has ended.
        let local = unsafe { Buffer::from_raw(bytes.as_mut_ptr(), bytes.len()) };
        let is_fetched = self.copy(false, &local, address, 0, context);
        if is_fetched {
            message.payload = Payload::Eager {
                bytes,
                confirms_delivery: false,
            };
            self.queue(Header::new(Frame::Done, message.id));
        }
        is_fetched
    }

    /// `len` more bytes of the send `id` are in place.
    pub fn on_data(&mut self, id: u32, len: usize, context: &mut Context<'_>) {
        let Entry::Occupied(mut matched) = self.rendezvous.entry(id) else {
            return;
        };
        matched.get_mut().missing -= len;
        if matched.get().missing == 0 {
            let Rendezvous {
                receive, envelope, ..
            } = matched.remove();
            self.queue(Header::new(Frame::Done, id));
            self.end_receive(receive, &envelope, context);
        }
    }
}

/// The sender's side.
impl Connection {
    /// `None` means a malformed frame.
    pub fn on_clear_to_send(&mut self, header: &Header, context: &mut Context<'_>) -> Option<()> {
        let (id, offset, len) = (
            header.id.get() as usize,
            header.offset.get(),
            header.len.get() as usize,
        );
        let operation = self
            .operations
            .get(id)
            .filter(|operation| operation.stage == Stage::Rendezvous)?;
        let buffer = &operation.request.buffer;
        if offset > buffer.len().checked_sub(len)? as u64 {
            return None;
        }
        let local = buffer.clone().part(offset as usize, len);
        let data = Header {
            offset: header.offset,
            len: header.len,
            ..Header::new(Frame::Data, id as u32)
        };
        match self.copy(true, &local, header.address.get(), offset, context) {
            true => self.queue(Header {
                flags: PLACED,
                ..data
            }),
            false => self.queue_part(data, id, offset as usize, len),
        }
        Some(())
    }

    pub fn reaches_any_memory(&mut self) -> bool {
        (self.link.direct()).is_some_and(|direct| direct.reaches_any_memory())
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
        let is_possible = address != 0 && local.is_contiguous() && self.reaches_any_memory();
        let direct = self.link.direct().filter(|_| is_possible);
        direct.is_some_and(|direct| {
            matches!(
                direct.start(transfer, &mut context.shared.counters),
                Ok(Started::Done)
            )
        })
    }
}
