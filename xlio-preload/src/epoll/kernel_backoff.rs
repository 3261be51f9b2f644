//! Asking the kernel less often about a set in which only accelerated sockets are busy.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// Looks in a row that found the kernel's descriptors idle, after which some may be left out.
const STREAK: u32 = 64;

/// One count for all sets, so that a change to an ordinary descriptor need not find its set.
static CHANGES: AtomicU32 = AtomicU32::new(0);

/// After an entry was added to a set in the kernel, or changed. It may be ready at once.
#[inline]
pub(crate) fn reset_kernel_backoffs() {
    CHANGES.fetch_add(1, Relaxed);
}

/// Threads that race here only cause a look more or less.
#[derive(Default)]
pub(super) struct KernelBackoff {
    streak: AtomicU32,
    /// [`CHANGES`] when the streak began.
    changes: AtomicU32,
    next_look: AtomicU64,
}

fn now() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

impl KernelBackoff {
    #[inline]
    pub(super) fn is_on(&self) -> bool {
        self.streak.load(Relaxed) >= STREAK && self.changes.load(Relaxed) == CHANGES.load(Relaxed)
    }

    #[inline]
    pub(super) fn allows_skipping(&self) -> bool {
        self.is_on() && now() < self.next_look.load(Relaxed)
    }

    /// After a look, with how many events it found. The next ones may be left out for `pause`.
    #[inline]
    pub(super) fn looked(&self, in_kernel: usize, pause: Duration) {
        let changes = CHANGES.load(Relaxed);
        let unchanged = self.changes.load(Relaxed) == changes;
        self.changes.store(changes, Relaxed);
        let streak = match in_kernel {
            0 if unchanged => (self.streak.load(Relaxed) + 1).min(STREAK),
            _ => 0,
        };
        self.streak.store(streak, Relaxed);
        if streak == STREAK {
            self.next_look
                .store(now() + pause.as_nanos() as u64, Relaxed);
        }
    }
}
