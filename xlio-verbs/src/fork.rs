//! What a process that forks may need: keeping registers from its children, and keeping the C
//! libraries away from the program's allocator meanwhile.
//!
//! An allocator such as jemalloc holds its locks from its fork handler on. A caller whose own
//! handler runs after that, and waits for the caller's threads, deadlocks if one of them is
//! allocating in libibverbs. After [`guard`], a fork first waits for every [`Permit`] to be dropped, none
//! is given out until it is over, and objects that are dropped meanwhile are destroyed after it.
//! Other callers need none of this.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

static FORKS: AtomicU32 = AtomicU32::new(0);
static PERMITS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// How many of the permits are this thread's.
    static HELD: Cell<u32> = const { Cell::new(0) };
}

type Deferred = Vec<Box<dyn FnOnce() + Send>>;

fn deferred() -> MutexGuard<'static, Deferred> {
    static DEFERRED: Mutex<Deferred> = Mutex::new(Vec::new());
    DEFERRED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Installs the handlers. Call it once the allocator has installed its own, so that ours run first.
///
/// The caller's handler must then keep all other threads out of this crate for the fork itself.
pub fn guard() {
    extern "C" fn before() {
        FORKS.fetch_add(1, SeqCst);
        while PERMITS.load(SeqCst) != 0 {
            std::thread::yield_now();
        }
    }
    extern "C" fn in_parent() {
        // Not under the lock: destroying may come back to the caller, who may be dropping.
        loop {
            let mut waiting = deferred();
            if waiting.is_empty() || FORKS.load(SeqCst) > 1 {
                FORKS.fetch_sub(1, SeqCst);
                return;
            }
            let due = std::mem::take(&mut *waiting);
            drop(waiting);
            due.into_iter().for_each(|destroy| destroy());
        }
    }
    extern "C" fn in_child() {
        deferred().clear();
        FORKS.store(0, SeqCst);
        PERMITS.store(0, SeqCst);
    }

    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: the handlers are this module's.
        unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
    });
}

/// The right to make objects. No fork proceeds while it lasts.
#[derive(Debug)]
pub struct Permit(PhantomData<*const ()>);

impl Permit {
    /// `None` while another thread forks, unless that fork is waiting for this thread's permit.
    pub fn take() -> Option<Self> {
        PERMITS.fetch_add(1, SeqCst);
        let is_nested = HELD.replace(HELD.get() + 1) > 0;
        Some(Self(PhantomData)).filter(|_| is_nested || FORKS.load(SeqCst) == 0)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        HELD.set(HELD.get() - 1);
        PERMITS.fetch_sub(1, SeqCst);
    }
}

pub(crate) fn now_or_after(destroy: impl FnOnce() + Send + 'static) {
    let _permit = match Permit::take() {
        Some(permit) => permit,
        None => {
            // A fork ends under this lock, so it cannot miss what is added.
            let mut waiting = deferred();
            let Some(permit) = Permit::take() else {
                return waiting.push(Box::new(destroy));
            };
            permit
        }
    };
    destroy();
}

/// Keeps the device registers that this process has mapped so far from its children.
///
/// A child that inherits one keeps the device open, and so its parent's steering rules in force
/// after the parent's death. Closing the [descriptors](crate::Device::descriptors) is not enough.
pub fn withhold_registers() -> std::io::Result<()> {
    let maps = std::fs::read("/proc/thread-self/maps")?;
    for line in String::from_utf8_lossy(&maps)
        .lines()
        .filter(|line| line.contains("/dev/infiniband/uverbs"))
    {
        let mut bounds = line
            .split(['-', ' '])
            .map(|bound| usize::from_str_radix(bound, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (bounds.next(), bounds.next()) {
            let address = std::ptr::without_provenance_mut(start);
            // SAFETY: the advice changes nothing in this process.
            let _ = unsafe {
                rustix::mm::madvise(address, end - start, rustix::mm::Advice::LinuxDontFork)
            };
        }
    }
    Ok(())
}
