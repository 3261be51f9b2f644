//! Posting virtual queues' frames to a real ring, in turn and within their rates.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use xlio_ring::{Buf, Pool, Ring, Span, TxError, TxFrame};

use crate::descriptor::Descriptor;
use crate::transmit::{BLOCK, Data, key};
use crate::{MAX_FRAME, Transmit};

/// The bytes that a queue may post in one round.
const QUANTUM: u32 = 2048;
const MAX_SPANS: usize = 16;
/// Of a longer frame, the ring copies at least this much and points to the rest.
const HEAD: usize = 64;
/// A ring that copies anyway gets frames up to this size whole, which is cheaper than lending them.
const COPIED: usize = 2048;
/// When to look again at a ring that was full or is still sending, in nanoseconds.
const SOON: u64 = 100_000;
const TOO_LARGE: u8 = 1;

/// A frame that the ring may still be reading.
struct Flight {
    queue: u16,
    slot: u16,
    loans: u8,
    syndrome: u8,
}

/// How a queue's turn ended.
enum Turn {
    Emptied,
    Spent,
    /// By its rate, until then.
    HeldBack(u64),
    RingFull,
}

pub struct Scheduler {
    /// The ring's key for the data blocks.
    key: u32,
    /// The longest frame that is not lent.
    max_whole: usize,
    data: Arc<Data>,
    flights: VecDeque<Flight>,
    loans: VecDeque<Buf>,
    /// For a frame in more pieces than the ring takes.
    scratch: Vec<u8>,
    /// When a queue that is held back by its rate may go on.
    due: Option<u64>,
}

impl Scheduler {
    /// `ring` is the one of every later call.
    pub fn new(ring: &mut impl Ring, transmit: &Transmit) -> std::io::Result<Self> {
        ring.pool_mut().keep(transmit.data.clone());
        // SAFETY: the blocks are allocated.
        let key = unsafe { ring.register(transmit.data.0)? };
        Ok(Self {
            key,
            // Only an adapter needs a key.
            max_whole: if key == 0 { COPIED } else { BLOCK },
            data: transmit.data.clone(),
            flights: VecDeque::with_capacity(transmit.descriptors.len()),
            loans: VecDeque::with_capacity(transmit.data.0.len() / BLOCK),
            scratch: Vec::with_capacity(MAX_FRAME),
            due: None,
        })
    }

    fn check(&self, transmit: &Transmit) {
        assert!(
            Arc::ptr_eq(&self.data, &transmit.data),
            "a pipeline's queues were replaced"
        );
    }

