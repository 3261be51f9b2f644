//! What we keep for each thread that calls in: how to wake it, and whether it may hold our locks.
//!
//! A thread sleeps on a futex, or in `ppoll` with an eventfd, its *alarm*. Its *wake state* says which of
//! awake, asleep or woken it is, so that waking costs a system call only if it really sleeps.

mod engines;
mod gate;
mod replies;
mod service;
mod sleepers;
mod spin;
#[cfg(feature = "tokio")]
mod task;

use std::cell::Cell;
use std::ffi::c_void;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::task::Waker;

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::futex;
use xlio_host::PrivateFd;
use xlio_host::sync::lock;

use engines::UsedEngines;
pub use engines::WatchedEngines;
pub(crate) use engines::{MAX_ENGINES, numbers_in};
pub use gate::{Caller, Stopped};
use replies::ExpectedReplies;
pub(crate) use service::Service;
pub(crate) use sleepers::Sleepers;
#[cfg(feature = "tokio")]
pub(crate) use task::TaskRecord;

include!("wake_state.rs");

/// Every record ever made. Whoever closes the gate holds this lock.
static THREADS: Mutex<Vec<&'static Thread>> = Mutex::new(Vec::new());

/// Descriptors count against the program's limit, so a thread has one only while it sleeps on others.
static SPARE_ALARMS: Mutex<Vec<PrivateFd>> = Mutex::new(Vec::new());

thread_local! {
    // No destructor: calls arrive from other destructors and from exit handlers.
    static CURRENT: Cell<Option<&'static Thread>> = const { Cell::new(None) };
}

/// A thread's record. It passes to a new thread when its own exits.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Thread {
    /// Its `pthread_t`, or 0 when the record is free.
    owner: AtomicUsize,
    inside: AtomicBool,
    /// Whether it is outside the gate with descriptor numbers of ours in hand.
    polling: AtomicBool,
    pub(crate) wake_state: WakeState,
    /// The [causes](Self::interrupt) for which its wait is to end, and those that must not end it now.
    interrupts: AtomicU32,
    masked: AtomicU32,
    alarm: Mutex<Option<PrivateFd>>,
    /// Present if this is no thread's record, but an asynchronous task's.
    task: Option<Mutex<Waker>>,
    /// Recent spins that ended with nothing.
    futile_spins: AtomicU32,
    /// Waits left that go straight to sleep.
    spin_backoff: AtomicU32,
    /// Waits left that do not yield first, and how many follow the next slow yield.
    yield_backoff: AtomicU32,
    yield_penalty: AtomicU32,
    pub(crate) replies: ExpectedReplies,
    pub(crate) used_engines: UsedEngines,
    /// For the frontend, which finds it here more cheaply than in thread-local storage. It starts as
    /// null, and passes to the next thread with the record.
    pub frontend_data: AtomicPtr<()>,
}

