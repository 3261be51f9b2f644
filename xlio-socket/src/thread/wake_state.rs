// The sleep and wake protocol. `AtomicU32` and `Ordering` come from the including module, so that
// loom can check this same text.

const AWAKE: u32 = 0;
const NOTIFIED: u32 = 1;
const ASLEEP: u32 = 2;

/// Lets any thread wake its one owner, with a system call only if the owner really sleeps.
#[derive(Debug, Default)]
pub(crate) struct WakeState(AtomicU32);

impl WakeState {
    /// Call after making the news visible. True if the caller must now wake the owner.
    pub(crate) fn notify(&self) -> bool {
        self.0.swap(NOTIFIED, Ordering::AcqRel) == ASLEEP
    }

    /// Owner: whether it was notified since the last time. Look for news afterwards.
    pub(crate) fn take(&self) -> bool {
        self.0.load(Ordering::Relaxed) != AWAKE && self.0.swap(AWAKE, Ordering::AcqRel) == NOTIFIED
    }

    /// Owner: announces a sleep, which [`take`](Self::take) ends. False if it was notified already.
    pub(crate) fn announce_sleep(&self) -> bool {
        self.0.compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}
