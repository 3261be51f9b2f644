//! Reliable connectionless endpoints.

use std::mem;
use std::sync::Arc;

use crate::address::{Address, Peer};
use crate::atomic::{Atomic, Descriptor, MAX_ATOMIC, Operator};
use crate::buffer::Buffer;
use crate::completion::{Claim, Envelope};
use crate::counter::Counter;
use crate::engine::accounts::Counted;
use crate::engine::request::{Action, Request};
use crate::error::{Error, Result, invalid};
use crate::operation::{MAX_INJECT, MAX_TRANSFER, Receive, Remote, Transmit};
use crate::options::QUEUE_DEPTH;
use crate::progress::Inner;
use crate::queue::CompletionQueue;
use crate::vector::AddressVector;

/// The particulars of an endpoint, for [`Domain::endpoint_with`](crate::Domain::endpoint_with).
#[derive(Clone, Debug)]
pub struct EndpointOptions {
    pub(crate) depths: [usize; 2],
    pub(crate) counters: [Option<Counter>; 6],
}

impl Default for EndpointOptions {
    fn default() -> Self {
        Self {
            depths: [QUEUE_DEPTH; 2],
            counters: Default::default(),
        }
    }
}

impl EndpointOptions {
    /// How many transmits may be unfinished, and how many receives posted.
    pub fn depths(self, transmit: usize, receive: usize) -> Self {
        Self {
            depths: [transmit, receive],
            ..self
        }
    }

    /// Counts these operations as they end, silent or not. Peers' operations that are counted
    /// come in frames, so they need this endpoint's progress.
    pub fn count(mut self, counted: Counted, counter: &Counter) -> Self {
        self.counters[counted as usize] = Some(counter.clone());
        self
    }
}

/// A reliable connectionless (RDM) endpoint.
///
/// Posting never waits for a peer. A call that returns `Ok` ends in one completion, unless it is
/// silent and succeeds. To each peer, messages match in the order sent, and reads, writes and
/// atomics take effect in the order posted and before later messages.
///
/// Dropping it gives injected messages up to a second to leave, and cancels all else silently.
#[derive(Debug)]
pub struct Endpoint {
    pub(crate) domain: Arc<Inner>,
    pub(crate) index: usize,
    pub(crate) address: Address,
    pub(crate) _bound: (
        AddressVector,
        CompletionQueue,
        CompletionQueue,
        EndpointOptions,
    ),
}

impl Endpoint {
    /// Where peers reach it.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Sends a message.
    #[inline(always)]
    pub fn send(&self, to: Peer, buffer: Buffer, how: Transmit) -> Result<()> {
        if let Some(bytes) = buffer.as_raw()
            && self.send_short(to, bytes, &how)?
        {
            // There is nothing to drop, which the compiler cannot see.
            mem::forget(buffer);
            return Ok(());
        }
        self.post_send(to, buffer, how)
    }

    /// Sends up to [`MAX_INJECT`] bytes, which may be reused at once.
    #[inline(always)]
    pub fn inject(&self, to: Peer, bytes: &[u8], how: Transmit) -> Result<()> {
        if bytes.len() <= MAX_INJECT && self.send_short(to, bytes, &how)? {
            return Ok(());
        }
        self.post_injected(to, Action::Send, bytes, how)
    }

    #[inline(always)]
    fn send_short(&self, to: Peer, bytes: *const [u8], how: &Transmit) -> Result<bool> {
        let state = &mut *self.domain.open()?;
        // SAFETY: both callers hold the bytes for this call.
        let is_sent =
            unsafe { state.engines[self.index].send_short(to, bytes, how, &mut state.shared) };
        state.wake();
        Ok(is_sent)
    }

    /// Writes to a peer's region. The data is there when the write completes.
    pub fn write(&self, to: Peer, buffer: Buffer, at: Remote, how: Transmit) -> Result<()> {
        self.post(to, Request::new(Action::Write(at), buffer, how))
    }

    /// Writes up to [`MAX_INJECT`] bytes, which may be reused at once.
    pub fn inject_write(&self, to: Peer, bytes: &[u8], at: Remote, how: Transmit) -> Result<()> {
        self.post_injected(to, Action::Write(at), bytes, how)
    }

    /// Reads from a peer's region.
    pub fn read(&self, from: Peer, buffer: Buffer, at: Remote, how: Transmit) -> Result<()> {
        if how.data.is_some() {
            return Err(invalid("a read carries no remote completion data"));
        }
        self.check(&buffer, true)?;
        self.post(from, Request::new(Action::Read(at), buffer, how))
    }

