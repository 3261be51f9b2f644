//! What we keep for each thread that calls in.

mod gate;
mod recent;

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, futex, sched_setaffinity};
use xlio_host::PrivateFd;

pub use gate::Caller;
pub(crate) use gate::Quiet;

use crate::burst::Answers;
use crate::lock;

include!("bell.rs");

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
    pub(crate) bell: Bell,
    interrupted: AtomicBool,
    cancelled: AtomicBool,
    /// Whether the program lets its present call be cancelled.
    cancellable: AtomicBool,
    alarm: Mutex<Option<PrivateFd>>,
    /// Recent spins that ended with nothing.
    pub(crate) futile_spins: AtomicU32,
    /// Waits left that go straight to sleep.
    pub(crate) spin_backoff: AtomicU32,
    /// Waits left that do not yield first, and how many follow the next slow yield.
    pub(crate) yield_backoff: AtomicU32,
    pub(crate) yield_penalty: AtomicU32,
    pub(crate) answers: Answers,
    recent: recent::Recent,
}

impl Thread {
    /// The calling thread's record, if it has called in before. Safe in a signal handler.
    pub fn existing() -> Option<&'static Self> {
        CURRENT.get()
    }

    /// Interrupts the wait of a thread that has been cancelled, if that wait can be.
    pub fn interrupt_other(caller: &Caller, thread: libc::pthread_t) {
        // Whoever holds the list may be waiting for us to leave the gate.
        let found = caller.outside(|| {
            lock(&THREADS)
                .iter()
                .copied()
                .find(|record| record.owner.load(Ordering::Relaxed) == thread as usize)
        });
        if let Some(record) = found {
            record.cancelled.store(true, Ordering::Relaxed);
            record.wake();
        }
    }

    /// Says whether cancellation ends the waits of the call that this thread is entering.
    #[inline]
    #[doc(hidden)]
    pub fn set_cancellable(&self, cancellable: bool) {
        self.cancellable.store(cancellable, Ordering::Relaxed);
    }

    /// Says how many accelerated sockets a wait has just reported to this thread.
    #[inline]
    #[doc(hidden)]
    pub fn reported(&self, events: usize) {
        self.answers.expect(events);
    }

    /// Makes the thread's present or next wait end as interrupted. Safe in its own signal handlers.
    pub fn interrupt(&self) {
        self.interrupted.store(true, Ordering::Relaxed);
        self.wake();
    }

    /// Forgets an interruption, and says whether there was one.
    pub fn take_interruption(&self) -> bool {
        let take =
            |flag: &AtomicBool| flag.load(Ordering::Relaxed) && flag.swap(false, Ordering::AcqRel);
        take(&self.interrupted)
            || (self.cancellable.load(Ordering::Relaxed) && take(&self.cancelled))
    }

    #[inline]
    pub(crate) fn wake(&self) {
        if self.bell.ring() {
            let _ = match &*lock(&self.alarm) {
                Some(alarm) => rustix::io::write(alarm, &1u64.to_ne_bytes()),
                None => futex::wake(&self.bell.0, futex::Flags::PRIVATE, 1),
            };
        }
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

    pub(crate) fn set_alarm(&self, alarm: Option<PrivateFd>) {
        *lock(&self.alarm) = alarm;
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
        record.interrupted.store(false, Ordering::Relaxed);
        record.cancelled.store(false, Ordering::Relaxed);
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

/// Keeps the calling thread on these processors, if there are any.
pub(crate) fn pin(who: &str, cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter()
        .filter(|&&cpu| cpu < CpuSet::MAX_CPU)
        .for_each(|&cpu| set.set(cpu));
    if !cpus.is_empty()
        && let Err(error) = sched_setaffinity(None, &set)
    {
        tracing::warn!("cannot pin {who} to processors {cpus:?}: {error}");
    }
}

/// For starting a thread, which inherits the mask: the program's signals go to the program's threads.
pub(crate) fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let started = start();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    started
}

/// Lets another thread run. Yielding would not let one of lower priority.
pub(crate) fn pause() {
    let _ = rustix::thread::nanosleep(&rustix::thread::Timespec {
        tv_sec: 0,
        tv_nsec: 1000,
    });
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

    include!("bell.rs");

    // A lost wake-up leaves the owner parked, which loom reports as a deadlock.
    #[test]
    fn a_sleeper_hears_every_ring() {
        loom::model(|| {
            let shared = Arc::new((Bell::default(), AtomicU32::new(0)));
            for _ in 0..2 {
                let (shared, owner) = (shared.clone(), loom::thread::current());
                loom::thread::spawn(move || {
                    shared.1.fetch_add(1, Ordering::Relaxed);
                    if shared.0.ring() {
                        owner.unpark();
                    }
                });
            }
            let (bell, news) = &*shared;
            while news.load(Ordering::Relaxed) < 2 {
                if bell.doze() {
                    loom::thread::park();
                }
                bell.take();
            }
            assert_eq!(news.load(Ordering::Relaxed), 2);
        });
    }
}
