//! One link's life: greeting, credit, signs of life and failure.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use slab::Slab;

use super::access::Grants;
use super::inbound::{Fetch, Reader};
use super::outbound::{Body, Operation, Outgoing};
use super::{Context, TICK};
use crate::provider::{Link, Watch};
use crate::queue::Receipt;
use crate::wire::{BYTE_CREDIT, Frame, Header, MAGIC, MESSAGE_CREDIT, VERSION};
use crate::{Address, Buffer, Fault, Peer};

/// Names a connection, and no later one in the same place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Id {
    pub index: usize,
    pub serial: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Credit {
    pub messages: u64,
    pub bytes: u64,
}

impl Credit {
    const FULL: Self = Self {
        messages: MESSAGE_CREDIT,
        bytes: BYTE_CREDIT,
    };

    pub fn spend(&mut self, bytes: u64) -> Option<()> {
        *self = Self {
            messages: self.messages.checked_sub(1)?,
            bytes: self.bytes.checked_sub(bytes)?,
        };
        Some(())
    }
}

pub struct Connection {
    pub id: Id,
    pub link: Box<dyn Link>,
    pub address: Option<Arc<Address>>,
    pub peer: Option<Peer>,
    /// Set once; the engine then drops the connection.
    pub fault: Option<Fault>,
    pub greeted: bool,
    /// The peer has said goodbye.
    pub parting: bool,
    pub readable: bool,

    pub operations: Slab<Operation>,
    /// Operations that wait for credit, a grant or their turn.
    pub backlog: VecDeque<usize>,
    pub outgoing: VecDeque<Outgoing>,
    /// Sending has failed. What has arrived is still read.
    pub is_mute: bool,
    pub reader: Reader,
    /// Matched offers whose bytes are on their way, by the sender's operation.
    pub fetches: HashMap<u32, Fetch>,
    pub grants: Grants,

    /// What we may send.
    pub credit: Credit,
    /// What the peer may send.
    pub allowance: Credit,
    /// What has been consumed here and not yet returned.
    pub owed: Credit,
    pub receipt: Receipt,

    pub heard: bool,
    silence: Duration,
    pinged: bool,
}

impl Connection {
    pub fn new(id: Id, link: Box<dyn Link>, greeting: &str) -> Self {
        let hello = Header {
            len: (greeting.len() as u64).into(),
            key: MAGIC.into(),
            offset: VERSION.into(),
            ..Header::new(Frame::Hello, 0)
        };
        Self {
            id,
            link,
            address: None,
            peer: None,
            fault: None,
            greeted: false,
            parting: false,
            readable: true,
            operations: Slab::new(),
            backlog: VecDeque::new(),
            outgoing: [Outgoing::new(
                hello,
                Body::Buffer(Buffer::copy_of(greeting.as_bytes())),
            )]
            .into(),
            is_mute: false,
            reader: Reader::default(),
            fetches: HashMap::new(),
            grants: Grants::default(),
            credit: Credit::FULL,
            allowance: Credit::FULL,
            owed: Credit::default(),
            receipt: Receipt::default(),
            heard: false,
            silence: Duration::ZERO,
            pinged: false,
        }
    }

    pub fn dialled(&mut self, address: Arc<Address>, peer: Peer) {
        self.address = Some(address);
        self.peer = Some(peer);
    }

    pub fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    pub fn fail_link(&mut self, error: &std::io::Error) {
        tracing::debug!(peer = ?self.address, %error, "link ended");
        self.fail(match error.kind() {
            std::io::ErrorKind::InvalidData => Fault::Protocol,
            std::io::ErrorKind::TimedOut => Fault::TimedOut,
            _ if self.greeted => Fault::PeerLost,
            _ => Fault::Unreachable,
        });
    }

    #[inline(never)]
    pub fn queue(&mut self, header: Header) {
        self.outgoing.push_back(Outgoing::new(header, Body::None));
    }

    #[inline]
    pub fn progress(&mut self, is_blind: bool, context: &mut Context<'_>) -> bool {
        let (mut moved, is_drained) = self.receive_at_once(context);
        if !is_drained
            && (std::mem::take(&mut self.readable)
                || is_blind
                || self.is_mute
                || !self.link.is_socket())
        {
            moved |= self.receive(context);
            // Bytes may be left in the link's own buffer, where polling does not see them.
            self.readable = moved;
        }
        if self.grants.has_work() {
            moved |= self.collect_transfers(context);
        }
        self.return_credit();
        if !(self.outgoing.is_empty() && self.backlog.is_empty()) {
            moved |= self.transmit(context);
        }
        moved
    }

