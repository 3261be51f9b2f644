//! Reading the adapter's clock through a send queue, where its register cannot be mapped.
//!
//! Linux maps the register only if pages have 4 KiB, and many AArch64 servers have 64 KiB. But each
//! CQE has a timestamp, and an idle queue executes a NOP as soon as its doorbell is rung.

use std::time::{Duration, Instant};

use xlio_verbs::mlx5::Layout;
use xlio_verbs::raw::{SendLimits, SendQueue};
use xlio_verbs::{CompletionChannel, ProtectionDomain, Result};

use super::barrier;
use super::clock::system_time;
use super::completions::{Completions, SENT};
use super::descriptor::{BLOCK, SIGNAL};

/// A doorbell that took longer was interrupted, so its time is not known well.
const MAX_DOORBELL_NANOS: u64 = 50_000;

pub struct ClockQueue {
    layout: Layout,
    /// NOPs posted so far. At most one is under way.
    posted: u16,
    /// The system's time before and after the doorbell of the one that is.
    rung: Option<(u64, u64)>,
    _queue: SendQueue,
    completions: Completions,
}

// SAFETY: the pointers lead into the queue that it keeps, and are written only through `&mut`.
unsafe impl Send for ClockQueue {}
// SAFETY: as above.
unsafe impl Sync for ClockQueue {}

impl ClockQueue {
    pub fn new(domain: &ProtectionDomain, port: u8, channel: &CompletionChannel) -> Result<Self> {
        let completions = Completions::new(domain.device(), 4, channel)?;
        let mut limits = SendLimits::default();
        (limits.requests, limits.segments) = (4, 1);
        let queue = SendQueue::new(domain, port, &completions.queue, limits)?;
        Ok(Self {
            layout: Layout::of_send_queue(&queue)?,
            posted: 0,
            rung: None,
            _queue: queue,
            completions,
        })
    }

    /// The adapter's ticks and the system's nanoseconds at one moment, if they come within `limit`.
    /// Otherwise the next call has them.
    pub fn read(&mut self, limit: Duration) -> Option<(u64, u64)> {
        let start = Instant::now();
        while start.elapsed() < limit {
            let (before, after) = self.rung.unwrap_or_else(|| self.post_nop());
            let Some(cqe) = self.completions.cursor.peek() else {
                std::thread::yield_now();
                continue;
            };
            // After an error the queue only flushes, so the CQE stays where it is.
            let ticks = cqe.is(SENT).then(|| cqe.ticks())?;
            self.completions.discard();
            self.rung = None;
            if after.wrapping_sub(before) < MAX_DOORBELL_NANOS {
                return Some((ticks, after));
            }
        }
        None
    }

    fn post_nop(&mut self) -> (u64, u64) {
        // Only a control segment: the WQE's index, opcode 0, the queue's number, and one unit.
        let mut wqe = [0; 16];
        wqe[1..3].copy_from_slice(&self.posted.to_be_bytes());
        wqe[4..8].copy_from_slice(&(self.layout.number << 8 | 1).to_be_bytes());
        wqe[SIGNAL.0] = SIGNAL.1;
        let slot = usize::from(self.posted) % self.layout.count as usize;
        let twin = usize::from(self.posted % 2) * self.layout.twin;
        self.posted = self.posted.wrapping_add(1);
        let before = system_time();
        // SAFETY: the queue is idle, and the block, the record's second word and both registers are its own.
        unsafe {
            let block = self.layout.entries.add(slot * BLOCK);
            block.cast::<[u8; 16]>().write(wqe);
            barrier::to_device();
            (self.layout.record.add(1)).write_volatile(u32::from(self.posted).to_be());
            barrier::ring(
                self.layout.register.byte_add(twin),
                block.cast::<u64>().read(),
            );
        }
        *self.rung.insert((before, system_time()))
    }
}
