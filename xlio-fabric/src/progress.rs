//! A domain's lock, sleeping until its links have work, and its progress thread.
//!
//! The thread is for programs that compute for a long time between calls, as MPI programs do.
//! Meanwhile it finishes connecting, sends what was queued, and answers for the program, on links
//! for which no kernel does that. While the program makes progress itself, the thread only looks
//! at one flag every 10 ms.

use std::ops::{Deref, DerefMut};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io, mem, ptr};

use crate::engine::queue::eventfd;
use crate::error::{Doing, Error, Result};
use crate::interface::Interface;
use crate::provider::{Watch, random};
use crate::state::State;

/// How long a wait looks for work before it sleeps.
const SPIN: Duration = Duration::from_micros(30);
/// How long the program must have made no progress before the thread does.
const TAKE_OVER_AFTER: Duration = Duration::from_millis(10);

/// What a domain's objects hold it by.
pub struct Inner {
    pub interface: Interface,
    pub id: u64,
    core: Arc<Core>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// What the program's threads share with the progress thread.
struct Core {
    state: Mutex<State>,
    /// The program has made progress since the thread last looked.
    program_is_active: AtomicBool,
    thread_must_stop: AtomicBool,
    /// The queue that the lock's last holder emptied, or [`NO_QUEUE`].
    just_emptied: AtomicUsize,
}

const NO_QUEUE: usize = usize::MAX;

/// The domain's lock. Releasing it brings the wait objects up to date.
pub struct Guard<'a>(MutexGuard<'a, State>);

impl Deref for Guard<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.0
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.0
    }
}

impl Drop for Guard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0.has_wait_objects {
            self.0.update_wait_objects();
        }
    }
}

#[derive(PartialEq, Eq)]
enum Wakeup {
    /// A descriptor is ready, or the time is up.
    Links,
    OtherThread,
    /// A signal handler ran.
    Signal,
}

impl Core {
    #[inline(always)]
    fn lock(&self) -> Guard<'_> {
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.just_emptied.store(NO_QUEUE, Relaxed);
        Guard(state)
    }

    /// Sleeps without the lock until something may have happened.
    fn sleep(&self, mut guard: Guard<'_>, limit: Duration) -> io::Result<Wakeup> {
        let (state, mut watch) = (&mut *guard, Watch::new(limit));
        for (_, engine) in &mut state.engines {
            engine.arm(&mut watch);
        }
        let wakeup = match state.spare_eventfds.pop() {
            Some(spare) => spare,
            None => Arc::new(eventfd()?),
        };
        watch.read(wakeup.as_raw_fd());
        state.sleepers.push(wakeup.clone());
        drop(guard);
        let mut cause = if watch.wait() {
            Wakeup::Links
        } else {
            Wakeup::Signal
        };
        let mut state = self.lock();
        match (state.sleepers.iter()).position(|other| Arc::ptr_eq(other, &wakeup)) {
            Some(unsignalled) => drop(state.sleepers.swap_remove(unsignalled)),
            None => {
                let _ = rustix::io::read(&wakeup, &mut [0; 8]);
                if cause == Wakeup::Links {
                    cause = Wakeup::OtherThread;
                }
            }
        }
        state.spare_eventfds.push(wakeup);
        for (_, engine) in &mut state.engines {
            engine.woke();
        }
        Ok(cause)
    }

    fn run_thread(&self) {
        loop {
            let is_active = self.program_is_active.swap(false, Relaxed);
            let state = (!is_active).then(|| self.lock());
            // This is read under the lock before a sleep, so that the wake-up cannot be missed.
            if self.thread_must_stop.load(Relaxed) {
                return;
            }
            let is_running = state.is_some_and(|mut state| {
                // A program that only posts would otherwise wake the thread with each call.
                state.progress()
                    || self
                        .sleep(state, Duration::MAX)
                        .is_ok_and(|cause| cause == Wakeup::Links)
            });
            if !is_running {
                thread::park_timeout(TAKE_OVER_AFTER);
            }
        }
    }
}

