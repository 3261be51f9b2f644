//! Starting and stopping the housekeeping thread, and the workers with it.

use std::ffi::c_void;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use xlio_host::Monitor;
use xlio_host::sync::{lock, sleep, without_signals};
use xlio_ring::SteeringUpdates;

use super::Runtime;
use crate::interface::Interface;
use crate::thread::Service;
use crate::{Caller, Reason};

#[derive(Default)]
pub(super) struct Threads {
    /// A socket has been adopted, and its caller starts them once it holds no lock.
    wanted: AtomicBool,
    started: AtomicBool,
    stopping: AtomicBool,
    /// How many of them have taken a job.
    numbered: AtomicUsize,
    /// The threads that are opening a ring, hold one that has yet to be taken, or wait for a grace period.
    pub(super) openers: AtomicUsize,
    handles: Mutex<Option<Vec<libc::pthread_t>>>,
    /// The host's notices of change, which housekeeping reads.
    pub(super) monitor: Mutex<Option<Monitor>>,
    /// An Ultra group's. The others offer theirs again at their next poll.
    pub(super) steering_updates: Mutex<Option<SteeringUpdates>>,
}

impl Runtime {
    /// Brings the next round of housekeeping, and so the [frontend's turn](crate::Frontend::housekeeping).
    pub fn wake_housekeeping(&self) {
        self.context.housekeeper.wake();
    }

    /// How many threads it has running.
    pub fn thread_count(&self) -> usize {
        usize::from(self.has_housekeeping()) * (1 + self.workers.len())
            + self.threads.openers.load(SeqCst)
    }

    /// Call with no lock held before making an Ultra group, so that it need not wait for an
    /// adapter's firmware over each connection.
    pub fn expect_group(&'static self, caller: &Caller) {
        if self.interfaces.iter().any(Interface::is_on_adapter)
            && self.need_housekeeping(false).is_ok()
        {
            self.ensure_housekeeping(caller);
        }
    }

    fn services(&self) -> impl Iterator<Item = &Service> {
        let workers = self.workers.iter().map(|worker| &worker.service);
        std::iter::once(&*self.context.housekeeper).chain(workers)
    }

    /// Before an adoption. Subscribing first means that no change after its lookups is missed.
    pub(crate) fn need_housekeeping(&self, on_engine: bool) -> io::Result<()> {
        let mut monitor = lock(&self.threads.monitor);
        if on_engine && monitor.is_none() {
            *monitor = Some(Monitor::open()?);
            self.wake_housekeeping();
        }
        if !self.threads.wanted.load(SeqCst) {
            self.services().try_for_each(Service::prepare)?;
            self.threads.wanted.store(true, SeqCst);
        }
        Ok(())
    }

    /// After an adoption, with no lock held.
    #[inline]
    pub(crate) fn ensure_housekeeping(&'static self, caller: &Caller) {
        let Threads {
            started, wanted, ..
        } = &self.threads;
        if !started.load(SeqCst) && wanted.load(SeqCst) && !started.swap(true, SeqCst) {
            self.start_threads(caller);
        }
    }

    #[cold]
    fn start_threads(&'static self, caller: &Caller) {
        let mut handles = Vec::new();
        let started = (0..=self.workers.len()).try_for_each(|_| {
            // Creating a thread calls the program's allocator, whose fork handlers may hold its locks.
            caller
                .outside(|| spawn(self))
                .map(|handle| handles.push(handle))
        });
        *lock(&self.threads.handles) = Some(handles);
        if let Err(error) = started {
            tracing::warn!("cannot start a thread: {error}; all traffic stays on the kernel");
            self.suspend(caller, &Reason::NoHousekeeping).keep();
            self.stop_threads(caller);
        }
    }

    pub(super) fn has_housekeeping(&self) -> bool {
        self.threads.started.load(SeqCst)
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.threads.stopping.load(SeqCst)
    }

    /// Waits while another thread is starting or stopping them.
    pub(super) fn await_threads(&self, caller: &Caller) {
        while self.has_housekeeping() && lock(&self.threads.handles).is_none() {
            caller.outside(|| sleep(Duration::from_micros(50)));
        }
    }

    pub(super) fn stop_threads(&self, caller: &Caller) {
        let handles = loop {
            let handles = lock(&self.threads.handles).take();
            if handles.is_some() || !self.has_housekeeping() {
                break handles;
            }
            // Another thread is starting or stopping them.
            caller.outside(|| sleep(Duration::from_micros(50)));
        };
        if let Some(handles) = handles {
            self.threads.stopping.store(true, SeqCst);
            self.services().for_each(Service::wake);
            for handle in handles {
                // SAFETY: the thread is ours, and is joined once.
                caller.outside(|| unsafe { libc::pthread_join(handle, std::ptr::null_mut()) });
            }
        }
        self.forget_threads();
    }

    pub(super) fn forget_threads(&self) {
        let threads = &self.threads;
        *lock(&threads.handles) = None;
        threads.numbered.store(0, SeqCst);
        threads.openers.store(0, SeqCst);
        *lock(&threads.monitor) = None;
        lock(&self.context.deferred).clear();
        self.context.grace_periods.forget();
        self.context.forget_keeper_stage();
        // In a new process their queues are the parent's.
        std::mem::forget(lock(&threads.steering_updates).take());
        self.services().for_each(Service::forget);
        for flag in [&threads.wanted, &threads.started, &threads.stopping] {
            flag.store(false, SeqCst);
        }
    }
}

/// Starts a thread. The first to run becomes housekeeping, and the others workers.
///
/// The standard library's threads allocate outside the gate, which `fork` could catch halfway.
fn spawn(runtime: &'static Runtime) -> io::Result<libc::pthread_t> {
    extern "C" fn main(runtime: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` passes a runtime, and none is ever freed.
        let runtime: &'static Runtime = unsafe { &*runtime.cast() };
        runtime.context.frontend.thread_started();
        match runtime.threads.numbered.fetch_add(1, SeqCst).checked_sub(1) {
            None => runtime.run_housekeeping(),
            Some(worker) => runtime.run_worker(&runtime.workers[worker]),
        }
        std::ptr::null_mut()
    }

    let (mut handle, runtime) = (0, std::ptr::from_ref(runtime).cast_mut().cast());
    // SAFETY: the handle is valid, and `main` gets what it expects.
    let error = without_signals(|| unsafe {
        libc::pthread_create(&raw mut handle, std::ptr::null(), main, runtime)
    });
    if error == 0 {
        Ok(handle)
    } else {
        Err(io::Error::from_raw_os_error(error))
    }
}
