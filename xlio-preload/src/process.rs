//! Whether this process has a runtime, and whether it is the process that made it.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use xlio_socket::{Reason, Runtime};
use xlio_stats::Obstacle;

/// Set once the library is loaded: `None` if there is nothing to accelerate.
pub(crate) static RUNTIME: OnceLock<Option<&'static Runtime>> = OnceLock::new();

/// The process whose descriptors the table describes.
static OWNER: AtomicI32 = AtomicI32::new(0);

thread_local! {
    /// A `vfork` child has run on this thread, and may still be doing so.
    static VFORKED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn claim_process() {
    OWNER.store(std::process::id() as i32, Ordering::Relaxed);
}

/// The id of the process whose descriptors the table describes.
pub(crate) fn owner() -> u32 {
    OWNER.load(Ordering::Relaxed) as u32
}

/// Whether this is a `vfork` child, which shares the table but not the descriptors. A system call.
pub(crate) fn is_vfork_child() -> bool {
    let owner = OWNER.load(Ordering::Relaxed);
    let is_child = owner != 0 && std::process::id() as i32 != owner;
    VFORKED.set(is_child);
    is_child
}

/// Whether [`is_vfork_child`] is worth asking.
#[inline]
pub(crate) fn may_be_vfork_child() -> bool {
    VFORKED.get()
}

pub(crate) fn expect_vfork_child() {
    VFORKED.set(true);
}

#[inline]
pub(crate) fn runtime() -> Option<&'static Runtime> {
    *RUNTIME.get()?
}

/// Whether we know that there will never be a runtime.
pub(crate) fn is_inert() -> bool {
    matches!(RUNTIME.get(), Some(None))
}

/// Tells `xlio stats` the first cause for which nothing more is accelerated.
pub(crate) fn publish_obstacle(reason: &Reason) {
    static IS_PUBLISHED: AtomicBool = AtomicBool::new(false);
    if !IS_PUBLISHED.swap(true, Ordering::Relaxed) {
        let _ = Obstacle::ForAll.publish(&format!("{reason:#}"));
    }
}
