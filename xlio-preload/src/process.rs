//! Whether this process has a runtime, and whether it is the process that made it.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU8, Ordering};

use xlio_socket::{Reason, Runtime};
use xlio_stats::Obstacle;

/// Set once the library is loaded: `None` if there is nothing to accelerate.
pub(crate) static RUNTIME: OnceLock<Option<&'static Runtime>> = OnceLock::new();

/// The process whose descriptors the table describes.
static OWNER: AtomicI32 = AtomicI32::new(0);

/// glibc's `__libc_single_threaded`, or null before 2.32.
#[unsafe(link_section = "xlio_hot_data")]
static SINGLE_THREADED: AtomicPtr<AtomicU8> = AtomicPtr::new(std::ptr::null_mut());

thread_local! {
    /// A `vfork` child has run on this thread, and may still be doing so.
    static VFORKED: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn claim_process() {
    OWNER.store(std::process::id() as i32, Ordering::Relaxed);
}

/// At start-up.
pub(crate) fn find_thread_flag() {
    // SAFETY: the name is a C string.
    let variable = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"__libc_single_threaded".as_ptr()) };
    SINGLE_THREADED.store(variable.cast(), Ordering::SeqCst);
}

/// Whether the process is known to have only ever had one thread.
#[inline(always)]
pub(crate) fn has_one_thread() -> bool {
    // SAFETY: it is null or glibc's byte, which only a process's sole thread ever changes.
    let flag = unsafe { SINGLE_THREADED.load(Ordering::SeqCst).as_ref() };
    flag.is_some_and(|it| it.load(Ordering::SeqCst) != 0)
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
