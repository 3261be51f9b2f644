//! A token bucket, kept as the time at which it will be full again.

/// What a queue may take at once: a largest frame, or this long at its rate.
const BURST_NANOSECONDS: u64 = 1_000_000;

#[derive(Clone, Copy, Default)]
pub struct Rate {
    /// 0 for no limit.
    pub kbps: u32,
    full_at: u64,
}

impl Rate {
    fn cost(&self, bytes: usize) -> u64 {
        (bytes as u64 * 8_000_000).div_ceil(self.kbps.into())
    }

    /// Takes the tokens for `bytes`, or says when there will be enough. Times are in nanoseconds.
    #[inline]
    pub fn take(&mut self, bytes: usize, now: u64) -> Result<(), u64> {
        if self.kbps != 0 {
            let full_at = self.full_at.max(now) + self.cost(bytes);
            let due = full_at.saturating_sub(self.cost(crate::MAX_FRAME).max(BURST_NANOSECONDS));
            if due > now {
                return Err(due);
            }
            self.full_at = full_at;
        }
        Ok(())
    }
}
