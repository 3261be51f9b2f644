//! Waiting, off the program's threads, until Linux has finished with the packets that it is receiving.
//!
//! Linux takes a packet from the taps to its socket within one RCU read-side critical section, and
//! `MEMBARRIER_CMD_GLOBAL` is `synchronize_rcu`.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};
use xlio_host::sync::{lock, sleep};

use crate::Caller;
use crate::owner::Owner;

/// For the waits that RCU does not cover: in an adapter's queue for the kernel, and for further fragments.
const QUEUEING: Duration = Duration::from_millis(2);
/// Stands in for a grace period where Linux refuses the call, as it does with `nohz_full`.
const WITHOUT_RCU: Duration = Duration::from_millis(100);

/// Blocks for a whole grace period, which is some milliseconds.
pub(crate) fn wait() {
    sleep(QUEUEING);
    if membarrier(MembarrierCommand::Global).is_err() {
        sleep(WITHOUT_RCU);
    }
}

/// The grace periods that sockets have asked for. They are numbered from 1, and run one at a time.
#[derive(Default)]
pub(crate) struct GracePeriods {
    state: Mutex<State>,
    ended: AtomicU64,
}

#[derive(Default)]
struct State {
    begun: u64,
    is_running: bool,
    waiting: Vec<(u64, Weak<dyn Owner>)>,
}

impl GracePeriods {
    /// Gives the number of one that has yet to begin. The caller wakes housekeeping.
    pub(crate) fn request(&self, owner: &Arc<dyn Owner>) -> u64 {
        let mut state = lock(&self.state);
        let number = state.begun + 1;
        state.waiting.push((number, Arc::downgrade(owner)));
        number
    }

    pub(crate) fn has_ended(&self, number: u64) -> bool {
        self.ended.load(SeqCst) >= number
    }

    /// Whether one is due. If so, the caller must have it [run](Self::run).
    pub(crate) fn begin(&self) -> bool {
        let mut state = lock(&self.state);
        let is_due = !state.is_running && !state.waiting.is_empty();
        state.is_running |= is_due;
        state.begun += u64::from(is_due);
        is_due
    }

    /// Waits for it, and gives the sockets that had asked.
    pub(crate) fn run(&self, caller: &Caller) -> Vec<Arc<dyn Owner>> {
        caller.outside(wait);
        let mut state = lock(&self.state);
        let ended = state.begun;
        self.ended.store(ended, SeqCst);
        state.is_running = false;
        let served = state.waiting.extract_if(.., |it| it.0 <= ended);
        served.filter_map(|(_, owner)| owner.upgrade()).collect()
    }

    /// Housekeeping has ended, or is the parent's.
    pub(crate) fn forget(&self) {
        let mut state = lock(&self.state);
        state.is_running = false;
        state.waiting.clear();
    }
}
