//! An endpoint's accounts with its queues and counters: which operations may begin, and what is
//! reported when they end.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::matching::PostedReceive;
use super::queue::ReadCount;
use super::request::{Action, Request};
use super::shared::{Limit, Shared, coarse_now};
use crate::address::Peer;
use crate::completion::{Completion, Envelope, Kind};
use crate::error::{Error, Fault, Result};
use crate::operation::Transmit;

/// A queue of fixed size is often full for a moment. It is reported when that has lasted so long.
const REPORT_FULL_AFTER: Duration = Duration::from_secs(2);

/// The operations that a [`Counter`](crate::Counter) can count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Counted {
    /// Sends.
    Sends,
    /// Receives.
    Receives,
    /// Writes, and atomics that fetch nothing.
    Writes,
    /// Reads, and atomics that fetch.
    Reads,
    /// Peers' operations of the kind of [`Writes`](Self::Writes).
    RemoteWrites,
    /// Peers' operations of the kind of [`Reads`](Self::Reads).
    RemoteReads,
}

/// The domain's objects that an endpoint is bound to, by their indices, and its depths.
pub struct Bindings {
    pub vector: usize,
    pub transmit_queue: usize,
    pub receive_queue: usize,
    /// In the order of [`Counted`].
    pub counters: [Option<usize>; 6],
    pub max_transmits: usize,
    pub max_receives: usize,
}

pub struct Accounts {
    pub bound: Bindings,
    transmits: usize,
    receives: usize,
    injected_bytes: usize,
    /// How many transmit operations there have been.
    pub posts: u64,
    /// Operations end without completions.
    pub closing: bool,
    /// The first and the last of the refusals in a row, for transmits and for receives.
    refusals: [Option<(Duration, Duration)>; 2],
}

impl Accounts {
    pub fn new(bound: Bindings) -> Self {
        Self {
            bound,
            transmits: 0,
            receives: 0,
            injected_bytes: 0,
            posts: 0,
            closing: false,
            refusals: [None; 2],
        }
    }

    #[inline]
    pub fn counter(&self, counted: Counted) -> Option<usize> {
        self.bound.counters[counted as usize]
    }

    #[inline]
    pub fn admit_transmit(&mut self, request: &Request, shared: &mut Shared) -> Result<()> {
        let queue = &shared.queues[self.bound.transmit_queue];
        let most_bytes = shared.options.max_buffered_bytes;
        let (limit, value) = if self.transmits >= self.bound.max_transmits {
            (Limit::Transmits, self.bound.max_transmits)
        } else if !queue.has_room(request.how.silent) {
            (Limit::Completions, queue.limit)
        } else if self.injected_bytes + request.copied_len() > most_bytes {
            (Limit::InjectedBytes, most_bytes)
        } else {
            self.refusals[0] = None;
            return Ok(());
        };
        // MPI_Send injects, and may wait for its receiver for as long as that takes.
        Err(self.refuse(0, limit, value, request.injected, shared))
    }

    #[inline(always)]
    pub fn begin_receive(&mut self, silent: bool, shared: &mut Shared) -> Result<()> {
        let queue = &mut shared.queues[self.bound.receive_queue];
        let (limit, value) = if self.receives >= self.bound.max_receives {
            (Limit::Receives, self.bound.max_receives)
        } else if !queue.has_room(silent) {
            (Limit::Completions, queue.limit)
        } else {
            if !silent {
                queue.reserve();
            }
            self.receives += 1;
            self.refusals[1] = None;
            return Ok(());
        };
        Err(self.refuse(1, limit, value, false, shared))
    }

    /// Programs retry after [`Error::Again`] without end. So where queues grow, a limit that
    /// nothing relieves becomes an error, unless the operation `may_wait`.
    #[cold]
    fn refuse(
        &mut self,
        direction: usize,
        limit: Limit,
        value: usize,
        may_wait: bool,
        shared: &mut Shared,
    ) -> Error {
        let (now, grows) = (coarse_now(), shared.options.cq_overcommit);
        let earlier = self.refusals[direction].filter(|&(_, last)| now - last < REPORT_FULL_AFTER);
        let first = earlier.map_or(now, |(first, _)| first);
        self.refusals[direction] = Some((first, now));
        let waited = now - first;
        let describe = || {
            let what = match limit {
                Limit::Transmits => "unfinished transmits",
                Limit::Receives => "posted receives",
                Limit::InjectedBytes => "bytes of injected messages that have not left",
                _ => "unread and reserved completions",
            };
            let remedy = match limit {
                Limit::InjectedBytes => "FI_XLIO_MAX_BUFFERED_BYTES raises it",
                _ if grows => "FI_XLIO_MAX_OPERATIONS raises it",
                _ => "FI_XLIO_CQ_OVERCOMMIT=1 lets queues grow",
            };
            format!("an endpoint has reached its limit of {value} {what}; {remedy}")
        };
        if grows || waited >= REPORT_FULL_AFTER {
            shared.report(limit, describe);
        }
        match grows && !may_wait && waited >= shared.options.peer_timeout {
            true => Error::Limit(describe()),
            false => Error::Again,
        }
    }

