//! Transmission on the first queue's socket, from chunks that are set aside for it.

use std::sync::Arc;
use std::{io, ptr, slice};

use libc::xdp_desc;

use super::CHUNK;
use super::queue::{Kind, Queue};
use crate::linux::sys::{Fd, errno};
use crate::pool::mapping::Mapping;
use crate::{Pool, RingStats, TxError, TxFrame};

pub const TX_CHUNKS: usize = 256;

pub struct Transmitter {
    tx: Queue<xdp_desc>,
    completion: Queue<u64>,
    /// Addresses of the chunks that the kernel does not have.
    free: Vec<u64>,
    /// Frames that the kernel has not been told of.
    queued: u64,
    /// The kernel has to be told again.
    stalled: bool,
    scratch: Vec<u8>,
    umem: Arc<Mapping>,
}

impl Transmitter {
    /// `umem` has [`TX_CHUNKS`] chunks from number `first` on.
    pub fn map(socket: &Fd, umem: Arc<Mapping>, first: usize) -> io::Result<Self> {
        Ok(Self {
            tx: Queue::map(socket, Kind::Tx, TX_CHUNKS)?,
            completion: Queue::map(socket, Kind::Completion, TX_CHUNKS)?,
            free: (first..first + TX_CHUNKS)
                .map(|chunk| (chunk * CHUNK) as u64)
                .collect(),
            queued: 0,
            stalled: false,
            scratch: Vec::with_capacity(4 * CHUNK),
            umem,
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queued == 0 && !self.stalled
    }

    /// Queues a checked frame of `len` bytes that needs no segmentation.
    pub fn push(&mut self, frame: &TxFrame<'_>, len: usize, pool: &Pool) -> Result<(), TxError> {
        if self.free.len() * CHUNK < len {
            self.reap();
            if self.free.len() * CHUNK < len {
                self.stalled = self.tx.outstanding() > 0;
                return Err(TxError::Full);
            }
        }
        if len <= CHUNK
            && let Some(addr) = self.free.pop()
        {
            // SAFETY: a free chunk is ours, lies in the mapping, and holds `len` bytes.
            let chunk =
                unsafe { slice::from_raw_parts_mut(self.umem.start().add(addr as usize), len) };
            frame.finish_to(pool, chunk);
            self.tx.push(xdp_desc {
                addr,
                len: len as u32,
                options: 0,
            });
            self.queued += 1;
            return Ok(());
        }
        self.scratch.resize(len, 0);
        frame.finish_to(pool, &mut self.scratch);
        let mut left = self.scratch.len();
        for (piece, addr) in self
            .scratch
            .chunks(CHUNK)
            .map_while(|piece| Some((piece, self.free.pop()?)))
        {
            // SAFETY: a free chunk is ours, lies in the mapping, and is as large as a piece.
            unsafe {
                ptr::copy_nonoverlapping(
                    piece.as_ptr(),
                    self.umem.start().add(addr as usize),
                    piece.len(),
                )
            };
            left -= piece.len();
            let options = if left > 0 { libc::XDP_PKT_CONTD } else { 0 };
            self.tx.push(xdp_desc {
                addr,
                len: piece.len() as u32,
                options,
            });
        }
        self.queued += 1;
        Ok(())
    }

    pub fn flush(&mut self, socket: &Fd, stats: &mut RingStats) {
        self.tx.publish();
        stats.tx_frames += std::mem::take(&mut self.queued);
        self.stalled = false;
        // The driver sets its flag and then looks at the queue; we do the reverse.
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        while self.tx.needs_wakeup() {
            let before = self.tx.outstanding();
            match socket.send(&[]).map_err(|error| errno(&error)) {
                Ok(_) => break,
                // In copy mode: the device dropped a frame.
                Err(libc::EBUSY) => {
                    stats.tx_frames = stats.tx_frames.saturating_sub(1);
                    stats.tx_drops += 1;
                }
                // In copy mode, one call sends 32 frames.
                Err(libc::EAGAIN | libc::ENOBUFS) => {}
                // The interface is down. The frames leave at a `retry` after it is up.
                Err(_) => break,
            }
            let after = self.tx.outstanding();
            if after == 0 || after == before {
                self.stalled = after > 0;
                break;
            }
        }
        self.reap();
    }

    /// Has the next flush wake the driver, if frames still wait for it. A driver ignores a wake-up
    /// while it resets or has no carrier.
    pub fn retry(&mut self) {
        self.stalled |= self.tx.outstanding() > 0;
    }

    fn reap(&mut self) {
        let count = self.completion.available();
        self.free
            .extend((0..count).map(|i| self.completion.peek(i)));
        self.completion.consume(count);
    }
}
