//! The program's side of a connection that a worker serves.

use std::cell::Cell;
use std::io::{IoSlice, IoSliceMut};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{
    AtomicU32, AtomicU64,
    Ordering::{Acquire, Relaxed},
};

use smallvec::SmallVec;
use xlio_netstack::Readiness;
use xlio_ring::{Buf, Pool};
use xlio_shm::access;

use super::bounded::Queue;
use crate::thread::Service;

/// The sizes of send buffers, and how many of each an engine keeps ready.
pub(super) const SEND_BUFFERS: [(usize, usize); 2] = [(2048, 256), (Pool::MAX_BLOCK, 16)];
const JOBS: usize = 1024;
const PIECES: usize = 32;
/// The most send buffers that one send takes.
const MAX_SEND_BUFFERS: usize = 8;

/// In [`Shared::state`]: nothing has ended or failed, and no option changes what calls answer.
pub(super) const PLAIN: u32 = 1;
/// In [`Shared::state`]: the stack has bytes for which the queue of pieces had no room.
pub(super) const MORE: u32 = 2;

/// Bytes of an engine's pool that are reached without its lock.
#[derive(Clone, Copy)]
pub(super) struct Bytes(pub(super) NonNull<[u8]>);

// SAFETY: whoever makes one holds the block until the other side has said that it is done.
unsafe impl Send for Bytes {}

/// A block for the program to write a message in.
pub(super) struct SendBuffer {
    pub(super) buf: Buf,
    pub(super) bytes: Bytes,
}

pub(super) enum Job {
    Send {
        token: u32,
        outgoing: SendBuffer,
        len: u32,
        more: bool,
    },
    /// The program has copied this many of the bytes that it was offered.
    Read { token: u32, len: u32 },
}

/// What all of an engine's proxies share.
pub(super) struct Inbox {
    pub(super) jobs: Queue<Job>,
    pub(super) send_buffers: [Queue<SendBuffer>; 2],
    /// How often `jobs` was full.
    pub(super) overflows: AtomicU64,
}

impl Inbox {
    pub(super) fn new() -> Self {
        Self {
            jobs: Queue::new(JOBS),
            overflows: 0.into(),
            send_buffers: SEND_BUFFERS.map(|(_, count)| Queue::new(count)),
        }
    }
}

/// What the engine publishes of one connection. It writes `state` last.
pub(super) struct Shared {
    pub(super) pieces: Queue<Bytes>,
    /// Bytes that were ever offered in `pieces`.
    pub(super) offered: AtomicU64,
    /// How many bytes of all jobs together the stack is sure to take.
    pub(super) credit: AtomicU64,
    /// While this much of the credit is left, the stack would call the socket writable.
    pub(super) ample: AtomicU32,
    pub(super) state: AtomicU32,
}

impl Shared {
    pub(super) fn new() -> Self {
        Self {
            pieces: Queue::new(PIECES),
            offered: 0.into(),
            credit: 0.into(),
            ample: 0.into(),
            state: 0.into(),
        }
    }
}

/// Used under the endpoint's lock. Each call gives `None` when only the stack has the answer.
pub(crate) struct Proxy {
    pub(super) worker: &'static Service,
    pub(super) inbox: Arc<Inbox>,
    pub(super) shared: Arc<Shared>,
    pub(super) token: u32,
    pub(super) written: u64,
    pub(super) read: u64,
    /// What is left of the piece that was popped last.
    pub(super) current: Cell<Option<Bytes>>,
}

impl Proxy {
    /// If the queue is full, `drain` waits for the engine and runs the jobs on this thread.
    #[inline]
    fn submit(&self, mut job: Job, drain: &impl Fn()) {
        while let Err(refused) = self.inbox.jobs.push(job) {
            self.inbox.overflows.fetch_add(1, Relaxed);
            drain();
            job = refused;
        }
        self.worker.wake();
    }

    #[inline]
    fn credit(&self) -> u64 {
        self.shared
            .credit
            .load(Acquire)
            .saturating_sub(self.written)
    }