impl Inner {
    pub fn new(interface: Interface, state: State) -> Self {
        Self {
            interface,
            id: random(),
            core: Arc::new(Core {
                state: Mutex::new(state),
                program_is_active: AtomicBool::new(true),
                thread_must_stop: AtomicBool::new(false),
                just_emptied: AtomicUsize::new(NO_QUEUE),
            }),
            thread: Mutex::new(None),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        self.core.lock()
    }

    /// Locks a domain that has not been closed.
    #[inline(always)]
    pub fn open(&self) -> Result<Guard<'_>> {
        let state = self.lock();
        match state.transport {
            Some(_) => Ok(state),
            None => Err(Error::Closed),
        }
    }

    /// The same for a caller that makes progress, so that the thread need not.
    #[inline(always)]
    pub fn open_for_progress(&self) -> Result<Guard<'_>> {
        self.core.program_is_active.store(true, Relaxed);
        self.open()
    }

    /// Call this under the lock, after taking the last completions of `queue`.
    #[inline(always)]
    pub fn note_emptied(&self, queue: usize) {
        self.core.just_emptied.store(queue, Relaxed);
    }

    /// Whether nothing has been done with the domain since that. It says so only once.
    #[inline(always)]
    pub fn take_emptied(&self, queue: usize) -> bool {
        let is_emptied = self.core.just_emptied.load(Relaxed) == queue;
        if is_emptied {
            self.core.just_emptied.store(NO_QUEUE, Relaxed);
        }
        is_emptied
    }

    /// Makes progress, and then sleeps, until `is_over` says so. False if `timeout` passed or a
    /// signal handler ran first.
    pub fn wait_until(
        &self,
        timeout: Option<Duration>,
        mut is_over: impl FnMut(&mut State) -> bool,
    ) -> Result<bool> {
        let start = Instant::now();
        let mut active = start;
        loop {
            let mut state = self.open_for_progress()?;
            let moved = state.progress();
            if is_over(&mut state) {
                return Ok(true);
            }
            let now = Instant::now();
            let left = timeout.map_or(Duration::MAX, |timeout| timeout.saturating_sub(now - start));
            if left.is_zero() {
                return Ok(false);
            }
            if moved {
                active = now;
            } else if now - active > SPIN
                && self.core.sleep(state, left).doing("make an eventfd")? == Wakeup::Signal
            {
                return Ok(false);
            }
        }
    }

    fn thread(&self) -> MutexGuard<'_, Option<JoinHandle<()>>> {
        self.thread.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Does nothing if the thread runs already.
    pub fn start_progress_thread(&self) -> Result<()> {
        let mut thread = self.thread();
        if thread.is_none() {
            let (core, builder) = (
                self.core.clone(),
                thread::Builder::new().name("xlio-progress".into()),
            );
            let spawned = with_signals_blocked(|| builder.spawn(move || core.run_thread()));
            *thread = Some(spawned.doing("start the progress thread")?);
        }
        Ok(())
    }

    pub fn hand_progress_to_thread(&self) {
        self.core.program_is_active.store(false, Relaxed);
        if let Some(thread) = &*self.thread() {
            thread.thread().unpark();
        }
    }

    pub fn stop_progress_thread(&self) {
        let Some(thread) = self.thread().take() else {
            return;
        };
        self.core.thread_must_stop.store(true, Relaxed);
        self.lock().wake();
        thread.thread().unpark();
        let _ = thread.join();
    }
}

/// A new thread inherits the mask, and so takes none of the program's signals.
fn with_signals_blocked<T>(job: impl FnOnce() -> T) -> T {
    // SAFETY: zeroes are valid signal sets, and the calls read and write only those.
    unsafe {
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let result = job();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        result
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.stop_progress_thread();
    }
}

impl fmt::Debug for Inner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.interface.fmt(f)
    }
}
