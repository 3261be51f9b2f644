//! Stopping all other threads outside our locks, for a change that none of them may see half made.
//!
//! Each thread passes the *gate* on its way in and leaves it to sleep. Closing it is the writer's side of
//! a read-write lock whose readers share no cache line.

use std::marker::PhantomData;
use std::sync::MutexGuard;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::thread::futex;
use xlio_host::sync::{lock, poll, sleep};

use super::{ASLEEP, SPARE_ALARMS, THREADS, Thread};

static CLOSED: AtomicBool = AtomicBool::new(false);

/// Shows that this thread has passed the gate. Our locks are taken only while one exists.
#[derive(Debug)]
pub struct Caller(&'static Thread, PhantomData<*const ()>);

impl Caller {
    /// Passes the gate, once it is open. A thread has at most one at a time.
    #[inline]
    pub fn enter() -> Self {
        let thread = Thread::current();
        pass(thread);
        Self(thread, PhantomData)
    }

    /// The calling thread's record.
    pub fn thread(&self) -> &'static Thread {
        self.0
    }

    /// Waits until every other thread has been outside the gate. The caller holds none of our locks.
    pub fn await_others(&self) {
        drop(self.close_gate());
    }

    /// Runs something slow outside the gate. The caller holds none of our locks.
    pub fn outside<T>(&self, slow: impl FnOnce() -> T) -> T {
        self.0.inside.store(false, Ordering::Release);
        let result = slow();
        pass(self.0);
        result
    }

    /// A thread that keeps being notified must still let the gate close.
    fn announce_sleep(&self) -> bool {
        self.give_way();
        self.0.wake_state.announce_sleep()
    }

    /// Sleeps in `ppoll` unless the thread has been notified.
    pub(crate) fn sleep(
        &self,
        set: &mut [libc::pollfd],
        timeout: Option<Duration>,
    ) -> Result<usize, i32> {
        if !self.announce_sleep() {
            return Ok(0);
        }
        self.0.polling.store(true, Ordering::Relaxed);
        self.outside(|| {
            let result = poll(set, timeout);
            self.0.polling.store(false, Ordering::Release);
            result
        })
    }

    /// Sleeps on the futex alone, for a thread that has no descriptor to watch and no alarm.
    pub(crate) fn park(&self, timeout: Option<Duration>) -> Result<usize, i32> {
        if !self.announce_sleep() {
            return Ok(0);
        }
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        match self.outside(|| {
            futex::wait(
                &self.0.wake_state.0,
                futex::Flags::PRIVATE,
                ASLEEP,
                timeout.as_ref(),
            )
        }) {
            Err(rustix::io::Errno::INTR) => Err(libc::EINTR),
            _ => Ok(0),
        }
    }

    /// Steps out if someone is waiting to close the gate.
    #[inline]
    pub(crate) fn give_way(&self) {
        if CLOSED.load(Ordering::Relaxed) {
            self.outside(|| ());
        }
    }

    /// Waits until no other thread is inside, and keeps them out.
    pub fn close_gate(&self) -> Stopped {
        self.0.inside.store(false, Ordering::Release);
        let threads = lock(&THREADS);
        CLOSED.store(true, Ordering::SeqCst);
        threads.iter().for_each(|thread| wait_out(&thread.inside));
        self.0.inside.store(true, Ordering::Relaxed);
        Stopped {
            threads,
            closer: self.0,
        }
    }
}

impl Drop for Caller {
    #[inline]
    fn drop(&mut self) {
        self.0.inside.store(false, Ordering::Release);
    }
}

#[inline]
fn pass(thread: &Thread) {
    thread.inside.store(true, Ordering::SeqCst);
    if CLOSED.load(Ordering::SeqCst) {
        thread.inside.store(false, Ordering::Release);
        // Nobody can close the gate while we hold the list.
        let _open = lock(&THREADS);
        thread.inside.store(true, Ordering::SeqCst);
    }
}

fn wait_out(flag: &AtomicBool) {
    while flag.load(Ordering::SeqCst) {
        sleep(Duration::from_micros(1));
    }
}

/// Keeps the gate closed, and so every other thread outside our locks.
#[must_use]
pub struct Stopped {
    threads: MutexGuard<'static, Vec<&'static Thread>>,
    closer: &'static Thread,
}

impl Stopped {
    /// Brings every sleeper to the gate, where it holds no descriptor number.
    pub(crate) fn wake_all(&self) {
        self.threads.iter().for_each(|thread| thread.wake());
        self.threads
            .iter()
            .for_each(|thread| wait_out(&thread.polling));
    }

    /// In a new process: the other threads are gone, and the alarms are the parent's.
    pub(crate) fn forget_others(&self) {
        lock(&SPARE_ALARMS).clear();
        for &thread in self.threads.iter() {
            *lock(&thread.alarm) = None;
            thread.wake_state.take();
            if !std::ptr::eq(thread, self.closer) {
                thread.inside.store(false, Ordering::Relaxed);
                thread.polling.store(false, Ordering::Relaxed);
                thread.owner.store(0, Ordering::Relaxed);
            }
        }
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        CLOSED.store(false, Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_never_gets_to_sleep_lets_the_gate_close() {
        let (inside, done) = (AtomicBool::new(false), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let caller = Caller::enter();
                inside.store(true, Ordering::SeqCst);
                while !done.load(Ordering::SeqCst) {
                    caller.thread().wake_state.notify();
                    assert_eq!(caller.sleep(&mut [], None), Ok(0));
                }
            });
            while !inside.load(Ordering::SeqCst) {
                std::thread::yield_now();
            }
            Caller::enter().await_others();
            done.store(true, Ordering::SeqCst);
        });
    }
}
