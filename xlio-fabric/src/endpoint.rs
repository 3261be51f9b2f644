//! Reliable connectionless endpoints.

use std::sync::Arc;

use crate::domain::Inner;
use crate::engine::{Action, Request};
use crate::error::{Error, Result, invalid};
use crate::{
    Address, AddressVector, Buffer, CompletionQueue, MAX_INJECT, MAX_TRANSFER, Peer, Receive,
    Remote, Transmit,
};

/// What is known of a message before it is received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Its length.
    pub len: usize,
    /// Its tag, if it is tagged.
    pub tag: Option<u64>,
    /// Its remote completion data.
    pub data: Option<u64>,
    /// Its sender, if that is in the address vector.
    pub peer: Option<Peer>,
}

/// A message that was set aside by [`Endpoint::claim`], and that no other receive can take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim(pub(crate) u64);

/// A reliable connectionless (RDM) endpoint.
///
/// Posting never waits for a peer. A call that returns `Ok` ends in one completion, unless it is
/// silent and succeeds. To each peer, messages match in the order sent, and reads and writes take
/// effect in the order posted and before later messages.
///
/// Dropping it gives injected messages up to a second to leave, and cancels all else silently.
#[derive(Debug)]
pub struct Endpoint {
    pub(crate) domain: Arc<Inner>,
    pub(crate) index: usize,
    pub(crate) address: Address,
    pub(crate) _bound: (AddressVector, CompletionQueue, CompletionQueue),
}

impl Endpoint {
    /// Where peers reach it.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Sends a message.
    pub fn send(&self, to: Peer, buffer: Buffer, how: Transmit) -> Result<()> {
        self.post(
            to,
            Request {
                action: Action::Send,
                buffer,
                how,
                injected: false,
            },
        )
    }

    /// Sends up to [`MAX_INJECT`] bytes, which may be reused at once.
    #[inline]
    pub fn inject(&self, to: Peer, bytes: &[u8], how: Transmit) -> Result<()> {
        if bytes.len() <= MAX_INJECT {
            let state = &mut *self.domain.open()?;
            if state.engines[self.index].inject_at_once(to, bytes, &how, &state.shared) {
                return Ok(());
            }
        }
        self.post_injected(to, Action::Send, bytes, how)
    }

    /// Writes to a peer's region. The data is there when the write completes.
    pub fn write(&self, to: Peer, buffer: Buffer, at: Remote, how: Transmit) -> Result<()> {
        self.post(
            to,
            Request {
                action: Action::Write(at),
                buffer,
                how,
                injected: false,
            },
        )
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
        self.post(
            from,
            Request {
                action: Action::Read(at),
                buffer,
                how,
                injected: false,
            },
        )
    }

    /// Posts a buffer for the oldest matching message, whether that has arrived or not.
    #[inline(always)]
    pub fn receive(&self, buffer: Buffer, which: Receive) -> Result<()> {
        self.check(&buffer, true)?;
        self.domain.open()?.act(self.index, |engine, shared| {
            engine.receive(buffer, which, shared)
        })
    }

    /// Looks for the message that a receive would take now, and leaves it there.
    pub fn peek(&self, which: Receive) -> Result<Option<Envelope>> {
        let mut state = self.domain.open()?;
        state.progress();
        Ok(state.engines[self.index].peek(&which))
    }

    /// Looks for the message that a receive would take now, and sets it aside.
    pub fn claim(&self, which: Receive) -> Result<Option<(Claim, Envelope)>> {
        let mut state = self.domain.open()?;
        state.progress();
        Ok(state.engines[self.index].claim(&which))
    }

    /// Receives a claimed message.
    pub fn receive_claimed(&self, claim: Claim, buffer: Buffer, context: u64) -> Result<()> {
        self.check(&buffer, true)?;
        self.domain.open()?.act(self.index, |engine, shared| {
            engine.redeem(claim, Some((buffer, context)), shared)
        })
    }

    /// Throws a claimed message away. No completion follows here, and its send succeeds.
    pub fn discard(&self, claim: Claim) -> Result<()> {
        self.domain.open()?.act(self.index, |engine, shared| {
            engine.redeem(claim, None, shared)
        })
    }

    /// Cancels one operation with this context that has not begun, and says whether there was
    /// one. It completes with [`Fault::Cancelled`](crate::Fault::Cancelled).
    pub fn cancel(&self, context: u64) -> Result<bool> {
        self.domain.open()?.act(self.index, |engine, shared| {
            Ok(engine.cancel(context, shared))
        })
    }

    fn check(&self, buffer: &Buffer, written: bool) -> Result<()> {
        match buffer.memory() {
            Some(memory) if memory.domain != self.domain.id => {
                Err(invalid("the buffer belongs to another domain"))
            }
            Some(memory) if written && !memory.writable => Err(invalid("the buffer is read-only")),
            _ => Ok(()),
        }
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
                action,
                buffer,
                how,
                injected: true,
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
