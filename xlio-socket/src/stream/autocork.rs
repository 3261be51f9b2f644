//! Gathering a flood of small writes into large frames. A lone write or a short burst never waits.

use std::time::Duration;

use xlio_host::clock;
use xlio_netstack::Instant;

/// Writes in a row, with no read between them, that make a flood.
const FLOOD: u32 = 32;
/// A program that takes longer between two writes has time for a frame each.
const GAP: Duration = Duration::from_micros(2);
const SMALL: usize = 1024;
/// How long a frame gathers while the flood lasts.
const GATHER: Duration = Duration::from_micros(40);

#[derive(Default)]
pub(super) struct Autocork {
    streak: u32,
    /// Until when the next write continues the streak.
    next: Instant,
    /// When what has gathered is due.
    due: Instant,
}

impl Autocork {
    /// Whether a write of `len` bytes may stay queued for now.
    #[inline]
    pub(super) fn holds(&mut self, now: Instant, len: usize) -> bool {
        let continues = len <= SMALL && (self.streak <= 1 || now < self.next);
        self.streak = if continues {
            self.streak.saturating_add(1)
        } else {
            0
        };
        self.next = clock::after(now, GAP);
        self.streak > FLOOD && now < self.due
    }

    /// After a write that was not held. The time that sending took is not the program's.
    #[inline]
    pub(super) fn sent(&mut self) {
        if self.streak > 1 {
            let now = clock::now();
            (self.next, self.due) = (clock::after(now, GAP), clock::after(now, GATHER));
        }
    }

    #[inline]
    pub(super) fn interrupt(&mut self) {
        self.streak = 0;
    }
}