    #[inline(always)]
    pub fn return_credit(&mut self) {
        if self.receipt.load(Ordering::Relaxed) != 0 {
            self.owed.messages += self.receipt.swap(0, Ordering::Relaxed);
        }
        // In batches, unless the peer is running out.
        let is_short = self.allowance.messages < MESSAGE_CREDIT / 4 && self.owed.messages != 0;
        if is_short
            || self.owed.messages >= MESSAGE_CREDIT / 4
            || self.owed.bytes >= BYTE_CREDIT / 4
        {
            let Credit { messages, bytes } = std::mem::take(&mut self.owed);
            self.allowance.messages += messages;
            self.allowance.bytes += bytes;
            self.queue(Header {
                len: bytes.into(),
                data: messages.into(),
                ..Header::new(Frame::Credit, 0)
            });
        }
    }

    /// Whether the peer owes us something.
    fn is_waiting(&self) -> bool {
        !(self.greeted
            && self.operations.is_empty()
            && self.fetches.is_empty()
            && self.outgoing.is_empty()
            && self.reader.is_between_frames())
    }

    #[inline(never)]
    pub fn tick(&mut self, elapsed: Duration, context: &mut Context<'_>) {
        let heard = std::mem::take(&mut self.heard);
        self.pinged &= !heard;
        let is_expected = || self.peer.is_some_and(|peer| context.mailbox.expects(peer));
        // A stranger that never finishes its greeting gets no more time for dribbling it.
        if self.address.is_some() && (heard || !(self.is_waiting() || is_expected())) {
            self.silence = Duration::ZERO;
            return;
        }
        self.silence += elapsed;
        let timeout = context.shared.options.peer_timeout;
        let is_alive = self.link.is_alive().filter(|_| self.address.is_some());
        if !is_alive.unwrap_or(self.silence < timeout) {
            self.fail(Fault::TimedOut);
        } else if is_alive.is_none() && self.silence >= timeout / 4 && !self.pinged {
            self.pinged = true;
            self.queue(Header::new(Frame::Ping, 0));
            self.transmit(context);
        }
    }

    pub fn arm(&mut self, watch: &mut Watch) {
        for descriptor in [self.link.descriptor(), self.link.lifeline()]
            .into_iter()
            .flatten()
        {
            watch.read(descriptor);
        }
        self.link.arm(!self.outgoing.is_empty(), watch);
        watch.at_most(if self.is_waiting() { TICK } else { TICK * 5 });
    }

    /// Drops what has not begun, unless it was injected, and tells the peer that we are leaving.
    pub fn say_goodbye(&mut self, context: &mut Context<'_>) {
        for id in std::mem::take(&mut self.backlog) {
            match self.operations[id].request.injected {
                true => self.backlog.push_back(id),
                false => self.finish(id, Some(Fault::Cancelled), context),
            }
        }
        self.queue(Header::new(Frame::Goodbye, 0));
        self.transmit(context);
    }

    pub fn is_flushed(&mut self) -> bool {
        let is_promised =
            |(_, operation): (_, &Operation)| operation.request.injected && !operation.has_left();
        self.parting
            || (self.outgoing.is_empty()
                && !self.operations.iter().any(is_promised)
                && self.link.is_flushed())
    }

    /// The peer, if it went without saying goodbye.
    pub fn lost_peer(&self) -> Option<(Peer, Fault)> {
        self.peer.zip(self.fault).filter(|_| !self.parting)
    }

    pub fn abandon(mut self, context: &mut Context<'_>) {
        let fault = self.fault.unwrap_or(Fault::Cancelled);
        if fault == Fault::Protocol {
            context.shared.counters.protocol_errors += 1;
            tracing::warn!(peer = ?self.address, "dropped a link: {fault}");
        }
        if !self.link.direct().is_none_or(|direct| direct.revoke(None)) {
            // The peer is stopped inside a copy, so what it can reach must never be reused.
            let sent = self
                .operations
                .iter()
                .map(|(_, operation)| operation.request.buffer.clone());
            let posted = self.fetches.values().map(|fetch| fetch.slot.buffer.clone());
            sent.chain(posted).for_each(std::mem::forget);
            std::mem::forget(std::mem::take(&mut self.grants));
        }
        let Self {
            link,
            operations,
            fetches,
            reader,
            peer,
            ..
        } = self;
        drop(link);
        let mut operations: Vec<_> = operations
            .into_iter()
            .map(|(_, operation)| operation)
            .collect();
        operations.sort_by_key(|operation| operation.order);
        for operation in operations {
            context
                .mailbox
                .end(&operation.request, peer, Some(fault), context.shared);
        }
        let fetches = fetches
            .into_values()
            .map(|fetch| (fetch.slot, fetch.envelope));
        for (slot, envelope) in fetches.chain(reader.into_slot()) {
            context
                .mailbox
                .complete(slot, &envelope, Some(fault), None, context.shared);
        }
    }
}
