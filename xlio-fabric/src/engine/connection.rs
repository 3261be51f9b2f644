//! One link's life: `Hello`, credit, signs of life and failure.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;

use super::accounts::Accounts;
use super::credit::{Credit, InjectThrottle, ReceiveWindow, STALL};
use super::grants::Grants;
use super::incoming::{Reader, Rendezvous, SHARED_COPY_FROM};
use super::matching::{ConnectionId, Matcher};
use super::outgoing::{Body, Operation, Outgoing};
use super::shared::{Limit, Shared, coarse_now};
use crate::address::{Address, Peer};
use crate::buffer::Buffer;
use crate::error::Fault;
use crate::options::Options;
use crate::provider::{Link, Traffic, Watch, ZeroCopy};
use crate::wire::{ADVANCES, Frame, Header, MAGIC, MAX_EAGER, VERSION};

/// How often silence is measured.
pub const TICK: Duration = Duration::from_millis(100);
/// A frame with this much data is worth a look at the link's path before the next tick.
const LARGE_FRAME: usize = 32 << 10;

/// What a connection works on besides itself.
pub struct Context<'a> {
    pub shared: &'a mut Shared,
    pub matcher: &'a mut Matcher,
    pub accounts: &'a mut Accounts,
}

/// An engine's [`Context`]. Unlike a method, this leaves its connections free to be borrowed.
macro_rules! context {
    ($engine:ident, $shared:ident) => {
        $crate::engine::connection::Context {
            shared: $shared,
            matcher: &mut $engine.matcher,
            accounts: &mut $engine.accounts,
        }
    };
}
pub(super) use context;

/// What the peer's `Hello` said.
#[derive(Clone, Copy)]
pub struct Remote {
    /// Its name for this connection.
    pub id: ConnectionId,
    pub nonce: u64,
}

pub struct Connection {
    pub id: ConnectionId,
    pub link: Box<dyn Link>,
    pub address: Option<Arc<Address>>,
    pub peer: Option<Peer>,
    /// Set once; the engine then drops the connection.
    pub fault: Option<Fault>,
    /// We opened it.
    pub is_active: bool,
    pub remote: Option<Remote>,
    /// One end has moved to another link.
    pub is_retired: bool,
    /// Nothing is read until this connection has ended.
    pub paused_for: Option<ConnectionId>,
    /// The longest message whose send ends before it has matched.
    pub eager_limit: usize,
    /// The longest of those that go in a frame even if the peer could fetch them.
    pub inline_limit: usize,
    /// Sends since progress was last made.
    pub burst: usize,
    /// Whole frames of a burst, which leave together.
    pub batch: Vec<u8>,
    pub batch_limit: usize,
    /// What the link sends without a copy, until it has refused to.
    pub zero_copy: Option<ZeroCopy>,
    /// Operations that end, in this way, once their zero-copy sends have.
    pub releasing: VecDeque<(usize, Option<Fault>)>,
    /// The peer has said goodbye.
    pub peer_is_closing: bool,
    pub readable: bool,
    pub traffic: Traffic,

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
    /// Byte credit is worth waiting for. Until its `Hello`, the peer is taken to be set up as we are.
    pub peer_advances: bool,
    pub window: ReceiveWindow,
    pub throttle: InjectThrottle,

