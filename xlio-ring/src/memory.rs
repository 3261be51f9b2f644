//! A ring with no device behind it, for tests, simulators and benchmarks.
//!
//! ```
//! use xlio_ring::memory::{MemoryOptions, MemoryRing};
//! use xlio_ring::{Ring, TxFrame};
//!
//! let (mut a, mut b) = MemoryRing::pair(&MemoryOptions::default());
//! a.transmit(&TxFrame::new(&[7; 60], &[], None)).unwrap();
//! a.flush();
//!
//! let mut batch = Vec::with_capacity(32);
//! b.receive(&mut batch);
//! assert_eq!(b.pool().bytes(batch[0].buf.span()), [7; 60]);
//! ```

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spin::mutex::SpinMutex;
use spin::relax::Yield;

use crate::{Buf, Capabilities, Flow, Offload, OwnedPool, Pool, Ring, RxPiece, TxError, TxFrame};

/// What a [`MemoryRing`] pretends to be.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MemoryOptions {
    /// [`Capabilities::max_tso`]. Default 0.
    pub max_tso: usize,
    /// Frames with a segment size reach the peer whole, as on veth. Default: cut into packets.
    pub coalesce: bool,
    /// Received frames are cut into pieces of this many bytes, at least 256. Default: one piece.
    pub piece_size: usize,
    /// Received frames say [`RxPiece::checksum_ok`], and their checksums may be unfinished.
    pub checksum_ok: bool,
    /// With this many frames unread, `transmit` says [`TxError::Full`]. Default 1024.
    pub queue_depth: usize,
    /// [`Capabilities::max_tx_spans`]. Default 8.
    pub max_tx_spans: usize,
    /// [`Capabilities::exclusive`]. Default false.
    pub exclusive: bool,
    /// The limit of each ring's pool. Default 64 MiB.
    pub pool_limit: usize,
}

impl Default for MemoryOptions {
    fn default() -> Self {
        Self {
            max_tso: 0,
            coalesce: false,
            piece_size: Pool::MAX_BLOCK,
            checksum_ok: false,
            queue_depth: 1024,
            max_tx_spans: 8,
            exclusive: false,
            pool_limit: 64 << 20,
        }
    }
}

#[derive(Default)]
struct Frame {
    /// Only grows. The first `len` bytes count.
    bytes: Vec<u8>,
    len: usize,
    /// The checksum work that is still to do.
    offload: Option<Offload>,
    segment_size: u16,
}

/// The frames from `head` to `tail`. The other slots keep their buffers for reuse.
#[derive(Default)]
struct Queue {
    slots: Vec<Frame>,
    head: usize,
    tail: usize,
}

impl Queue {
    /// Adds a frame, whose bytes the caller writes.
    #[inline(always)]
    fn push(&mut self, len: usize, offload: Option<Offload>, segment_size: u16) -> &mut [u8] {
        let slot = self.tail;
        let frame = if self
            .slots
            .get(slot)
            .is_some_and(|frame| frame.bytes.len() >= len)
        {
            self.tail += 1;
            &mut self.slots[slot]
        } else {
            self.make_room(len)
        };
        (frame.len, frame.offload, frame.segment_size) = (len, offload, segment_size);
        &mut frame.bytes[..len]
    }

    #[cold]
    fn make_room(&mut self, len: usize) -> &mut Frame {
        if self.tail == self.slots.len() {
            if self.head > self.slots.len() / 2 {
                self.slots.rotate_left(self.head);
                (self.head, self.tail) = (0, self.tail - self.head);
            } else {
                self.slots.push(Frame::default());
            }
        }
        let frame = &mut self.slots[self.tail];
        self.tail += 1;
        frame.bytes.resize(len.max(frame.bytes.len()), 0);
        frame
    }

    #[inline(always)]
    fn pop(&mut self) {
        self.head += 1;
        if self.head == self.tail {
            (self.head, self.tail) = (0, 0);
        }
    }
}

/// One direction of the link.
#[derive(Default)]
struct Wire {
    /// It is seldom shared between threads, and then held only for a copy.
    queue: SpinMutex<Queue, Yield>,
    /// How many frames at the front were flushed. The lock orders the frames themselves.
    flushed: AtomicUsize,
}

