//! A stage that owns a ring's queues directly, with no sockets.

use std::io;
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use xlio_ring::{Flow, Ring, RxPiece};

use crate::receive::AdapterHash;
use crate::schedule::Scheduler;
use crate::{Counters, Inlet, MAX_FRAME, Model, Transmit};

/// Work that is done inline, on each frame of a ring.
pub trait Stage {
    /// Gets a frame before it has a queue, to drop it, change it, or choose its queue.
    fn admit(&mut self, frame: &[u8], inlet: &mut Inlet) {
        inlet.spread(frame);
    }

    /// Gets each queue's frames in order.
    fn process(&mut self, queue: usize, frame: &[u8], out: &mut Transmit);
}

/// A ring with virtual queues in both directions. Nothing happens unless it is [polled](Self::poll).
pub struct Pipeline<R: Ring> {
    ring: R,
    transmit: Transmit,
    scheduler: Scheduler,
    inlet: Inlet,
    batch: Vec<RxPiece>,
    /// A frame that comes in pieces.
    joined: Vec<u8>,
    start: Instant,
}

impl<R: Ring> Pipeline<R> {
    /// Takes over a ring. Fails if that cannot register the pool's memory.
    pub fn new(mut ring: R, model: &Model) -> io::Result<Self> {
        let (transmit, pieces) = (Transmit::new(model), ring.capabilities().max_rx_pieces);
        Ok(Self {
            scheduler: Scheduler::new(&mut ring, &transmit)?,
            ring,
            transmit,
            inlet: Inlet::new(model),
            batch: Vec::with_capacity(pieces.max(64)),
            joined: Vec::with_capacity(if pieces > 1 { MAX_FRAME + 1 } else { 0 }),
            start: Instant::now(),
        })
    }

    /// The ring.
    pub fn ring(&self) -> &R {
        &self.ring
    }

    /// As [`Ring::steer`].
    pub fn steer(&mut self, flow: &Flow) -> io::Result<()> {
        self.ring.steer(flow)
    }

    /// As [`Ring::unsteer`].
    pub fn unsteer(&mut self, flow: &Flow) -> io::Result<()> {
        self.ring.unsteer(flow)
    }

    /// As [`Ring::failure`]. Call it about twice a second: on `mlx5` it also follows a bond's failover.
    pub fn failure(&mut self) -> Option<io::Error> {
        self.ring.failure()
    }

    /// The transmit queues, to push frames from outside a stage.
    pub fn transmit(&mut self) -> &mut Transmit {
        &mut self.transmit
    }

    /// What became of received frames.
    pub fn counters(&self) -> Counters {
        self.inlet.counters
    }

    /// Drops what a queue receives beyond `kbps` kbit/s, before it is processed. 0 lifts the limit.
    ///
    /// # Panics
    /// If there is no such queue.
    pub fn limit_receiving(&mut self, queue: usize, kbps: u32) {
        self.inlet.rates[queue].kbps = kbps;
    }

    /// Holds a queue's frames back to `kbps` kbit/s, and says whether the adapter does that. It can
    /// when it paces, and its send queue is this one's alone. 0 lifts the limit.
    ///
    /// # Panics
    /// If there is no such queue.
    pub fn limit_sending(&mut self, queue: usize, kbps: u32) -> bool {
        let is_alone = self.transmit.queues() == 1 && queue == 0;
        // A refusal must not leave an earlier rate in force.
        let is_paced = is_alone
            && self
                .ring
                .pace(kbps)
                .inspect_err(|_| _ = self.ring.pace(0))
                .is_ok();
        self.transmit.queues[queue].rate.kbps = if is_paced { 0 } else { kbps };
        is_paced
    }

    /// Passes a batch of frames through `stage`, and sends what is due. Says how many it received.
    pub fn poll(&mut self, stage: &mut impl Stage, now: Instant) -> usize {
        let Self {
            ring,
            transmit,
            inlet,
            joined,
            ..
        } = self;
        inlet.now = now.saturating_duration_since(self.start).as_nanos() as u64;
        ring.receive(&mut self.batch);
        self.scheduler.reap(ring, transmit);
        let mut frames = 0;
        for piece in self.batch.drain(..) {
            let mut frame = ring.pool().bytes(piece.buf.span());
            if piece.more || !joined.is_empty() {
                joined.extend(&frame[..frame.len().min(MAX_FRAME + 1 - joined.len())]);
                frame = joined;
            }
            if !piece.more {
                inlet.hashed = AdapterHash {
                    start: frame.as_ptr().addr(),
                    len: frame.len(),
                    hash: piece.flow_hash,
                };
                match frame.len() {
                    ..=MAX_FRAME => stage.admit(frame, inlet),
                    _ => inlet.counters.refused += 1,
                }
                joined.clear();
                frames += 1;
            }
            ring.pool_mut().release(piece.buf);
            if inlet.is_low() {
                inlet.drain(|queue, frame| stage.process(queue, frame, transmit));
            }
        }
        inlet.drain(|queue, frame| stage.process(queue, frame, transmit));
        self.scheduler.post(ring, transmit, inlet.now);
        self.scheduler.reap(ring, transmit);
        frames
    }

    /// Prepares to sleep after a poll: until the descriptor is readable, or the time has come.
    /// `None` means that there is work already, or that the ring cannot sleep.
    pub fn arm(&mut self) -> Option<(RawFd, Option<Instant>)> {
        let due = self
            .scheduler
            .due(self.inlet.now)
            .map(|due| self.start + Duration::from_nanos(due));
        Some((self.ring.arm()?, due))
    }
}

impl<R: Ring> std::fmt::Debug for Pipeline<R> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Pipeline")
            .field(&self.transmit)
            .field(&self.inlet)
            .finish()
    }
}