    /// Changes up to [`MAX_ATOMIC`] bytes of a peer's region, one element at a time, and puts the
    /// elements' earlier values in `result`. The operation's own values may be reused at once.
    /// The target's CPU does the work, so the target has to make progress.
    pub fn atomic(
        &self,
        to: Peer,
        atomic: Atomic<'_>,
        result: Option<Buffer>,
        at: Remote,
        how: Transmit,
    ) -> Result<()> {
        let Atomic {
            operator,
            datatype,
            operands,
            compare,
        } = atomic;
        let len = result.as_ref().map_or(operands.len(), Buffer::len);
        if !operator.applies_to(datatype) {
            return Err(Error::NotSupported("that atomic operator for that type"));
        }
        let descriptor = Descriptor::new(operator, datatype, len, result.is_some())
            .filter(|_| operands.len() == if operator == Operator::Read { 0 } else { len })
            .filter(|_| compare.len() == if operator.compares() { len } else { 0 })
            .ok_or_else(|| invalid(format!("an atomic's values and result must be the same number of whole elements, in at most {MAX_ATOMIC} bytes")))?;
        result
            .iter()
            .try_for_each(|result| self.check(result, true))?;
        let values = [operands, compare].concat();
        // SAFETY: the engine copies what is injected before it returns.
        let buffer = unsafe { Buffer::from_raw(values.as_ptr(), values.len()) };
        self.post(
            to,
            Request {
                result: result.map(Box::new),
                injected: true,
                ..Request::new(Action::Atomic(at, descriptor), buffer, how)
            },
        )
    }

    /// Posts a buffer for the oldest matching message, whether that has arrived or not.
    #[inline(always)]
    pub fn receive(&self, buffer: Buffer, which: Receive) -> Result<()> {
        if buffer.as_raw().is_none() {
            self.check(&buffer, true)?;
        }
        let state = &mut *self.domain.open()?;
        let (engine, shared) = (&mut state.engines[self.index], &mut state.shared);
        match buffer.as_raw() {
            // SAFETY: the buffer's maker has promised the same.
            Some(bytes) if unsafe { engine.post_at_once(bytes, &which, shared) }? => {
                mem::forget(buffer)
            }
            _ => engine.receive(buffer, which, shared)?,
        }
        state.wake();
        Ok(())
    }

    /// Looks for the message that a receive would take now, and leaves it there.
    pub fn peek(&self, which: Receive) -> Result<Option<Envelope>> {
        let mut state = self.domain.open_for_progress()?;
        state.progress();
        Ok(state.engines[self.index].peek(&which))
    }

    /// Looks for the message that a receive would take now, and sets it aside.
    pub fn claim(&self, which: Receive) -> Result<Option<(Claim, Envelope)>> {
        let mut state = self.domain.open_for_progress()?;
        state.progress();
        Ok(state.engines[self.index].claim(&which))
    }

    /// Receives a claimed message.
    pub fn receive_claimed(&self, claim: Claim, buffer: Buffer, context: u64) -> Result<()> {
        self.check(&buffer, true)?;
        self.domain.open()?.act(self.index, |engine, shared| {
            engine.receive_claimed(claim, Some((buffer, context)), shared)
        })
    }

    /// Throws a claimed message away. No completion follows here, and its send succeeds.
    pub fn discard(&self, claim: Claim) -> Result<()> {
        self.domain.open()?.act(self.index, |engine, shared| {
            engine.receive_claimed(claim, None, shared)
        })
    }

    /// Cancels one operation with this context that has not begun, and says whether there was
    /// one. It completes with [`Fault::Cancelled`](crate::Fault::Cancelled).
    pub fn cancel(&self, context: u64) -> Result<bool> {
        self.domain.open()?.act(self.index, |engine, shared| {
            Ok(engine.cancel(context, shared))
        })
    }

    #[inline(always)]
    fn check(&self, buffer: &Buffer, written: bool) -> Result<()> {
        if buffer.any_memory(&|memory| memory.domain != self.domain.id) {
            Err(invalid("the buffer belongs to another domain"))
        } else if written && buffer.any_memory(&|memory| !memory.writable) {
            Err(invalid("the buffer is read-only"))
        } else {
            Ok(())
        }
    }

    #[inline(never)]
    fn post_send(&self, to: Peer, buffer: Buffer, how: Transmit) -> Result<()> {
        self.post(to, Request::new(Action::Send, buffer, how))
    }

    #[inline(never)]
    fn post_injected(&self, to: Peer, action: Action, bytes: &[u8], how: Transmit) -> Result<()> {
        if bytes.len() > MAX_INJECT {
            return Err(invalid(format!(
                "at most {MAX_INJECT} bytes can be injected, not {}",
                bytes.len()
            )));
        }
        // SAFETY: the engine copies what it has not sent before it returns.
        let buffer = unsafe { Buffer::from_raw(bytes.as_ptr(), bytes.len()) };
        self.post(
            to,
            Request {
                injected: true,
                ..Request::new(action, buffer, how)
            },
        )
    }

    fn post(&self, to: Peer, request: Request) -> Result<()> {
        self.check(&request.buffer, false)?;
        if request.buffer.len() > MAX_TRANSFER {
            return Err(invalid(format!(
                "at most {MAX_TRANSFER} bytes can be transferred at once"
            )));
        }
        if request.how.tag.is_some() && request.action != Action::Send {
            return Err(invalid("only messages have tags"));
        }
        let mut state = self.domain.open()?;
        let result = state.act(self.index, |engine, shared| {
            engine.post(to, request, shared)
        });
        if matches!(result, Err(Error::Again)) {
            state.progress();
        }
        result
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.domain.lock().close_endpoint(self.index);
    }
}