/// One end of a link in memory. It receives every frame, steered or not, and cannot sleep.
pub struct MemoryRing {
    options: MemoryOptions,
    capabilities: Capabilities,
    pool: OwnedPool,
    rx: Arc<Wire>,
    tx: Arc<Wire>,
    unflushed: usize,
    uncut: Vec<u8>,
    packet: Vec<u8>,
    flows: BTreeMap<Flow, usize>,
    failure: Option<io::ErrorKind>,
}

impl MemoryRing {
    /// A ring whose link is the caller: see [`Self::take_sent`] and [`Self::inject`].
    pub fn new(options: &MemoryOptions) -> Self {
        let piece_size = options.piece_size.clamp(256, Pool::MAX_BLOCK);
        Self {
            options: MemoryOptions {
                piece_size,
                ..*options
            },
            capabilities: Capabilities {
                max_tso: options.max_tso,
                max_tx_spans: options.max_tx_spans,
                max_rx_pieces: Pool::MAX_BLOCK.div_ceil(piece_size),
                exclusive: options.exclusive,
                ..Capabilities::default()
            },
            pool: OwnedPool::new(options.pool_limit),
            rx: Arc::default(),
            tx: Arc::default(),
            unflushed: 0,
            uncut: Vec::new(),
            packet: Vec::new(),
            flows: BTreeMap::new(),
            failure: None,
        }
    }

    /// Two rings, each of which receives what the other flushes.
    pub fn pair(options: &MemoryOptions) -> (Self, Self) {
        let (a, mut b) = (Self::new(options), Self::new(options));
        (b.rx, b.tx) = (a.tx.clone(), a.rx.clone());
        (a, b)
    }

    /// Takes the oldest flushed frame off the link, with its checksum finished.
    pub fn take_sent(&mut self) -> Option<Vec<u8>> {
        let mut queue = self.tx.queue.lock();
        if self.tx.flushed.load(Relaxed) == 0 {
            return None;
        }
        self.tx.flushed.fetch_sub(1, Relaxed);
        let head = queue.head;
        let Frame {
            mut bytes,
            len,
            offload,
            ..
        } = std::mem::take(&mut queue.slots[head]);
        queue.pop();
        bytes.truncate(len);
        if let Some(offload) = offload {
            offload.finish(&mut bytes);
        }
        Some(bytes)
    }

    /// Makes any bytes, up to [`Pool::MAX_BLOCK`], arrive as a frame. The queue's depth is ignored.
    pub fn inject(&mut self, frame: &[u8]) {
        let mut queue = self.rx.queue.lock();
        let len = frame.len().min(Pool::MAX_BLOCK);
        queue.push(len, None, 0).copy_from_slice(&frame[..len]);
        // Ahead of those that the peer has yet to flush.
        let unflushed = queue.head + self.rx.flushed.fetch_add(1, Relaxed)..queue.tail;
        queue.slots[unflushed].rotate_right(1);
    }

    /// How many frames wait to be received.
    #[inline]
    pub fn pending(&self) -> usize {
        self.rx.flushed.load(Relaxed)
    }

    /// The flows that are steered now.
    pub fn steered(&self) -> impl Iterator<Item = &Flow> {
        self.flows.keys()
    }

    /// Makes [`Ring::failure`] report an error from now on.
    pub fn fail(&mut self, kind: io::ErrorKind) {
        self.failure = Some(kind);
    }

    #[inline(always)]
    fn receive_flushed(&mut self, batch: &mut Vec<RxPiece>) {
        let (wire, options, pool) = (&*self.rx, &self.options, &mut self.pool);
        let queue = &mut *wire.queue.lock();
        while let Some(frame) = queue.slots.get_mut(queue.head)
            && wire.flushed.load(Relaxed) > 0
            && batch.len() < batch.capacity()
        {
            if !options.checksum_ok
                && let Some(offload) = frame.offload.take()
            {
                offload.finish(&mut frame.bytes[..frame.len]);
            }
            if frame.len > options.piece_size {
                if !frame.arrive_in_pieces(pool, options, batch) {
                    break;
                }
            // Like a device without buffers, it drops a frame for which the pool has no room.
            } else if let Some(buf) = pool.store_if_room(&frame.bytes[..frame.len]) {
                batch.push(frame.piece(buf, false, options));
            }
            queue.pop();
            if wire.flushed.fetch_sub(1, Relaxed) == 1 {
                break;
            }
        }
    }

