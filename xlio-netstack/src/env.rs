//! What all sockets of a stack share.

use std::collections::VecDeque;

use xlio_ring::{Offload, Pool, Ring, TxError, TxFrame};

use crate::sack::reassembly::Run;
use crate::sack::scoreboard::Sent;
use crate::secret::Secret;
use crate::store::{Arena, Chunks, Fifo, Key, Memory, Wheel};
use crate::time::MILLISECOND;
use crate::wire::{Headers, Seq};
use crate::{Counters, Instant};

/// How many resets and other frames that no connection would send again may wait for room in the ring.
const MAX_POSTPONED: usize = 256;

/// The ring has no room now.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RingFull;

/// A socket that has an event to report.
#[derive(Clone, Copy)]
pub(crate) enum Source {
    Connection(Key),
    Listener(Key),
    Udp(Key),
}

pub(crate) struct Env<R> {
    pub ring: R,
    /// Never runs backwards, even if the caller's threads read their clocks out of order.
    pub now: u64,
    pub max_tso: u32,
    pub max_tx_spans: usize,
    pub nodelay_threshold: u32,
    pub coalesces_acks: bool,
    pub secret: Secret,
    pub counters: Counters,
    pub chunks: Chunks,
    pub sent: Arena<Sent>,
    pub runs: Arena<Run>,
    pub record_ends: Arena<Seq>,
    /// One entry for each connection, by its index.
    pub wheel: Wheel,
    /// Connections that may have something to send.
    pub work: Fifo<Key>,
    pub events: Fifo<Source>,
    pub postponed: VecDeque<(Headers, Option<Offload>)>,
    #[cfg(test)]
    pub fast_paths: bool,
}

impl<R: Ring> Env<R> {
    pub fn new(ring: R, secret: &[u8; 16], now: Instant) -> Self {
        let capabilities = ring.capabilities();
        Self {
            ring,
            now: now.as_nanos(),
            max_tso: capabilities.max_tso.min(65_535) as u32,
            max_tx_spans: capabilities.max_tx_spans.max(1),
            nodelay_threshold: 0,
            coalesces_acks: false,
            secret: Secret::new(secret),
            counters: Counters::default(),
            chunks: Arena::default(),
            sent: Arena::default(),
            runs: Arena::default(),
            record_ends: Arena::default(),
            wheel: Wheel::new(now.as_nanos()),
            work: Fifo::new(Key::default()),
            events: Fifo::new(Source::Connection(Key::default())),
            postponed: VecDeque::new(),
            #[cfg(test)]
            fast_paths: true,
        }
    }

    #[inline]
    pub fn advance(&mut self, now: Instant) {
        if now.as_nanos() > self.now {
            self.now = now.as_nanos();
        }
    }

    /// A test turns the fast paths off, to compare them with the general code.
    #[inline(always)]
    pub fn uses_fast_paths(&self) -> bool {
        #[cfg(test)]
        return self.fast_paths;
        #[cfg(not(test))]
        true
    }

    /// The clock behind TCP timestamps.
    #[inline]
    pub fn millis(&self) -> u32 {
        (self.now / MILLISECOND) as u32
    }

    #[inline]
    pub fn pool(&self) -> &Pool {
        self.ring.pool()
    }

    #[inline]
    pub fn memory(&mut self) -> Memory<'_> {
        Memory {
            pool: self.ring.pool_mut(),
            chunks: &mut self.chunks,
        }
    }

    /// Queues a frame. One that the ring will never take is counted, and lost as on the wire.
    #[inline(always)]
    pub fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), RingFull> {
        match self.ring.transmit(frame) {
            Ok(()) => {
                self.counters.frames_out += 1;
                Ok(())
            }
            Err(_) => self.transmit_again(frame),
        }
    }

    #[cold]
    fn transmit_again(&mut self, frame: &TxFrame<'_>) -> Result<(), RingFull> {
        self.ring.flush();
        match self.ring.transmit(frame) {
            Ok(()) => self.counters.frames_out += 1,
            Err(TxError::Full) => {
                self.counters.ring_full += 1;
                return Err(RingFull);
            }
            Err(_) => self.counters.tx_dropped += 1,
        }
        Ok(())
    }

    /// Sends a frame of headers alone that nobody will retry, such as a reset.
    pub fn transmit_or_postpone(&mut self, frame: &TxFrame<'_>) {
        if self.transmit(frame).is_ok() {
            return;
        }
        match Headers::try_from(frame.head) {
            Ok(head) if self.postponed.len() < MAX_POSTPONED => {
                self.postponed.push_back((head, frame.offload));
            }
            _ => self.counters.tx_dropped += 1,
        }
    }

    #[cold]
    pub fn transmit_postponed(&mut self) -> Result<(), RingFull> {
        while let Some((head, offload)) = self.postponed.front().cloned() {
            self.transmit(&TxFrame::new(&head, &[], offload))?;
            self.postponed.pop_front();
        }
        Ok(())
    }
}
