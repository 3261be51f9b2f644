//! Posting virtual queues' frames to a real ring, in turn and within their rates.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use xlio_ring::{Buf, Ring, Span, TxError, TxFrame};

use crate::descriptor::Descriptor;
use crate::transmit::{BLOCK, Data};
use crate::{MAX_FRAME, Transmit};

/// The bytes that a queue may post in one round.
const QUANTUM: u32 = 2048;
const MAX_SPANS: usize = 16;
/// Of a longer frame, the ring copies at least this much and points to the rest.
const HEAD: usize = 64;
/// When to look again at a ring that was full or is still sending, in nanoseconds.
const SOON: u64 = 100_000;
const TOO_LARGE: u8 = 1;

/// A frame that the ring may still be reading.
struct Flight {
    queue: u16,
    loans: u8,
    syndrome: u8,
}

pub struct Scheduler {
    /// The ring's key for the data blocks.
    key: u32,
    data: Arc<Data>,
    flights: VecDeque<Flight>,
    loans: VecDeque<Buf>,
    /// For a frame in more pieces than the ring takes.
    scratch: Vec<u8>,
    /// When a queue that is held back by its rate may go on.
    due: Option<u64>,
}

impl Scheduler {
    /// # Safety
    /// `ring` is dropped before this, and is the one of every later call.
    pub unsafe fn new(ring: &mut impl Ring, transmit: &Transmit) -> std::io::Result<Self> {
        Ok(Self {
            // SAFETY: the blocks are allocated.
            key: unsafe { ring.register(transmit.data.0)? },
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

    /// Deficit round robin (Shreedhar and Varghese), until the ring is full or nothing is due.
    pub fn post(&mut self, ring: &mut impl Ring, transmit: &mut Transmit, now: u64) {
        self.check(transmit);
        let mut held_back = 0;
        self.due = None;
        'rounds: while held_back < transmit.active.len()
            && let Some(index) = transmit.active.pop_front()
        {
            let mut queue = transmit.queues[usize::from(index)];
            let mut is_held_back = false;
            while queue.posted != queue.pushed
                && let Some(slot) = transmit.slot(index, queue.posted)
            {
                let (descriptor, mut rate) = (transmit.descriptors[slot], queue.rate);
                if let Err(due) = rate.take(descriptor.len.into(), now) {
                    (is_held_back, self.due) =
                        (true, Some(self.due.map_or(due, |other| other.min(due))));
                    break;
                }
                if queue.deficit < descriptor.len.into() {
                    queue.deficit += QUANTUM;
                    // That is for its next turn, unless this is its first.
                    if std::mem::replace(&mut queue.has_had_turn, true) {
                        break;
                    }
                    continue;
                }
                if !self.expand(ring, transmit, index, descriptor) {
                    transmit.queues[usize::from(index)] = queue;
                    transmit.active.push_front(index);
                    self.due = Some(now + SOON);
                    break 'rounds;
                }
                (queue.posted, queue.rate) = (queue.posted.wrapping_add(1), rate);
                queue.deficit -= u32::from(descriptor.len);
            }
            held_back = if is_held_back { held_back + 1 } else { 0 };
            queue.is_active = queue.posted != queue.pushed;
            if queue.is_active {
                transmit.active.push_back(index);
            } else {
                (queue.deficit, queue.has_had_turn) = (0, false);
            }
            transmit.queues[usize::from(index)] = queue;
        }
        ring.flush();
    }

    /// Gives the ring a descriptor in its own format. False if it is full.
    #[inline]
    fn expand(
        &mut self,
        ring: &mut impl Ring,
        transmit: &Transmit,
        queue: u16,
        descriptor: Descriptor,
    ) -> bool {
        let (mut pieces, before) = (transmit.pieces(descriptor), self.loans.len());
        let (mut head, mut spans) = (
            pieces.next().unwrap_or_default(),
            [Span::default(); MAX_SPANS],
        );
        if usize::from(descriptor.len) > BLOCK {
            let rest;
            (head, rest) = head.split_at(HEAD.max(descriptor.header_len.into()));
            let (mut pieces, most) = (
                [rest].into_iter().chain(pieces),
                ring.capabilities().max_tx_spans.min(MAX_SPANS),
            );
            let is_lent = pieces.all(|piece| {
                let Some(span) = spans[..most].get_mut(self.loans.len() - before) else {
                    return false;
                };
                // SAFETY: the blocks stay the frame's until `reap` has found these loans back.
                let loan = unsafe { ring.pool_mut().borrow(NonNull::from(piece), self.key) };
                loan.map(|loan| (*span = loan.span(), self.loans.push_back(loan)))
                    .is_some()
            });
            if !is_lent {
                self.loans
                    .drain(before..)
                    .for_each(|loan| ring.pool_mut().release(loan));
                self.scratch.clear();
                transmit
                    .pieces(descriptor)
                    .for_each(|piece| self.scratch.extend(piece));
                head = &self.scratch;
            }
        }
        let loans = self.loans.len() - before;
        let result = ring.transmit(&TxFrame {
            head,
            payload: &spans[..loans],
            offload: descriptor.offload(),
        });
        if result == Err(TxError::Full) {
            self.loans
                .drain(before..)
                .for_each(|loan| ring.pool_mut().release(loan));
            return false;
        }
        self.flights.push_back(Flight {
            queue,
            loans: loans as u8,
            syndrome: result.map_or(TOO_LARGE, |()| 0),
        });
        true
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
        let pool = ring.pool_mut();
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
            transmit.complete(flight.queue, flight.syndrome, 0);
        }
    }
}
