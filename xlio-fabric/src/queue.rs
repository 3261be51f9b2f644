//! Completion queues, and waiting on them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use crate::domain::Inner;
use crate::error::{Fault, Result};
use crate::{MAX_COMPLETIONS, Peer};

/// How long a wait looks for work before it sleeps.
const SPIN: Duration = Duration::from_micros(30);

/// What completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// A send.
    Send,
    /// A receive.
    Receive,
    /// A write to a peer.
    Write,
    /// A read from a peer.
    Read,
    /// A peer's write with remote completion data. The bytes are in the region.
    RemoteWrite,
}

/// The end of an operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Completion {
    /// What completed.
    pub kind: Kind,
    /// The operation's context; 0 for [`Kind::RemoteWrite`].
    pub context: u64,
    /// Why it failed, if it did.
    pub fault: Option<Fault>,
    /// The bytes that were transferred.
    pub len: usize,
    /// The bytes of a truncated message that did not fit.
    pub overflow: usize,
    /// Where they start in a multi-receive buffer, or in the region that a peer wrote.
    pub offset: usize,
    /// The tag of a tagged message.
    pub tag: Option<u64>,
    /// The remote completion data that the peer sent.
    pub data: Option<u64>,
    /// The other side, if it is in the address vector.
    pub peer: Option<Peer>,
    /// This is the last use of a multi-receive buffer.
    pub released: bool,
    /// The address of a received message's first byte.
    pub address: usize,
}

impl Completion {
    pub(crate) fn new(kind: Kind, context: u64) -> Self {
        Self {
            kind,
            context,
            fault: None,
            len: 0,
            overflow: 0,
            offset: 0,
            tag: None,
            data: None,
            peer: None,
            released: false,
            address: 0,
        }
    }
}

/// Counts a connection's completions that nobody reserved room for, as they are read. Its peer
/// gets the credit for them only then, which bounds how many there can be.
pub(crate) type Receipt = Arc<AtomicU64>;

pub(crate) struct Queue {
    entries: VecDeque<(Completion, Option<Receipt>)>,
    size: usize,
    reserved: usize,
    signalled: bool,
}

impl Queue {
    pub fn new(size: usize, overcommit: bool) -> Self {
        Self {
            entries: VecDeque::with_capacity(size.min(1024)),
            size: if overcommit { MAX_COMPLETIONS } else { size },
            reserved: 0,
            signalled: false,
        }
    }

    /// Whether one more operation may start. A silent one takes room only by failing.
    pub fn has_room(&self, silent: bool) -> bool {
        self.entries.len() + self.reserved < if silent { MAX_COMPLETIONS } else { self.size }
    }

    pub fn reserve(&mut self) {
        self.reserved += 1;
    }

    pub fn release(&mut self) {
        self.reserved -= 1;
    }

    #[inline(always)]
    pub fn push(&mut self, completion: Completion, receipt: Option<Receipt>) {
        self.entries.push_back((completion, receipt));
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    fn pop(&mut self) -> Option<Completion> {
        let (completion, receipt) = self.entries.pop_front()?;
        if let Some(receipt) = receipt {
            receipt.fetch_add(1, Ordering::Relaxed);
        }
        Some(completion)
    }
}

/// Where operations end. Reading it, or waiting on it, drives every endpoint of its domain.
#[derive(Clone, Debug)]
pub struct CompletionQueue(pub(crate) Arc<Handle>);

#[derive(Debug)]
pub(crate) struct Handle {
    pub domain: Arc<Inner>,
    pub index: usize,
}

impl CompletionQueue {
    /// Makes progress, and takes the oldest completion if there is one. Never blocks.
    #[inline(always)]
    pub fn read(&self) -> Result<Option<Completion>> {
        let mut state = self.0.domain.open()?;
        state.progress_for(self.0.index);
        Ok(state.shared.queues[self.0.index].pop())
    }

    /// Makes progress, and says whether there is a completion without taking it.
    pub fn peek(&self) -> Result<bool> {
        let mut state = self.0.domain.open()?;
        state.progress();
        Ok(!state.shared.queues[self.0.index].is_empty())
    }

    /// Sleeps until there is a completion. Gives `None` when `timeout` has passed, after
    /// [`signal`](Self::signal), and when a signal handler has run.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Completion>> {
        let start = Instant::now();
        let mut active = start;
        loop {
            let mut state = self.0.domain.open()?;
            let moved = state.progress_for(self.0.index);
            let queue = &mut state.shared.queues[self.0.index];
            if let Some(completion) = queue.pop() {
                return Ok(Some(completion));
            }
            let now = Instant::now();
            let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(now - start));
            if std::mem::take(&mut queue.signalled) || left.is_zero() {
                return Ok(None);
            }
            if moved {
                active = now;
            } else if now - active > SPIN && !self.0.domain.sleep(state, left)? {
                return Ok(None);
            }
        }
    }

    /// Ends one [`wait`](Self::wait): the current one, or else the next.
    pub fn signal(&self) -> Result<()> {
        let mut state = self.0.domain.open()?;
        state.shared.queues[self.0.index].signalled = true;
        state.wake();
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.domain.lock().shared.queues.try_remove(self.index);
    }
}