    /// The pool that has the loans. Asking another one about them would free blocks that are still read.
    fn pool<'a>(&self, ring: &'a mut impl Ring) -> &'a mut Pool {
        let pool = ring.pool_mut();
        assert!(pool.keeps(&self.data), "a ring's pool was replaced");
        pool
    }

    /// Deficit round robin (Shreedhar and Varghese), until the ring is full or nothing is due.
    pub fn post(&mut self, ring: &mut impl Ring, transmit: &mut Transmit, now: u64) {
        self.check(transmit);
        let mut held_back = 0;
        self.due = None;
        while held_back < transmit.active.len()
            && let Some(index) = transmit.active.pop_front()
        {
            match self.serve(ring, transmit, index, now) {
                Turn::Emptied => held_back = 0,
                Turn::Spent => {
                    transmit.active.push_back(index);
                    held_back = 0;
                }
                Turn::HeldBack(due) => {
                    transmit.active.push_back(index);
                    self.due = Some(self.due.map_or(due, |other| other.min(due)));
                    held_back += 1;
                }
                Turn::RingFull => {
                    transmit.active.push_front(index);
                    self.due = Some(now + SOON);
                    break;
                }
            }
        }
        ring.flush();
    }

    #[inline(always)]
    fn serve(
        &mut self,
        ring: &mut impl Ring,
        transmit: &mut Transmit,
        index: u16,
        now: u64,
    ) -> Turn {
        loop {
            let queue = &mut transmit.queues[usize::from(index)];
            let next = (queue.posted != queue.pushed)
                .then(|| transmit.table.find(key(index, queue.posted)));
            let Some((at, slot)) = next.flatten() else {
                (queue.deficit, queue.is_active, queue.has_had_turn) = (0, false, false);
                return Turn::Emptied;
            };
            let (descriptor, mut rate) = (transmit.descriptors[usize::from(slot)], queue.rate);
            if let Err(due) = rate.take(descriptor.len.into(), now) {
                return Turn::HeldBack(due);
            }
            while queue.deficit < descriptor.len.into() {
                queue.deficit += QUANTUM;
                // That is for its next turn, unless this is its first.
                if std::mem::replace(&mut queue.has_had_turn, true) {
                    return Turn::Spent;
                }
            }
            let (result, loans) = match transmit.whole(descriptor) {
                Some(head) if head.len() <= self.max_whole => (
                    ring.transmit(&TxFrame::new(head, &[], descriptor.offload())),
                    0,
                ),
                _ => self.lend(ring, transmit, descriptor),
            };
            let syndrome = match result {
                Ok(()) => 0,
                Err(TxError::Full) => return Turn::RingFull,
                Err(_) => TOO_LARGE,
            };
            transmit.table.remove(at);
            let queue = &mut transmit.queues[usize::from(index)];
            (queue.posted, queue.rate) = (queue.posted.wrapping_add(1), rate);
            queue.deficit -= u32::from(descriptor.len);
            // A queue's frames complete in order.
            if loans == 0 && self.flights.is_empty() {
                transmit.free(index, slot, syndrome, 0);
            } else {
                self.flights.push_back(Flight {
                    queue: index,
                    slot,
                    loans,
                    syndrome,
                });
            }
        }
    }

    /// Has the ring send a frame of several blocks from where it is. Also says how many loans that took.
    #[inline(never)]
    fn lend(
        &mut self,
        ring: &mut impl Ring,
        transmit: &Transmit,
        descriptor: Descriptor,
    ) -> (Result<(), TxError>, u8) {
        let (mut pieces, before) = (transmit.pieces(descriptor), self.loans.len());
        let (first, mut spans) = (
            pieces.next().unwrap_or_default(),
            [Span::default(); MAX_SPANS],
        );
        let (mut head, rest) = first.split_at(HEAD.max(descriptor.header_len.into()));
        let most = ring.capabilities().max_tx_spans.min(MAX_SPANS);
        let is_lent = [rest].into_iter().chain(pieces).all(|piece| {
            let Some(span) = spans[..most].get_mut(self.loans.len() - before) else {
                return false;
            };
            // SAFETY: the pool keeps the blocks allocated, and they stay the frame's until `reap` has
            // released these loans.
            let loan = unsafe { self.pool(ring).borrow(NonNull::from(piece), self.key) };
            loan.map(|loan| (*span = loan.span(), self.loans.push_back(loan)))
                .is_some()
        });
        if !is_lent {
            let pool = self.pool(ring);
            self.loans
                .drain(before..)
                .for_each(|loan| pool.release(loan));
            self.scratch.clear();
            transmit
                .pieces(descriptor)
                .for_each(|piece| self.scratch.extend(piece));
            head = &self.scratch;
        }
        let loans = self.loans.len() - before;
        let result = ring.transmit(&TxFrame::new(head, &spans[..loans], descriptor.offload()));
        if result == Err(TxError::Full) {
            let pool = self.pool(ring);
            self.loans
                .drain(before..)
                .for_each(|loan| pool.release(loan));
        }
        (result, loans as u8)
    }

    /// When there will be work although nothing arrives.
    pub fn due(&self, now: u64) -> Option<u64> {
        self.due
            .into_iter()
            .chain((!self.flights.is_empty()).then_some(now + SOON))
            .min()
    }

    /// Frees the frames that the ring is done with.
    pub fn reap(&mut self, ring: &mut impl Ring, transmit: &mut Transmit) {
        self.check(transmit);
        let pool = self.pool(ring);
        while let Some(flight) = self
            .flights
            .pop_front_if(|flight| (0..flight.loans).all(|at| pool.is_sole(&self.loans[at.into()])))
        {
            for _ in 0..flight.loans {
                self.loans
                    .pop_front()
                    .into_iter()
                    .for_each(|loan| pool.release(loan));
            }
            transmit.free(flight.queue, flight.slot, flight.syndrome, 0);
        }
    }
}