    #[inline(never)]
    fn transmit_segments(&mut self, frame: &TxFrame<'_>, offload: Offload) -> Result<(), TxError> {
        let mut queue = self.tx.queue.lock();
        if queue.tail - queue.head >= self.options.queue_depth {
            return Err(TxError::Full);
        }
        self.uncut.clear();
        frame.gather(&self.pool, &mut self.uncut);
        for index in 0..offload.segments(self.uncut.len()) {
            offload.segment(&self.uncut, index, &mut self.packet);
            queue
                .push(self.packet.len(), Some(offload), 0)
                .copy_from_slice(&self.packet);
            self.unflushed += 1;
        }
        Ok(())
    }
}

impl Frame {
    #[inline(always)]
    fn piece(&self, buf: Buf, more: bool, options: &MemoryOptions) -> RxPiece {
        RxPiece {
            buf,
            more,
            checksum_ok: options.checksum_ok,
            segment_size: self.segment_size,
            timestamp: 0,
            flow_tag: 0,
            flow_hash: 0,
        }
    }

    /// False if the batch has no room for them all.
    #[inline(never)]
    fn arrive_in_pieces(
        &self,
        pool: &mut Pool,
        options: &MemoryOptions,
        batch: &mut Vec<RxPiece>,
    ) -> bool {
        let (first, mut pieces) = (
            batch.len(),
            self.bytes[..self.len].chunks(options.piece_size),
        );
        if pieces.len() > batch.capacity() - first {
            return false;
        }
        while let Some(piece) = pieces.next() {
            let Some(buf) = pool.store_if_room(piece) else {
                batch
                    .drain(first..)
                    .for_each(|piece| pool.release(piece.buf));
                break;
            };
            batch.push(self.piece(buf, pieces.len() > 0, options));
        }
        true
    }
}

impl Ring for MemoryRing {
    #[inline]
    fn capabilities(&self) -> Capabilities {
        self.capabilities
    }

    #[inline]
    fn pool(&self) -> &Pool {
        &self.pool
    }

    #[inline]
    fn pool_mut(&mut self) -> &mut Pool {
        &mut self.pool
    }

    #[inline]
    fn receive(&mut self, batch: &mut Vec<RxPiece>) {
        if self.pending() > 0 {
            self.receive_flushed(batch);
        }
    }

    #[inline(always)]
    fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        let len = frame.check(&self.capabilities)?;
        let cut = frame.offload.filter(|offload| offload.is_cut(len));
        if let (Some(offload), false) = (cut, self.options.coalesce) {
            return self.transmit_segments(frame, offload);
        }
        let mut queue = self.tx.queue.lock();
        if queue.tail - queue.head >= self.options.queue_depth {
            return Err(TxError::Full);
        }
        let segment_size = cut.map_or(0, |offload| offload.segment_size);
        frame.copy_to(&self.pool, queue.push(len, frame.offload, segment_size));
        self.unflushed += 1;
        Ok(())
    }

    #[inline]
    fn flush(&mut self) {
        if self.unflushed > 0 {
            self.tx.flushed.fetch_add(self.unflushed, Relaxed);
            self.unflushed = 0;
        }
    }

    fn steer(&mut self, flow: &Flow) -> io::Result<()> {
        *self.flows.entry(*flow).or_default() += 1;
        Ok(())
    }

    fn unsteer(&mut self, flow: &Flow) -> io::Result<()> {
        let count = self.flows.get_mut(flow).ok_or(io::ErrorKind::NotFound)?;
        *count -= 1;
        if *count == 0 {
            self.flows.remove(flow);
        }
        Ok(())
    }

    fn arm(&mut self) -> Option<RawFd> {
        None
    }

    fn failure(&mut self) -> Option<io::Error> {
        self.failure.map(io::Error::from)
    }
}