    /// Whether a [`send`](Self::send) of `len` bytes is worth trying.
    #[inline]
    pub(crate) fn would_take(&self, len: usize) -> bool {
        self.shared.state.load(Acquire) & PLAIN != 0
            && (1..=MAX_SEND_BUFFERS * SEND_BUFFERS[1].0).contains(&len)
            && len as u64 <= self.credit()
    }

    /// Takes all of `data`, or nothing.
    #[inline]
    pub(crate) fn send(
        &mut self,
        data: &[IoSlice<'_>],
        more: bool,
        drain: impl Fn(),
    ) -> Option<usize> {
        let total = (data.iter()).fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
        let class = usize::from(total > SEND_BUFFERS[0].0);
        let count = total.div_ceil(SEND_BUFFERS[class].0);
        if !self.would_take(total) {
            return None;
        }
        let send_buffers: SmallVec<[SendBuffer; MAX_SEND_BUFFERS]> = (0..count)
            .map_while(|_| self.inbox.send_buffers[class].pop())
            .collect();
        // With too few, those that we have go back empty.
        let taken = (send_buffers.len() == count).then_some(total);
        let (mut left, mut slices, mut from) = (taken.unwrap_or(0), data.iter(), &[][..]);
        for mut outgoing in send_buffers {
            let len = left.min(outgoing.bytes.0.len());
            // SAFETY: nothing else touches a send buffer between its pop and its job.
            let mut to = &mut unsafe { outgoing.bytes.0.as_mut() }[..len];
            while !to.is_empty() {
                while from.is_empty() {
                    from = slices.next()?;
                }
                let (now, later) = to.split_at_mut(to.len().min(from.len()));
                now.copy_from_slice(&from[..now.len()]);
                (to, from) = (later, &from[now.len()..]);
            }
            left -= len;
            self.written += len as u64;
            self.submit(
                Job::Send {
                    token: self.token,
                    outgoing,
                    len: len as u32,
                    more: more || left > 0,
                },
                &drain,
            );
        }
        taken
    }

    /// How many bytes are on offer, and whether the stack has more.
    #[inline]
    fn available(&self) -> Option<(usize, bool)> {
        let state = self.shared.state.load(Acquire);
        let available = self.shared.offered.load(Acquire) - self.read;
        (state & PLAIN != 0).then_some((available as usize, state & MORE != 0))
    }

    /// How many bytes it read. 0 means that the call would block.
    #[inline]
    pub(crate) fn recv(&mut self, into: &mut [IoSliceMut<'_>], drain: impl Fn()) -> Option<usize> {
        let room = (into.iter()).fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
        let (available, more) = self.available()?;
        // Programs take a short read to mean that nothing is left.
        if room == 0 || (more && room > available) {
            return None;
        }
        let total = room.min(available);
        access::can_scatter(into, 0, total).then_some(())?;
        let mut left = total;
        for buffer in into {
            let len = left.min(buffer.len());
            let mut to = &mut buffer[..len];
            left -= len;
            while !to.is_empty() {
                let piece = self.current.take().or_else(|| self.shared.pieces.pop())?;
                // SAFETY: the engine holds the block until our job says that it was read.
                let from = unsafe { piece.0.as_ref() };
                let (now, later) = to.split_at_mut(to.len().min(from.len()));
                let (copied, rest) = from.split_at(now.len());
                now.copy_from_slice(copied);
                self.current
                    .set((!rest.is_empty()).then(|| Bytes(rest.into())));
                to = later;
            }
        }
        if total > 0 {
            self.read += total as u64;
            self.submit(
                Job::Read {
                    token: self.token,
                    len: total as u32,
                },
                &drain,
            );
        }
        Some(total)
    }

    #[inline]
    pub(crate) fn readiness(&self) -> Option<Readiness> {
        let (available, more) = self.available()?;
        let mut readiness = Readiness::WRITABLE;
        readiness.set(Readiness::READABLE, available > 0 || more);
        (self.credit() >= self.shared.ample.load(Acquire).into()).then_some(readiness)
    }
}
