//! How far each object has been searched, in memory that a process shares with its forks.
//!
//! A server with a process for each connection so searches its code once among them all.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use xlio_shm::Mapping;

/// An object's fingerprint, or 0 in a free entry, and the address below which it is clear.
type Table = [[AtomicU64; 2]; 1024];

fn table() -> Option<&'static Table> {
    static MEMORY: OnceLock<Option<Mapping>> = OnceLock::new();
    let memory = MEMORY.get_or_init(|| Mapping::shared_anonymous(size_of::<Table>()).ok());
    Some(memory.as_ref()?.field(0))
}

/// Call before `fork`.
pub(crate) fn share_with_children() {
    table();
}

/// `None` if there is no room.
pub(super) fn progress(fingerprint: u64) -> Option<&'static AtomicU64> {
    let key = fingerprint.max(1);
    let claims = |entry: &AtomicU64| match entry.load(SeqCst) {
        0 => (entry.compare_exchange(0, key, SeqCst, SeqCst).err()).is_none_or(|it| it == key),
        other => other == key,
    };
    let [_, address] = table()?.iter().find(|[entry, _]| claims(entry))?;
    Some(address)
}
