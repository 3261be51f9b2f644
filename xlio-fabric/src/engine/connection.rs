//! One link's life: `Hello`, credit, signs of life and failure.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::accounts::Accounts;
use super::credit::{Credit, InjectThrottle, ReceiveWindow, STALL};
use super::grants::Grants;
use super::incoming::{Reader, Rendezvous};
use super::matching::{ConnectionId, Matcher};
use super::outgoing::{Body, Operation, Outgoing};
use super::shared::{Limit, Shared, coarse_now};
use crate::address::{Address, Peer};
use crate::buffer::Buffer;
use crate::error::Fault;
use crate::provider::{Link, Watch};
use crate::wire::{Frame, Header, MAGIC, VERSION};

/// How often silence is measured.
pub const TICK: Duration = Duration::from_millis(100);

/// What a connection works on besides itself.
pub struct Context<'a> {
    pub shared: &'a mut Shared,
    pub matcher: &'a mut Matcher,
    pub accounts: &'a mut Accounts,
}

pub struct Connection {
    pub id: ConnectionId,
    pub link: Box<dyn Link>,
    pub address: Option<Arc<Address>>,
    pub peer: Option<Peer>,
    /// Set once; the engine then drops the connection.
    pub fault: Option<Fault>,
    pub has_hello: bool,
    /// The peer has said goodbye.
    pub peer_is_closing: bool,
    pub readable: bool,

    pub operations: Slab<Operation>,
    /// Operations that wait for credit, a grant or their turn.
    pub backlog: VecDeque<usize>,
    pub outgoing: VecDeque<Outgoing>,
    /// Sending has failed. What has arrived is still read.
    pub send_failed: bool,
    pub reader: Reader,
    /// Matched messages whose bytes are on their way, by the sender's operation.
    pub rendezvous: HashMap<u32, Rendezvous>,
    pub grants: Grants,

    /// What we may send.
    pub credit: Credit,
    pub window: ReceiveWindow,
    pub throttle: InjectThrottle,

    pub heard: bool,
    silence: Duration,
    pinged: bool,
}

impl Connection {
    pub fn new(id: ConnectionId, link: Box<dyn Link>, own_address: &str) -> Self {
        let hello = Header {
            len: (own_address.len() as u64).into(),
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
            has_hello: false,
            peer_is_closing: false,
            readable: true,
            operations: Slab::new(),
            backlog: VecDeque::new(),
            outgoing: [Outgoing::new(
                hello,
                Body::Buffer(Buffer::owning(own_address.into())),
            )]
            .into(),
            send_failed: false,
            reader: Reader::default(),
            rendezvous: HashMap::new(),
            grants: Grants::default(),
            credit: Credit::FULL,
            window: ReceiveWindow::new(),
            throttle: InjectThrottle::new(),
            heard: false,
            silence: Duration::ZERO,
            pinged: false,
        }
    }

    pub fn set_peer(&mut self, address: Arc<Address>, peer: Peer) {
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
            _ if self.has_hello => Fault::PeerLost,
            _ => Fault::Unreachable,
        });
    }

    #[inline(never)]
    pub fn queue(&mut self, header: Header) {
        self.outgoing.push_back(Outgoing::new(header, Body::None));
    }

    #[inline]
    pub fn progress(&mut self, reads_all: bool, context: &mut Context<'_>) -> bool {
        let (mut moved, is_drained) = self.receive_at_once(context);
        if !is_drained
            && (std::mem::take(&mut self.readable)
                || reads_all
                || self.send_failed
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
        if self.window.is_short() && context.shared.options.cq_overcommit {
            self.advance_credit(context);
        }
        if !(self.outgoing.is_empty() && self.backlog.is_empty()) {
            moved |= self.transmit(context);
        }
        moved
    }

    #[inline(always)]
    pub fn return_credit(&mut self) {
        if let Some(credit) = self.window.take_due() {
            self.queue_credit(credit);
        }
    }

    #[inline(never)]
    fn advance_credit(&mut self, context: &mut Context<'_>) {
        let shared = &mut *context.shared;
        let most = shared.options.max_buffered_bytes;
        if !(self.window.is_stalled(coarse_now())
            && shared.queues[context.accounts.bound.receive_queue].has_room(false))
        {
            return;
        }
        if shared.counters.unexpected_bytes < most as u64 {
            let credit = self.window.advance();
            return self.queue_credit(credit);
        }
        shared.report(Limit::UnexpectedBytes, || {
            format!("unexpected messages have reached their limit of {most} bytes, so their senders have to wait; FI_XLIO_MAX_BUFFERED_BYTES raises it")
        });
    }

    fn queue_credit(&mut self, credit: Credit) {
        self.queue(Header {
            len: credit.bytes.into(),
            data: credit.messages.into(),
            ..Header::new(Frame::Credit, 0)
        });
    }

    /// Whether the peer owes us something.
    fn is_waiting(&self) -> bool {
        !(self.has_hello
            && self.operations.is_empty()
            && self.rendezvous.is_empty()
            && self.outgoing.is_empty()
            && self.reader.is_between_frames())
    }

    #[inline(never)]
    pub fn tick(&mut self, elapsed: Duration, context: &mut Context<'_>) {
        let heard = std::mem::take(&mut self.heard);
        self.pinged &= !heard;
        let is_expected = || self.peer.is_some_and(|peer| context.matcher.expects(peer));
        // A stranger that never finishes its `Hello` gets no more time for dribbling it.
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

    pub fn arm(&mut self, shared: &Shared, watch: &mut Watch) {
        let Shared {
            options, counters, ..
        } = shared;
        if self.window.is_short()
            && options.cq_overcommit
            && counters.unexpected_bytes < options.max_buffered_bytes as u64
        {
            watch.at_most(STALL);
        }
        for descriptor in [self.link.descriptor(), self.link.exit_descriptor()]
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
        self.peer_is_closing
            || (self.outgoing.is_empty()
                && !self.operations.iter().any(is_promised)
                && self.link.is_flushed())
    }

    /// The peer, if it went without saying goodbye.
    pub fn lost_peer(&self) -> Option<(Peer, Fault)> {
        self.peer.zip(self.fault).filter(|_| !self.peer_is_closing)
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
            let posted = self
                .rendezvous
                .values()
                .map(|matched| matched.receive.buffer.clone());
            sent.chain(posted).for_each(std::mem::forget);
            std::mem::forget(std::mem::take(&mut self.grants));
        }
        let Self {
            link,
            operations,
            rendezvous,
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
                .accounts
                .end_transmit(&operation.request, peer, Some(fault), context.shared);
        }
        let rendezvous = rendezvous
            .into_values()
            .map(|matched| (matched.receive, matched.envelope));
        for (receive, envelope) in rendezvous.chain(reader.into_receive()) {
            context
                .accounts
                .end_receive(receive, &envelope, Some(fault), None, context.shared);
        }
    }
}
