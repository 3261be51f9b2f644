//! A [`Thread`] record for an asynchronous task, so that it can sleep on the rings as a thread does.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::Waker;

use xlio_host::sync::lock;

use super::{ASLEEP, Thread};

/// Records are never freed, so those of ended tasks are used again.
static SPARE: Mutex<Vec<&'static Thread>> = Mutex::new(Vec::new());

pub(crate) struct TaskRecord {
    thread: &'static Thread,
    /// Sockets whose tasks were woken since this one last looked.
    pub(crate) events: AtomicUsize,
}

impl Default for TaskRecord {
    fn default() -> Self {
        let thread = lock(&SPARE).pop().unwrap_or_else(|| {
            Box::leak(Box::new(Thread {
                task: Some(Mutex::new(Waker::noop().clone())),
                ..Thread::default()
            }))
        });
        let events = AtomicUsize::new(0);
        Self { thread, events }
    }
}

impl TaskRecord {
    #[inline]
    pub(crate) fn thread(&self) -> &'static Thread {
        self.thread
    }

    /// Has the next notification call `waker`. False if there has been one already.
    pub(crate) fn announce_sleep(&self, waker: &Waker) -> bool {
        (self.thread.task.iter()).for_each(|task| lock(task).clone_from(waker));
        let state = &self.thread.wake_state;
        state.announce_sleep() || state.0.load(Ordering::Acquire) == ASLEEP
    }
}

impl Drop for TaskRecord {
    fn drop(&mut self) {
        lock(&SPARE).push(self.thread);
    }
}
