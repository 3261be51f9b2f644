//! How many frames the native XDP program has redirected on each queue.
//!
//! A driver publishes redirected frames only at the end of its NAPI poll, so some may still be on their
//! way when a flow is removed. Comparing this count with a socket's own says when they have arrived.
//! An RCU grace period would prove the same, but takes milliseconds.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use super::receiver::Receiver;
use crate::linux::steering::bpf::Map;
use crate::linux::steering::program::COUNT_KEY_SHIFT;
use crate::linux::sys::Fd;
use crate::pool::mapping::{self, Mapping};

/// From one queue's count to the next. Linux pads an array's values to 8 bytes.
const STRIDE: usize = 8 << COUNT_KEY_SHIFT;
/// A poll takes microseconds, unless its CPU is stalled.
const MAX_WAIT: Duration = Duration::from_millis(100);

pub(super) struct Redirects {
    counts: Mapping,
    /// Each queue's frames that a wait has given up on. Linux counts no drop for a socket that it has unbound.
    lost: Vec<u32>,
}

impl Redirects {
    /// The map in which the program counts.
    pub(super) fn create(queues: u32, min_fd: RawFd) -> io::Result<Fd> {
        Ok(Map::<u32>::mappable_array(queues << COUNT_KEY_SHIFT, min_fd)?.0)
    }

    /// Needs no privilege.
    pub(super) fn map(map: &Fd, queues: usize) -> io::Result<Self> {
        Ok(Self {
            counts: mapping::shared(map, 0, queues * STRIDE)?,
            lost: vec![0; queues],
        })
    }

    /// Waits until the frames that found a flow before it was removed are in their RX rings, or dropped.
    pub(super) fn wait(&mut self, receivers: &[Receiver]) {
        // Pairs with the program's exchange: either it misses the flow, or we see its count.
        fence(SeqCst);
        let start = Instant::now();
        for (queue, (receiver, lost)) in receivers.iter().zip(&mut self.lost).enumerate() {
            // SAFETY: an aligned word of the mapping, which the program writes whole.
            let count =
                unsafe { AtomicU32::from_ptr(self.counts.start().add(queue * STRIDE).cast()) };
            // A later frame's drop must not stand in for one that has yet to be published.
            let mut drops = receiver.kernel_drops() as u32;
            let due = count.load(SeqCst).wrapping_sub(drops);
            loop {
                let published = receiver.published_frames();
                // Due frames may yet be dropped, and the count falls if a lookup misses.
                let missing = (count.load(SeqCst).wrapping_sub(published)).wrapping_sub(drops);
                *lost = missing.min(*lost);
                let still_due = due.wrapping_sub(published).wrapping_sub(*lost);
                if missing == *lost || still_due.cast_signed() <= 0 {
                    break;
                }
                if start.elapsed() > MAX_WAIT {
                    *lost = missing;
                    break;
                }
                // With PREEMPT_RT, the poll may be waiting for this CPU.
                rustix::thread::sched_yield();
                drops = receiver.kernel_drops() as u32;
            }
        }
    }
}
