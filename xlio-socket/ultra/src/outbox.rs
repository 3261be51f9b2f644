//! What a socket has taken from its caller, until the peer has acknowledged it.

use std::collections::VecDeque;
use std::io::IoSlice;

use xlio_host::clock;
use xlio_netstack::{Instant, Stack, TcpId, TcpStack};
use xlio_ring::{Buf, Ring};

use crate::EventKind;
use crate::port::Port;

/// The most pieces of the caller's memory that one socket has under way.
const MAX_LOANS: usize = 1 << 16;
/// A device that has not sent a frame by then never will.
const DEVICE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(1);

/// What a socket has taken and the peer has yet to acknowledge.
#[derive(Default)]
pub(crate) struct Outbox {
    /// Bytes taken, counted as the stack counts acknowledged ones.
    pub(crate) taken: u64,
    /// The stack's count at the last look.
    pub(crate) acked: u64,
    pub(crate) loans: VecDeque<Loan>,
    /// The end of an inline send for which the pool had no room.
    pub(crate) backlog: VecDeque<u8>,
    /// A send that was refused, so the caller is to hear when it would fit: its length, and how
    /// much of it would be copied.
    pub(crate) refused: Option<(usize, usize)>,
}

/// A piece of the caller's memory.
pub(crate) struct Loan {
    /// `None` once the connection has moved to another group or to the kernel, which copied the bytes.
    pub(crate) buf: Option<Buf>,
    /// Of the stream, as in [`Outbox::taken`].
    pub(crate) end: u64,
    pub(crate) then: Option<EventKind>,
}

impl Outbox {
    pub(crate) fn look(&mut self, port: &Port, now: Instant, id: TcpId) {
        self.acked =
            (port.engine.stack().tcp_info(now, id)).map_or(self.acked, |info| info.bytes_acked);
    }

    /// Counts from the first unacknowledged byte, as a stack does that imports the connection.
    pub(crate) fn restart_count(&mut self) {
        let acked = std::mem::take(&mut self.acked);
        self.taken -= acked;
        (self.loans.iter_mut()).for_each(|loan| loan.end = loan.end.saturating_sub(acked));
    }

    /// After the connection has left the stack with a copy of its bytes.
    pub(crate) fn release_buffers(&mut self, port: &mut Port) {
        let deadline = clock::after(clock::now(), DEVICE_TIMEOUT);
        for buf in self.loans.iter_mut().filter_map(|loan| loan.buf.take()) {
            // Its loan will end elsewhere, so our device must be done with it by then.
            while !port.engine.ring().pool().is_sole(&buf) && clock::now() < deadline {
                port.engine.stack_mut().poll(clock::now());
            }
            port.engine.ring_mut().pool_mut().release(buf);
        }
    }

    /// Raises `then` when all that was taken so far is acknowledged.
    #[inline]
    pub(crate) fn finally(&mut self, then: EventKind) {
        match self.loans.back_mut() {
            Some(last) if last.then.is_none() && last.end == self.taken => last.then = Some(then),
            _ => self.loans.push_back(Loan {
                buf: None,
                end: self.taken,
                then: Some(then),
            }),
        }
    }

    /// Any one message fits while nothing is under way.
    #[inline]
    pub(crate) fn has_room(&self, port: &Port, len: usize, limit: usize) -> bool {
        let queued = (self.taken - self.acked) as usize;
        self.backlog.is_empty()
            && (queued == 0
                || (queued + len <= limit
                    && self.loans.len() < MAX_LOANS
                    && !port.engine.ring().pool().is_low()))
    }
}

pub(crate) fn total(data: &[IoSlice<'_>]) -> usize {
    (data.iter()).fold(0, |sum, slice| sum.saturating_add(slice.len()))
}