    #[inline]
    pub fn begin_transmit(&mut self, request: &Request, shared: &mut Shared) {
        self.transmits += 1;
        self.posts += 1;
        self.injected_bytes += request.copied_len();
        if !request.how.silent {
            shared.queues[self.bound.transmit_queue].reserve();
        }
    }

    pub fn end_transmit(
        &mut self,
        request: &Request,
        peer: Option<Peer>,
        fault: Option<Fault>,
        shared: &mut Shared,
    ) {
        self.transmits -= 1;
        self.injected_bytes -= request.copied_len();
        if !request.how.silent {
            shared.queues[self.bound.transmit_queue].release();
        }
        let (kind, len) = match request.action {
            Action::Send => (Kind::Send, request.buffer.len()),
            Action::Write(_) => (Kind::Write, request.buffer.len()),
            Action::Read(_) => (Kind::Read, request.buffer.len()),
            Action::Atomic(_, atomic) if atomic.fetches => (Kind::FetchAtomic, atomic.len.into()),
            Action::Atomic(_, atomic) => (Kind::Atomic, atomic.len.into()),
        };
        if !self.closing {
            self.report_transmit(kind, len, &request.how, peer, fault, shared);
        }
    }

    #[inline(always)]
    pub fn report_transmit(
        &self,
        kind: Kind,
        len: usize,
        how: &Transmit,
        peer: Option<Peer>,
        fault: Option<Fault>,
        shared: &mut Shared,
    ) {
        let counted = match kind {
            Kind::Send => Counted::Sends,
            Kind::Write | Kind::Atomic => Counted::Writes,
            _ => Counted::Reads,
        };
        shared.count(self.counter(counted), fault.is_none());
        if !how.silent || fault.is_some() {
            let completion = Completion {
                fault,
                len: if fault.is_none() { len } else { 0 },
                tag: how.tag,
                peer,
                ..Completion::new(kind, how.context)
            };
            shared.queues[self.bound.transmit_queue].push(completion, None);
        }
    }

    /// What `end_receive` does for a receive that is reported and took its message whole.
    #[inline(always)]
    pub fn end_plain_receive(
        &mut self,
        context: u64,
        address: usize,
        envelope: &Envelope,
        shared: &mut Shared,
    ) {
        let Envelope {
            len,
            tag,
            data,
            peer,
        } = *envelope;
        let queue = &mut shared.queues[self.bound.receive_queue];
        queue.release();
        queue.push(
            Completion {
                len,
                tag,
                data,
                peer,
                address,
                ..Completion::new(Kind::Receive, context)
            },
            None,
        );
        self.receives -= 1;
        shared.count(self.counter(Counted::Receives), true);
    }

    /// `read_count` counts the completion when it has been read, or at once if there is none.
    pub fn end_receive(
        &mut self,
        receive: PostedReceive,
        envelope: &Envelope,
        fault: Option<Fault>,
        read_count: Option<ReadCount>,
        shared: &mut Shared,
    ) {
        let queue = &mut shared.queues[self.bound.receive_queue];
        let is_piece = receive.is_piece();
        let is_last = (receive.pieces).is_none_or(|pieces| Arc::into_inner(pieces).is_some());
        if is_last {
            self.receives -= 1;
            if !receive.which.silent {
                queue.release();
            }
        }
        let fitted = envelope.len.min(receive.buffer.len());
        let completion = Completion {
            len: if fault.is_none() { fitted } else { 0 },
            fault: fault.or((fitted < envelope.len).then_some(Fault::Truncated)),
            overflow: envelope.len - fitted,
            offset: receive.offset,
            tag: envelope.tag,
            data: envelope.data,
            peer: envelope.peer,
            released: is_piece && is_last,
            address: receive.buffer.start().addr(),
            ..Completion::new(Kind::Receive, receive.which.context)
        };
        let (succeeded, is_reported) = (
            completion.fault.is_none(),
            !receive.discards && !self.closing,
        );
        if is_reported && (!receive.which.silent || !succeeded || completion.released) {
            queue.push(completion, read_count);
        } else if let Some(read_count) = read_count {
            read_count.fetch_add(1, Ordering::Relaxed);
        }
        if is_reported {
            shared.count(self.counter(Counted::Receives), succeeded);
        }
    }

    /// Ends receives that no message has matched.
    pub fn fail_receives(
        &mut self,
        receives: impl IntoIterator<Item = PostedReceive>,
        fault: Fault,
        shared: &mut Shared,
    ) {
        for receive in receives {
            let envelope = Envelope {
                len: 0,
                tag: receive.which.tag,
                data: None,
                peer: receive.which.from,
            };
            self.end_receive(receive, &envelope, Some(fault), None, shared);
        }
    }
}
