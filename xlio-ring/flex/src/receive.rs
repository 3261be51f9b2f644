//! Received frames, packed into one buffer on their way to their queues.

use crate::rate::Rate;
use crate::{MAX_FRAME, Model, flow_hash};

const STRIDE: usize = 64;

/// A receive completion.
#[derive(Clone, Copy)]
struct Arrival {
    start: u32,
    len: u16,
    queue: u16,
}

/// What became of the frames that a stage let in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// They reached their queue.
    pub admitted: u64,
    /// Of those that were spread by hash, how many had it from the adapter.
    pub hashed_by_adapter: u64,
    /// Their queue was over its rate.
    pub over_rate: u64,
    /// They were too large, had no such queue, or found the buffer full.
    pub refused: u64,
}

/// Where a [`Stage`](crate::Stage) puts the frames that it admits.
pub struct Inlet {
    buffer: Box<[u8]>,
    used: usize,
    arrivals: Vec<Arrival>,
    pub(crate) rates: Box<[Rate]>,
    pub(crate) counters: Counters,
    pub(crate) now: u64,
    pub(crate) hashed: AdapterHash,
}

/// The adapter's hash of the frame that is being admitted, or 0. The frame's place tells whether the
/// stage has passed that frame on, or a changed copy.
#[derive(Clone, Copy, Default)]
pub(crate) struct AdapterHash {
    pub start: usize,
    pub len: usize,
    pub hash: u32,
}

impl Inlet {
    pub(crate) fn new(model: &Model) -> Self {
        Self {
            buffer: vec![0; (model.buffers()[1] as usize).max(4 * MAX_FRAME) / STRIDE * STRIDE]
                .into(),
            used: 0,
            arrivals: Vec::with_capacity(
                (model.descriptors()[1] as usize)
                    .next_power_of_two()
                    .max(64),
            ),
            rates: vec![Rate::default(); model.queues()].into(),
            counters: Counters::default(),
            now: 0,
            hashed: AdapterHash::default(),
        }
    }

    /// Puts a frame in the queue of its [flow](flow_hash), and says whether it was taken.
    pub fn spread(&mut self, frame: &[u8]) -> bool {
        let AdapterHash { start, len, hash } = self.hashed;
        let is_known = hash != 0 && (frame.as_ptr().addr(), frame.len()) == (start, len);
        self.counters.hashed_by_adapter += u64::from(is_known);
        self.put(
            if is_known { hash } else { flow_hash(frame) } as usize % self.rates.len(),
            frame,
        )
    }

    /// Puts a frame in a queue, and says whether it was taken. There is room for one of any size
    /// each time that a stage is asked.
    pub fn put(&mut self, queue: usize, frame: &[u8]) -> bool {
        let room = self.buffer.get_mut(self.used..self.used + frame.len());
        let fits = frame.len() <= MAX_FRAME && self.arrivals.len() < self.arrivals.capacity();
        let Some((room, rate)) = room.zip(self.rates.get_mut(queue)).filter(|_| fits) else {
            self.counters.refused += 1;
            return false;
        };
        if rate.take(frame.len(), self.now).is_err() {
            self.counters.over_rate += 1;
            return false;
        }
        room.copy_from_slice(frame);
        self.arrivals.push(Arrival {
            start: self.used as u32,
            len: frame.len() as u16,
            queue: queue as u16,
        });
        self.used += frame.len().next_multiple_of(STRIDE);
        self.counters.admitted += 1;
        true
    }

    pub(crate) fn is_low(&self) -> bool {
        self.used + MAX_FRAME > self.buffer.len() || self.arrivals.len() == self.arrivals.capacity()
    }

    pub(crate) fn drain(&mut self, mut each: impl FnMut(usize, &[u8])) {
        self.used = 0;
        for arrival in self.arrivals.drain(..) {
            each(
                arrival.queue.into(),
                &self.buffer[arrival.start as usize..][..arrival.len.into()],
            );
        }
    }
}

impl std::fmt::Debug for Inlet {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.counters.fmt(f)
    }
}
