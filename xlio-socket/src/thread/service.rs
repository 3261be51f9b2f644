//! A thread of the runtime's own, as other threads reach it whether or not it is running.

use std::io;
use std::sync::atomic::{AtomicPtr, Ordering::*, fence};
use std::sync::{Arc, Mutex};

use rustix::thread::{CpuSet, sched_setaffinity};
use xlio_host::PrivateFd;
use xlio_host::sync::lock;

use super::Thread;

#[derive(Default)]
pub(crate) struct Service {
    /// Null unless it is running.
    thread: AtomicPtr<Thread>,
    /// Made beforehand, since the thread itself must not take the lowest free descriptor.
    alarm: Mutex<Option<PrivateFd>>,
}

impl Service {
    /// Call on one of the program's threads, before it starts.
    pub(crate) fn prepare(&self) -> io::Result<()> {
        *lock(&self.alarm) = Some(Thread::make_alarm()?);
        Ok(())
    }

    /// Makes the calling thread the service. It is pinned to `cpus`, if there are any.
    pub(crate) fn start(&self, name: &str, cpus: &[usize]) {
        if let Ok(name) = std::ffi::CString::new(name) {
            let _ = rustix::thread::set_name(&name);
        }
        let mut set = CpuSet::new();
        (cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU)).for_each(|&cpu| set.set(cpu));
        if !cpus.is_empty()
            && let Err(error) = sched_setaffinity(None, &set)
        {
            tracing::warn!("cannot pin the thread {name} to processors {cpus:?}: {error}");
        }
        let thread = Thread::current();
        let alarm = lock(&self.alarm).take();
        *lock(&thread.alarm) = alarm;
        self.thread
            .store(std::ptr::from_ref(thread).cast_mut(), Release);
        fence(SeqCst);
    }

    /// Call after making work for it.
    #[inline]
    pub(crate) fn wake(&self) {
        let mut thread = self.thread.load(Acquire);
        if thread.is_null() {
            // Either a starting thread sees the work, or we see the thread.
            fence(SeqCst);
            thread = self.thread.load(Acquire);
        }
        // SAFETY: it is null or a record, and records are never freed.
        unsafe { thread.as_ref() }.map(Thread::wake);
    }

    /// Its thread has ended, or belongs to the parent process.
    pub(crate) fn forget(&self) {
        self.thread.store(std::ptr::null_mut(), Release);
        *lock(&self.alarm) = None;
    }
}

impl std::task::Wake for Service {
    fn wake(self: Arc<Self>) {
        Self::wake(&self);
    }
}
