//! A queue pair as a byte stream, and as the way to the peer's regions.
//!
//! A send that finds no receive posted is retried only after 655 ms, so none may. Each send's
//! immediate data says how many receives have been posted again, and one is kept for saying so.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::slice;
use std::sync::Arc;

use xlio_shm::Mapping;
use xlio_verbs::cm::Id;
use xlio_verbs::{
    Access, Completion, CompletionChannel, CompletionQueue, Limits, MemoryRegion, Operation,
    ProtectionDomain, QueuePair, Remote, Segment, SendRequest,
};

use crate::buffer::Buffer;
use crate::error::Fault;
use crate::operation::MAX_INJECT;
use crate::provider::{Mechanism, Started, Transfer};
use crate::span::{Span, SpanMut, total};
use crate::statistics::Counters;

const SLOT: usize = 16 << 10;
/// Receives have the first slots, and sends as many again.
const SLOTS: usize = 32;
const TRANSFERS: usize = 32;
/// The most that one work request moves. InfiniBand allows 2 GiB, and some adapters half of that.
const MAX_REQUEST: usize = 1 << 30;
/// From this size, a buffer that is in no region is registered for its transfer.
const REGISTER_FROM: usize = 64 << 10;
/// Work request ids besides those of receives, which are their slots.
const SEND: u64 = u64::MAX;
const TRANSFER: u64 = u64::MAX - 1;

/// An unfinished work request of a read or a write.
struct Request {
    _registration: Option<Arc<MemoryRegion>>,
    _buffer: Buffer,
    is_read: bool,
    ends_transfer: bool,
}

/// The queue pair goes first, so that the adapter is done with all the memory after it.
pub struct Pair {
    pair: QueuePair,
    queue: CompletionQueue,
    pub channel: CompletionChannel,
    region: MemoryRegion,
    slots: Mapping,
    domain: ProtectionDomain,
    /// Filled slots and their lengths.
    received: VecDeque<(usize, usize)>,
    offset: usize,
    /// Receives that the peer has posted, and those of ours that it has yet to hear of.
    credit: usize,
    owed: u32,
    sends_posted: usize,
    sends_ended: usize,
    transfers: VecDeque<Request>,
    /// How many transfers have succeeded and not been reported. A failure breaks the link.
    succeeded: usize,
    is_broken: bool,
}

impl Pair {
    pub fn new(id: &Id, domain: &ProtectionDomain) -> io::Result<Self> {
        let channel = CompletionChannel::new(domain.device())?;
        let queue = CompletionQueue::new(
            domain.device(),
            (2 * SLOTS + TRANSFERS) as u32,
            Some(&channel),
        )?;
        let mut limits = Limits::default();
        (limits.sends, limits.receives) = ((SLOTS + TRANSFERS) as u32, SLOTS as u32);
        let slots = Mapping::shared_anonymous(2 * SLOTS * SLOT)?;
        // SAFETY: the mapping is dropped after the region.
        let region = unsafe { domain.register(slots.start(), slots.len(), Access::LOCAL_WRITE) }?;
        let pair = id.queue_pair(domain, &queue, &queue, limits)?;
        let this = Self {
            pair,
            queue,
            channel,
            region,
            slots,
            domain: domain.clone(),
            received: VecDeque::new(),
            offset: 0,
            credit: SLOTS,
            owed: 0,
            sends_posted: 0,
            sends_ended: 0,
            transfers: VecDeque::new(),
            succeeded: 0,
            is_broken: false,
        };
        (0..SLOTS).try_for_each(|slot| this.post_receive(slot))?;
        Ok(this)
    }

    fn segment(&self, slot: usize, len: usize) -> io::Result<[Segment; 1]> {
        Ok([self
            .region
            .segment(slot * SLOT, len)
            .ok_or(ErrorKind::InvalidInput)?])
    }

    /// A slot that the adapter is not using.
    fn bytes(&mut self, slot: usize) -> &mut [u8] {
        assert!(slot < 2 * SLOTS);
        // SAFETY: it is inside the mapping, the slot is not posted, and no peer has a key for it.
        unsafe { slice::from_raw_parts_mut(self.slots.start().add(slot * SLOT), SLOT) }
    }

    fn post_receive(&self, slot: usize) -> io::Result<()> {
        // SAFETY: the slot is left alone until its completion, and outlives the queue pair.
        Ok(unsafe {
            self.pair
                .post_receive(slot as u64, &self.segment(slot, SLOT)?)
        }?)
    }

    /// Says whether anything had completed.
    fn poll(&mut self) -> bool {
        let mut space = [Completion::default(); SLOTS];
        let Ok(completions) = self.queue.poll(&mut space) else {
            self.is_broken = true;
            return true;
        };
        for completion in completions {
            match completion.id() {
                _ if completion.status() != xlio_verbs::Status::SUCCESS => {
                    if !std::mem::replace(&mut self.is_broken, true) {
                        tracing::debug!(status = %completion.status(), "RDMA work failed");
                    }
                }
                SEND => self.sends_ended += 1,
                TRANSFER => {
                    let ended = self.transfers.pop_front();
                    self.succeeded +=
                        usize::from(ended.is_some_and(|request| request.ends_transfer));
                }
                slot => {
                    self.credit =
                        (self.credit + completion.immediate().unwrap_or(0) as usize).min(SLOTS);
                    match completion.bytes() as usize {
                        0 => self.recycle(slot as usize),
                        len => self.received.push_back((slot as usize, len.min(SLOT))),
                    }
                }
            }
        }
        self.return_credit();
        !completions.is_empty()
    }