impl Thread {
    /// The calling thread's record, if it has called in before. Safe in a signal handler.
    pub fn existing() -> Option<&'static Self> {
        CURRENT.get()
    }

    /// Tells it from the other threads that are alive.
    #[inline]
    pub(crate) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Notes that the calling thread uses a socket on the engine with this number, and gives its [`id`](Self::id).
    #[inline]
    pub(crate) fn use_engine(number: usize) -> usize {
        Self::use_engines(1 << number)
    }

    /// The same for a set of engines.
    #[inline]
    pub(crate) fn use_engines(engines: u64) -> usize {
        Self::existing().map_or(0, |thread| {
            thread.used_engines.add(engines);
            thread.id()
        })
    }

    /// Another thread's record, if it has called in before.
    pub fn find(caller: &Caller, thread: libc::pthread_t) -> Option<&'static Self> {
        let is_it = |record: &&Self| record.owner.load(Ordering::Relaxed) == thread as usize;
        // Whoever holds the list may be waiting for us to leave the gate.
        caller.outside(|| lock(&THREADS).iter().copied().find(is_it))
    }

    /// Makes the thread's present or next wait end as [interrupted](crate::Woken::Interrupted). Each bit
    /// is a cause of the frontend's choosing. Safe in the thread's own signal handlers.
    pub fn interrupt(&self, causes: u32) {
        self.interrupts.fetch_or(causes, Ordering::Relaxed);
        self.wake();
    }

    /// Leaves these causes pending, and no others, until the next call.
    #[inline]
    pub fn mask_interrupts(&self, causes: u32) {
        self.masked.store(causes, Ordering::Relaxed);
    }

    /// Forgets the interrupts that are not masked, and says whether there were any.
    #[inline]
    pub fn take_interrupts(&self) -> bool {
        let masked = self.masked.load(Ordering::Relaxed);
        self.interrupts.load(Ordering::Relaxed) & !masked != 0
            && self.interrupts.fetch_and(masked, Ordering::AcqRel) & !masked != 0
    }

    /// Says how many accelerated sockets a wait has just reported to this thread, so that its replies
    /// to them can leave together.
    #[inline]
    pub fn expect_replies(&self, sockets: usize) {
        self.replies.expect(sockets, xlio_host::clock::now);
    }

    #[inline]
    pub(crate) fn wake(&self) {
        if self.wake_state.notify() {
            self.end_sleep();
        }
    }

    fn end_sleep(&self) {
        if let Some(task) = &self.task {
            return lock(task).wake_by_ref();
        }
        let _ = match &*lock(&self.alarm) {
            Some(alarm) => rustix::io::write(alarm, &1u64.to_ne_bytes()),
            None => futex::wake(&self.wake_state.0, futex::Flags::PRIVATE, 1),
        };
    }

    /// The descriptor that [`wake`](Self::wake) makes readable. `None` if none is to be had.
    pub(crate) fn alarm(&self) -> Option<RawFd> {
        let mut alarm = lock(&self.alarm);
        if alarm.is_none() {
            *alarm = lock(&SPARE_ALARMS)
                .pop()
                .or_else(|| Self::make_alarm().ok());
        }
        alarm.as_ref().map(|alarm| alarm.as_fd().as_raw_fd())
    }

    pub(crate) fn make_alarm() -> std::io::Result<PrivateFd> {
        PrivateFd::copy_of(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
    }

    pub(crate) fn return_alarm(&self) {
        let alarm = lock(&self.alarm).take();
        lock(&SPARE_ALARMS).extend(alarm);
    }

    pub(crate) fn silence_alarm(&self) {
        if let Some(alarm) = &*lock(&self.alarm) {
            let _ = rustix::io::read(alarm, &mut [0; 8]);
        }
    }

    #[inline]
    fn current() -> &'static Self {
        CURRENT.get().unwrap_or_else(Self::enrol)
    }

    #[cold]
    fn enrol() -> &'static Self {
        static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
        let mut threads = lock(&THREADS);
        let free = threads
            .iter()
            .copied()
            .find(|record| record.owner.load(Ordering::Acquire) == 0);
        let record = free.unwrap_or_else(|| {
            let record = &*Box::leak(Box::default());
            threads.push(record);
            record
        });
        // SAFETY: always safe.
        record
            .owner
            .store(unsafe { libc::pthread_self() } as usize, Ordering::Relaxed);
        record.interrupts.store(0, Ordering::Relaxed);
        let key = *KEY.get_or_init(|| {
            let mut key = 0;
            // SAFETY: `key` is valid, and `retire` suits any value.
            (unsafe { libc::pthread_key_create(&raw mut key, Some(retire)) } == 0).then_some(key)
        });
        drop(threads);
        CURRENT.set(Some(record));
        if let Some(key) = key {
            // SAFETY: the key is ours. Any value but null has the destructor called.
            unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
        }
        record
    }
}

extern "C" fn retire(_: *mut c_void) {
    if let Some(record) = CURRENT.take() {
        record.owner.store(0, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use loom::sync::Arc;
    use loom::sync::atomic::{AtomicU32, Ordering};

    include!("wake_state.rs");

    // A lost wake-up leaves the owner parked, which loom reports as a deadlock.
    #[test]
    fn a_sleeper_hears_every_notification() {
        loom::model(|| {
            let shared = Arc::new((WakeState::default(), AtomicU32::new(0)));
            for _ in 0..2 {
                let (shared, owner) = (shared.clone(), loom::thread::current());
                loom::thread::spawn(move || {
                    shared.1.fetch_add(1, Ordering::Relaxed);
                    if shared.0.notify() {
                        owner.unpark();
                    }
                });
            }
            let (wake_state, news) = &*shared;
            while news.load(Ordering::Relaxed) < 2 {
                if wake_state.announce_sleep() {
                    loom::thread::park();
                }
                wake_state.take();
            }
            assert_eq!(news.load(Ordering::Relaxed), 2);
        });
    }
}
