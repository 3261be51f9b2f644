//! Letting a very fast writer get ahead.
//!
//! Each look at the ring takes two cache lines from the writer, who then stalls to get them back.
//! A reader that keeps up with a one-way flood of small messages so holds it to one message for
//! each trip between the cores. Looking less often gives both sides batches.

use std::time::{Duration, Instant};

const PAUSE: Duration = Duration::from_micros(6);
/// Reads with no send in between, after which the stream counts as one-way.
const ONE_WAY: u32 = 8;
/// A batch this large has paid for its cache lines.
const BATCH: usize = 32 << 10;

#[derive(Default)]
pub(super) struct Pace {
    reads: u32,
    last: Option<Instant>,
    /// When the next look is due, during a flood.
    next: Option<Instant>,
}

impl Pace {
    #[inline]
    pub(super) fn sent(&mut self) {
        self.reads = 0;
    }

    #[inline(always)]
    pub(super) fn before_read(&mut self) {
        if self.next.is_some() {
            self.pause();
        }
    }

    #[inline(never)]
    fn pause(&mut self) {
        let next = self.next.take();
        while Some(Instant::now()) < next {
            std::hint::spin_loop();
        }
    }

    /// After a read of `len` bytes that emptied the ring.
    #[inline(always)]
    pub(super) fn emptied(&mut self, len: usize) {
        self.reads = self.reads.saturating_add(1);
        if self.reads > ONE_WAY && len < BATCH {
            self.look_for_flood();
        }
    }

    #[inline(never)]
    fn look_for_flood(&mut self) {
        let now = Instant::now();
        // A stream that is any slower is never delayed.
        let flood = (self.last.replace(now)).is_some_and(|last| now - last < 2 * PAUSE);
        self.next = flood.then(|| now + PAUSE);
    }
}