    fn recycle(&mut self, slot: usize) {
        self.is_broken |= self.post_receive(slot).is_err();
        self.owed += 1;
    }

    fn return_credit(&mut self) {
        if self.owed as usize >= SLOTS / 2 && self.can_send(0) {
            self.is_broken |= self.post_send(&[], 0).is_err();
        }
    }

    fn can_send(&self, reserve: usize) -> bool {
        self.credit > reserve && self.sends_posted - self.sends_ended < SLOTS
    }

    /// Sends one slot of `parts`, after their first `skip` bytes.
    fn post_send(&mut self, parts: &[Span<'_>], skip: usize) -> io::Result<usize> {
        let slot = SLOTS + self.sends_posted % SLOTS;
        let len = SpanMut::from(self.bytes(slot)).gather(parts, skip);
        let segments = self.segment(slot, len)?;
        let mut request = SendRequest::new(SEND, Operation::Send, &segments[..len.min(1)]);
        request.immediate = Some(std::mem::take(&mut self.owed));
        // SAFETY: the slot is left alone until its completion, and outlives the queue pair.
        unsafe { self.pair.post_send(&request) }?;
        self.sends_posted += 1;
        self.credit -= 1;
        Ok(len)
    }

    pub fn send(&mut self, parts: &[Span<'_>]) -> io::Result<usize> {
        let mut sent = 0;
        while sent < total(parts) && self.can_send(1) {
            sent += self.post_send(parts, sent)?;
        }
        Ok(sent)
    }

    pub fn receive(&mut self, mut into: SpanMut<'_>) -> io::Result<usize> {
        while self.received.is_empty() && self.poll() && !self.is_broken {}
        let Some(&(slot, len)) = self.received.front() else {
            return if self.is_broken {
                Err(ErrorKind::ConnectionReset.into())
            } else {
                Ok(0)
            };
        };
        let offset = self.offset;
        let taken = into.fill(&self.bytes(slot)[offset..len]);
        self.offset += taken;
        if self.offset == len {
            self.offset = 0;
            self.received.pop_front();
            self.recycle(slot);
            self.return_credit();
        }
        Ok(taken)
    }

    /// Asks to be woken. False if there is work already.
    pub fn arm(&mut self) -> bool {
        self.queue.arm().is_ok() && !self.poll() && self.received.is_empty()
    }

    pub fn is_flushed(&self) -> bool {
        self.is_broken || self.sends_posted == self.sends_ended
    }

    /// Registers the program's buffer for one transfer, where that is cheaper than copying it.
    fn register(&self, transfer: &Transfer<'_>) -> Option<MemoryRegion> {
        let (local, mut access) = (transfer.local, Access::empty());
        access.set(Access::LOCAL_WRITE, !transfer.write);
        // Injected bytes are gone when their call returns.
        let least = if transfer.prefer == Mechanism::Any {
            REGISTER_FROM
        } else {
            MAX_INJECT + 1
        };
        if local.len() < least {
            return None;
        }
        // SAFETY: the program keeps the buffer until its completion, which follows the
        // registration's end.
        unsafe { self.domain.register(local.start(), local.len(), access) }.ok()
    }

    pub fn start(
        &mut self,
        transfer: &Transfer<'_>,
        counters: &mut Counters,
    ) -> io::Result<Started> {
        let Transfer {
            write,
            local,
            window,
            offset,
            prefer,
        } = *transfer;
        let requests = local.len().div_ceil(MAX_REQUEST);
        if prefer == Mechanism::Mapping || !(1..=TRANSFERS).contains(&requests) {
            return Ok(Started::Unable);
        }
        if self.transfers.len() + requests > TRANSFERS {
            return Ok(Started::Busy);
        }
        let (key, registration) = match local
            .memory()
            .and_then(|memory| memory.registration.as_ref())
        {
            Some(registration) => (registration.local as u32, None),
            None => match self.register(transfer) {
                Some(region) => (region.local_key(), Some(Arc::new(region))),
                None => return Ok(Started::Unable),
            },
        };
        for at in (0..local.len()).step_by(MAX_REQUEST) {
            let len = (local.len() - at).min(MAX_REQUEST);
            let remote = Remote {
                address: window.address + offset + at as u64,
                key: window.token as u32,
            };
            let segments = [Segment {
                address: (local.start().addr() + at) as u64,
                len: len as u32,
                key,
            }];
            let operation = if write {
                Operation::Write(remote)
            } else {
                Operation::Read(remote)
            };
            let mut request = SendRequest::new(TRANSFER, operation, &segments);
            // A write may otherwise overtake an earlier read.
            request.fenced = write && self.transfers.iter().any(|earlier| earlier.is_read);
            // SAFETY: the buffer is registered, and is held until the completion or the pair's end.
            unsafe { self.pair.post_send(&request) }?;
            self.transfers.push_back(Request {
                _registration: registration.clone(),
                _buffer: local.clone(),
                is_read: !write,
                ends_transfer: at + len == local.len(),
            });
        }
        counters.bulk_bytes += local.len() as u64;
        Ok(Started::Pending)
    }

    pub fn finished(&mut self) -> Option<Result<(), Fault>> {
        self.succeeded = self.succeeded.checked_sub(1)?;
        Some(Ok(()))
    }
}
