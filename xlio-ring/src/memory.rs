//! A ring with no device behind it, for tests, simulators and benchmarks.
//!
//! ```
//! use xlio_ring::memory::{MemoryOptions, MemoryRing};
//! use xlio_ring::{Ring, TxFrame};
//!
//! let (mut a, mut b) = MemoryRing::pair(&MemoryOptions::default());
//! a.transmit(&TxFrame { head: &[7; 60], payload: &[], offload: None }).unwrap();
//! a.flush();
//!
//! let mut batch = Vec::with_capacity(32);
//! b.receive(&mut batch);
//! assert_eq!(b.pool().bytes(batch[0].buf.span()), [7; 60]);
//! ```

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::{Capabilities, Flow, Offload, Pool, Ring, RxPiece, TxError, TxFrame};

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

struct Frame {
    bytes: Vec<u8>,
    /// The checksum work that is still to do.
    offload: Option<Offload>,
    segment_size: u16,
}

#[derive(Default)]
struct Queue {
    frames: VecDeque<Frame>,
    spare: Vec<Vec<u8>>,
}

impl Queue {
    fn buffer(&mut self) -> Vec<u8> {
        let mut bytes = self.spare.pop().unwrap_or_default();
        bytes.clear();
        bytes
    }
}

/// One direction of the link.
#[derive(Default)]
struct Wire {
    queue: Mutex<Queue>,
    /// How many frames at the front were flushed. The lock orders the frames themselves.
    flushed: AtomicUsize,
}

impl Wire {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One end of a link in memory. It receives every frame, steered or not, and cannot sleep.
pub struct MemoryRing {
    options: MemoryOptions,
    capabilities: Capabilities,
    pool: Pool,
    rx: Arc<Wire>,
    tx: Arc<Wire>,
    unflushed: usize,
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
            },
            pool: Pool::new(options.pool_limit),
            rx: Arc::default(),
            tx: Arc::default(),
            unflushed: 0,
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
        let mut queue = self.tx.lock();
        if self.tx.flushed.load(Relaxed) == 0 {
            return None;
        }
        self.tx.flushed.fetch_sub(1, Relaxed);
        let mut frame = queue.frames.pop_front()?;
        if let Some(offload) = frame.offload {
            offload.finish(&mut frame.bytes);
        }
        Some(frame.bytes)
    }

    /// Makes any bytes, up to [`Pool::MAX_BLOCK`], arrive as a frame. The queue's depth is ignored.
    pub fn inject(&mut self, frame: &[u8]) {
        let mut queue = self.rx.lock();
        let mut bytes = queue.buffer();
        bytes.extend_from_slice(&frame[..frame.len().min(Pool::MAX_BLOCK)]);
        let at = self.rx.flushed.fetch_add(1, Relaxed);
        queue.frames.insert(
            at,
            Frame {
                bytes,
                offload: None,
                segment_size: 0,
            },
        );
    }

    /// How many frames wait to be received.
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

    fn receive_flushed(&mut self, batch: &mut Vec<RxPiece>) {
        let mut queue = self.rx.lock();
        let size = self.options.piece_size;
        let mut taken = 0;
        for _ in 0..self.rx.flushed.load(Relaxed) {
            let room = (batch.capacity() - batch.len()).saturating_mul(size);
            let fits = |frame: &mut Frame| frame.bytes.len().max(1) <= room;
            let Some(mut frame) = queue.frames.pop_front_if(fits) else {
                break;
            };
            taken += 1;
            if let (Some(offload), false) = (frame.offload, self.options.checksum_ok) {
                offload.finish(&mut frame.bytes);
            }
            let first = batch.len();
            let mut rest = &frame.bytes[..];
            loop {
                let (piece, after) = rest.split_at(size.min(rest.len()));
                let Some(mut buf) = self.pool.alloc(piece.len()) else {
                    // Like a device without buffers, it drops the frame.
                    batch
                        .drain(first..)
                        .for_each(|piece| self.pool.release(piece.buf));
                    break;
                };
                self.pool.append(&mut buf, piece);
                rest = after;
                batch.push(RxPiece {
                    buf,
                    more: !rest.is_empty(),
                    checksum_ok: self.options.checksum_ok,
                    segment_size: frame.segment_size,
                    timestamp: 0,
                });
                if rest.is_empty() {
                    break;
                }
            }
            queue.spare.push(frame.bytes);
        }
        self.rx.flushed.fetch_sub(taken, Relaxed);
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

    fn transmit(&mut self, frame: &TxFrame<'_>) -> Result<(), TxError> {
        frame.check(&self.capabilities)?;
        let mut queue = self.tx.lock();
        if queue.frames.len() >= self.options.queue_depth {
            return Err(TxError::Full);
        }
        let mut bytes = queue.buffer();
        frame.gather(&self.pool, &mut bytes);
        let (offload, len) = (frame.offload, bytes.len());
        match offload.filter(|offload| offload.is_cut(len)) {
            Some(cut) if !self.options.coalesce => {
                for index in 0..cut.segments(len) {
                    let mut packet = queue.buffer();
                    cut.segment(&bytes, index, &mut packet);
                    queue.frames.push_back(Frame {
                        bytes: packet,
                        offload,
                        segment_size: 0,
                    });
                    self.unflushed += 1;
                }
                queue.spare.push(bytes);
            }
            whole => {
                let segment_size = whole.map_or(0, |offload| offload.segment_size);
                queue.frames.push_back(Frame {
                    bytes,
                    offload,
                    segment_size,
                });
                self.unflushed += 1;
            }
        }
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
