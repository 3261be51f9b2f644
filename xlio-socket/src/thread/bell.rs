// The sleep and wake protocol. `AtomicU32` and `Ordering` come from the including module, so that
// loom can check this same text.

const AWAKE: u32 = 0;
const RUNG: u32 = 1;
const ASLEEP: u32 = 2;

/// Lets any thread wake its one owner, with a system call only if the owner really sleeps.
#[derive(Debug, Default)]
pub(crate) struct Bell(AtomicU32);

impl Bell {
    /// Call after making the news visible. True if the caller must now wake the owner.
    pub(crate) fn ring(&self) -> bool {
        self.0.swap(RUNG, Ordering::AcqRel) == ASLEEP
    }

    /// Owner: whether it has rung since the last time. Look for news afterwards.
    pub(crate) fn take(&self) -> bool {
        self.0.load(Ordering::Relaxed) != AWAKE && self.0.swap(AWAKE, Ordering::AcqRel) == RUNG
    }

    /// Owner: announces a sleep, which [`take`](Self::take) ends. False if it has rung already.
    pub(crate) fn announce_sleep(&self) -> bool {
        self.0.compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}