    pub heard: bool,
    silence: Duration,
    pinged: bool,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        mut link: Box<dyn Link>,
        own_address: &str,
        nonce: u64,
        options: &Options,
    ) -> Self {
        // A program that wants its queues fixed also gets less buffered for it.
        let most = if options.cq_overcommit {
            MAX_EAGER
        } else {
            MAX_EAGER / 4
        };
        let (eager_limit, batch_limit) = (link.eager_limit().min(most), link.batch_limit());
        // Fetching needs the receiver's progress, which only a thread makes certain.
        let inline_limit = match options.progress_thread && link.direct().is_some() {
            true => eager_limit.min(SHARED_COPY_FROM),
            false => eager_limit,
        };
        let hello = Header {
            flags: if options.cq_overcommit { ADVANCES } else { 0 },
            len: (own_address.len() as u64).into(),
            key: MAGIC.into(),
            offset: VERSION.into(),
            data: id.pack().into(),
            address: nonce.into(),
            ..Header::new(Frame::Hello, 0)
        };
        Self {
            id,
            zero_copy: link.zero_copy(),
            link,
            address: None,
            peer: None,
            fault: None,
            is_active: false,
            remote: None,
            is_retired: false,
            paused_for: None,
            eager_limit,
            inline_limit,
            burst: 0,
            batch: Vec::new(),
            batch_limit,
            releasing: VecDeque::new(),
            peer_is_closing: false,
            readable: true,
            traffic: Traffic::default(),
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
            peer_advances: options.cq_overcommit,
            window: ReceiveWindow::new(options.cq_overcommit),
            throttle: InjectThrottle::new(),
            heard: false,
            silence: Duration::ZERO,
            pinged: false,
        }
    }

    /// We have opened it to this peer.
    pub fn set_peer(&mut self, address: Arc<Address>, peer: Peer) {
        self.address = Some(address);
        self.peer = Some(peer);
        self.is_active = true;
    }

    /// Whether nothing new should be sent on it.
    #[inline]
    pub fn is_ending(&self) -> bool {
        self.peer_is_closing || self.is_retired || self.fault.is_some()
    }

    pub fn fail(&mut self, fault: Fault) {
        self.fault.get_or_insert(fault);
    }

    pub fn fail_link(&mut self, error: &std::io::Error) {
        tracing::debug!(peer = ?self.address, %error, "link ended");
        self.fail(match error.kind() {
            std::io::ErrorKind::InvalidData => Fault::Protocol,
            std::io::ErrorKind::TimedOut => Fault::TimedOut,
            _ if self.remote.is_some() => Fault::PeerLost,
            _ => Fault::Unreachable,
        });
    }

    #[inline(never)]
    pub fn queue(&mut self, header: Header) {
        self.outgoing.push_back(Outgoing::new(header, Body::None));
    }

    /// Counts a frame's data before it is sent or received, so that it can take a better path.
    #[inline]
    pub fn count_data(&mut self, len: usize) {
        self.traffic.count(len);
        if len >= LARGE_FRAME {
            self.follow_traffic();
        }
    }

    /// Says whether the link has changed its path.
    #[inline(never)]
    pub fn follow_traffic(&mut self) -> bool {
        let has_moved = self.link.follow_traffic(self.traffic);
        if has_moved {
            (self.zero_copy, self.readable) = (self.link.zero_copy(), true);
        }
        has_moved
    }

    /// Says whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self, reads_all: bool, context: &mut Context<'_>) -> bool {
        let (moved, is_drained) = self.receive_at_once(context);
        self.burst = 0;
        // A link that can be peeked at has no zero-copy sends.
        let is_done = is_drained
            && self.batch.is_empty()
            && self.outgoing.is_empty()
            && self.backlog.is_empty()
            && !self.grants.has_work()
            && !self.window.needs_attention();
        moved | (!is_done && self.progress_in_full(is_drained, reads_all, context))
    }

    #[inline(never)]
    fn progress_in_full(
        &mut self,
        is_drained: bool,
        reads_all: bool,
        context: &mut Context<'_>,
    ) -> bool {
        self.send_batch();
        let mut moved = false;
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
        while let Some(&(id, fault)) = self.releasing.front()
            && self.operations[id].zero_copy_send <= self.link.zero_copy_sends_ended()
        {
            self.releasing.pop_front();
            self.finish(id, fault, context);
            moved = true;
        }
        if self.grants.has_work() {
            moved |= self.collect_transfers(context);
        }
        self.return_credit();
        if context.shared.options.cq_overcommit
            && (self.window.is_short() || !self.window.advances)
            && !self.is_retired
        {
            self.advance_credit(context);
        }
        if !(self.outgoing.is_empty() && self.backlog.is_empty()) {
            moved |= self.transmit(context);
        }
        moved
    }

    #[inline(always)]
    pub fn return_credit(&mut self) {
        if let Some(credit) = self.window.take_due().filter(|_| !self.is_retired) {
            self.queue_credit(credit);
        }
    }

    #[inline(never)]
    fn advance_credit(&mut self, context: &mut Context<'_>) {
        let shared = &mut *context.shared;
        let most = shared.options.max_buffered_bytes;
        let has_room = shared.counters.unexpected_bytes < most as u64;
        if has_room && !self.window.advances {
            self.window.advances = true;
            self.queue_credit(Credit::default());
        }
        if !(self.window.is_short()
            && self.window.is_stalled(coarse_now())
            && shared.queues[context.accounts.bound.receive_queue].has_room(false))
        {
            return;
        }
        if has_room {
            let credit = self.window.advance();
            return self.queue_credit(credit);
        }
        // With the message credit that it has left, the peer can still announce what we wait for.
        if std::mem::take(&mut self.window.advances) {
            self.queue_credit(Credit::default());
        }
        shared.report(Limit::UnexpectedBytes, || {
            format!("unexpected messages have reached their limit of {most} bytes, so their senders have to wait; FI_XLIO_MAX_BUFFERED_BYTES raises it")
        });
    }

    fn queue_credit(&mut self, credit: Credit) {
        self.queue(Header {
            flags: if self.window.advances { ADVANCES } else { 0 },
            len: credit.bytes.into(),
            data: credit.messages.into(),
            ..Header::new(Frame::Credit, 0)
        });
    }

    /// Whether the peer owes us something.
    fn is_waiting(&self) -> bool {
        !(self.remote.is_some()
            && self.operations.is_empty()
            && self.rendezvous.is_empty()
            && self.outgoing.is_empty()
            && self.paused_for.is_none()
            && self.reader.is_between_frames())
    }

    #[inline(never)]
    pub fn tick(&mut self, elapsed: Duration, context: &mut Context<'_>) {
        let heard = std::mem::take(&mut self.heard);
        self.pinged &= !heard;
        let is_expected = || {
            context.accounts.closing || self.peer.is_some_and(|peer| context.matcher.expects(peer))
        };
        // A peer that has not finished its `Hello` gains no time by sending it slowly.
        if self.address.is_some() && (heard || !(self.is_waiting() || is_expected())) {
            self.silence = Duration::ZERO;
            return;
        }
        self.silence += elapsed;
        let timeout = context.shared.options.peer_timeout;
        let is_alive = self
            .link
            .is_alive()
            .filter(|_| self.address.is_some() && self.paused_for.is_none());
        if !is_alive.unwrap_or(self.silence < timeout) {
            self.fail(Fault::TimedOut);
        } else if is_alive.is_none() && self.silence >= timeout / 4 && !self.pinged {
            self.pinged = true;
            self.queue(Header::new(Frame::Ping, 0));
            self.transmit(context);
        }
    }

    pub fn arm(&mut self, watch: &mut Watch) {
        if self.window.is_short() && self.window.advances {
            watch.at_most(STALL);
        }
        if self.paused_for.is_some() {
            return watch.at_most(TICK);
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
        self.peer_is_closing
            || (self.outgoing.is_empty() && self.owed() == 0 && self.link.is_flushed())
    }

    fn owed(&self) -> usize {
        let operations = self.operations.iter();
        operations
            .filter(|(_, operation)| operation.is_owed())
            .count()
    }

    /// Whether closing now could lose what the program takes as sent.
    pub fn holds_completed_sends(&mut self) -> bool {
        !self.is_flushed() && (self.operations.is_empty() || self.owed() != 0)
    }

    /// The peer, if it went without saying goodbye.
    pub fn lost_peer(&self) -> Option<(Peer, Fault)> {
        self.peer
            .zip(self.fault)
            .filter(|_| !self.peer_is_closing && !self.is_retired)
    }

    pub fn abandon(mut self, context: &mut Context<'_>) {
        let fault = self.fault.unwrap_or(Fault::Cancelled);
        if fault == Fault::Protocol {
            context.shared.counters.protocol_errors += 1;
            tracing::warn!(peer = ?self.address, "dropped a link: {fault}");
        }
        if let owed @ 1.. = self.owed() {
            tracing::warn!(peer = ?self.address, "dropped {owed} injected operations that the peer had not taken: {fault}");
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
