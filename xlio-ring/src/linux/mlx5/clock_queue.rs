//! Reading the adapter's clock through a send queue, where its register cannot be mapped.
//!
//! Linux maps the register only if pages have 4 KiB, and many AArch64 servers have 64 KiB. But each
//! CQE has a timestamp, and an idle queue executes a NOP as soon as its doorbell is rung.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use xlio_verbs::mlx5::{Adapter, Layout};
use xlio_verbs::raw::{SendLimits, SendQueue};
use xlio_verbs::{CompletionChannel, Result};

use super::barrier;
use super::cq::{Cq, SENT};
use super::wqe::{CQ_UPDATE, FM_CE_SE, WQEBB};

/// A doorbell that took longer was interrupted, so its time is not known well.
const MAX_DOORBELL_NANOS: u64 = 50_000;

/// Nanoseconds since 1970.
pub fn system_time() -> u64 {
    (SystemTime::now().duration_since(UNIX_EPOCH)).map_or(0, |time| time.as_nanos() as u64)
}

pub struct ClockQueue {
    layout: Layout,
    /// NOPs posted so far. At most one is under way.
    posted: u16,
    /// The system's time before and after the doorbell of the one that is.
    rung: Option<(u64, u64)>,
    _queue: SendQueue,
    cq: Cq,
}

// SAFETY: the pointers lead into the queue that it keeps, and are written only through `&mut`.
unsafe impl Send for ClockQueue {}
// SAFETY: as above.
unsafe impl Sync for ClockQueue {}

impl ClockQueue {
    pub fn new(adapter: &impl Adapter, port: u8, channel: &CompletionChannel) -> Result<Self> {
        let cq = Cq::new(adapter, 4, channel)?;
        let mut limits = SendLimits::default();
        (limits.requests, limits.segments) = (4, 1);
        let (queue, layout) = adapter.send_queue(port, &cq.queue, limits)?;
        Ok(Self {
            layout,
            posted: 0,
            rung: None,
            _queue: queue,
            cq,
        })
    }

    /// The adapter's ticks and the system's nanoseconds at one moment, if they come within `limit`.
    /// Otherwise the next call has them.
    pub fn read(&mut self, limit: Duration) -> Option<(u64, u64)> {
        let start = Instant::now();
        while start.elapsed() < limit {
            let (before, after) = self.rung.unwrap_or_else(|| self.post_nop());
            let Some(cqe) = self.cq.cursor.peek() else {
                std::thread::yield_now();
                continue;
            };
            // After an error the queue only flushes, so the CQE stays where it is.
            let ticks = cqe.is(SENT).then(|| cqe.ticks())?;
            self.cq.discard();
            self.rung = None;
            if after.wrapping_sub(before) < MAX_DOORBELL_NANOS {
                return Some((ticks, after));
            }
        }
        None
    }

    fn post_nop(&mut self) -> (u64, u64) {
        // Only a control segment: the WQE's index, opcode NOP (0), the SQ's number, and a DS count of 1.
        let mut wqe = [0; 16];
        wqe[1..3].copy_from_slice(&self.posted.to_be_bytes());
        wqe[4..8].copy_from_slice(&(self.layout.number << 8 | 1).to_be_bytes());
        wqe[FM_CE_SE] = CQ_UPDATE;
        let slot = usize::from(self.posted) % self.layout.count as usize;
        let half = usize::from(self.posted % 2) * self.layout.blueflame_size;
        self.posted = self.posted.wrapping_add(1);
        let before = system_time();
        // SAFETY: the queue is idle, and the WQEBB, the doorbell record and both halves of the register are its own.
        unsafe {
            let block = self.layout.entries.add(slot * WQEBB);
            block.cast::<[u8; 16]>().write(wqe);
            barrier::to_device();
            (self.layout.doorbell_record.add(1)).write_volatile(u32::from(self.posted).to_be());
            barrier::ring_doorbell(
                self.layout.doorbell.byte_add(half),
                block.cast::<u64>().read(),
            );
        }
        *self.rung.insert((before, system_time()))
    }
}
