//! Timestamps and PAWS (RFC 7323 sections 3 to 5).

use crate::time::{MILLISECOND, SECOND};
use crate::wire::tcp::{Segment, Timestamp};

/// RFC 7323 section 5.5.
const VALID_FOR: u64 = 24 * 24 * 3600 * SECOND;

#[derive(Default)]
pub(super) struct Timestamps {
    pub enabled: bool,
    /// Added to the stack's millisecond clock.
    pub offset: u32,
    /// TS.Recent. An import starts without it, and echoes 0.
    pub recent: Option<u32>,
}

impl Timestamps {
    #[inline]
    pub fn clock(&self, now: u64) -> u32 {
        ((now / MILLISECOND) as u32).wrapping_add(self.offset)
    }

    #[inline]
    pub fn option(&self, now: u64) -> Option<Timestamp> {
        self.enabled.then(|| Timestamp {
            value: self.clock(now),
            echo: self.recent.unwrap_or(0),
        })
    }

    /// Whether PAWS rejects a segment that ends this long a silence. Like Linux, it forgives one
    /// tick and a missing option.
    #[inline(always)]
    pub fn is_stale(&self, segment: &Segment, silence: u64) -> bool {
        self.is_behind(segment.timestamp) && silence < VALID_FOR
    }

    #[inline(always)]
    pub fn is_behind(&self, timestamp: Option<Timestamp>) -> bool {
        match (timestamp, self.recent) {
            (Some(timestamp), Some(recent)) => recent.wrapping_sub(timestamp.value) as i32 > 1,
            _ => false,
        }
    }

    #[inline(always)]
    pub fn record(&mut self, timestamp: Option<Timestamp>) {
        if let Some(timestamp) = timestamp
            && self.enabled
        {
            self.recent = Some(timestamp.value);
        }
    }

    /// The value of ours that the segment echoes.
    #[inline(always)]
    pub fn echo(&self, segment: &Segment) -> Option<u32> {
        segment
            .timestamp
            .map(|timestamp| timestamp.echo)
            .filter(|&echo| self.enabled && echo != 0)
    }

    /// How long ago we sent that value, to the next millisecond, if it is plausible.
    #[inline(always)]
    pub fn echo_age(&self, segment: &Segment, now: u64) -> Option<u64> {
        let age = u64::from(self.clock(now).wrapping_sub(self.echo(segment)?).max(1)) * MILLISECOND;
        (age < 60 * SECOND).then_some(age)
    }
}
