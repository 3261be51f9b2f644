//! The process's set of same-host streams, driven like an engine.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use xlio_host::Shadow;
use xlio_host::sync::lock;
use xlio_local::{Offer, Pairing, StreamSet};

use crate::Options;
use crate::owner::{Notice, Owner};
use crate::thread::{Sleepers, Thread};

#[derive(Default)]
pub(crate) struct SameHost {
    shared: Mutex<Shared>,
    /// Whether there has ever been a stream.
    used: AtomicBool,
    /// Streams that were written to lately. Housekeeping looks at no others.
    examined: Mutex<Vec<Weak<dyn Owner>>>,
    /// Held from taking news until its streams have it. Endpoints are locked under it.
    delivery: Mutex<()>,
}

#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) streams: StreamSet<Arc<dyn Owner>>,
    sleepers: Sleepers,
}

impl Shared {
    #[inline]
    fn poll(&mut self) {
        self.streams.poll(|owner, what| _ = owner.notify(what));
    }
}

impl SameHost {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Shared> {
        lock(&self.shared)
    }

    pub(crate) fn pair(&self, options: &Options, shadow: Shadow<'_>, offer: &mut Offer) -> Pairing {
        let streams = &mut self.lock().streams;
        if let Some(directory) = &options.daemon_directory {
            streams.use_daemon(directory);
        }
        streams.pair(shadow, offer)
    }

    /// Hands back the streams that the daemon has revoked.
    pub(crate) fn follow_daemon(&self) {
        if self.lock().streams.follow_daemon() {
            (self.owners().into_iter()).for_each(|owner| owner.handle(&Notice::Check));
        }
    }

    pub(crate) fn mark_used(&self) {
        self.used.store(true, Relaxed);
    }

    pub(crate) fn is_used(&self) -> bool {
        self.used.load(Relaxed)
    }

    pub(crate) fn owners(&self) -> Vec<Arc<dyn Owner>> {
        self.lock().streams.owners().cloned().collect()
    }

    /// Polls, unless another thread is doing so.
    #[inline]
    pub(crate) fn drive(&self) {
        if let Some(Ok(mut shared)) = self.is_used().then(|| self.shared.try_lock()) {
            shared.poll();
        }
    }

    /// Polls, after any other thread that is doing so.
    pub(crate) fn drive_in_turn(&self) {
        if self.is_used() {
            self.lock().poll();
        }
    }

    /// Tells streams what has come through the kernel: their shadows' events, and their peers' notices.
    pub(crate) fn deliver_kernel_events(&self) {
        let _delivery = lock(&self.delivery);
        let mut due = Vec::new();
        (self.lock().streams).housekeeping(|owner| due.push(owner.clone()));
        (due.into_iter()).for_each(|owner| owner.handle(&Notice::PeerNews));
    }

    /// What a thread that is about to sleep must watch.
    pub(crate) fn begin_sleep(&self, thread: &'static Thread) -> Option<RawFd> {
        let mut shared = self.is_used().then(|| self.lock())?;
        let watches = shared.sleepers.join(thread, 1);
        if watches {
            shared.streams.set_asleep(true);
            shared.poll();
        }
        shared.streams.doorbell().filter(|_| watches)
    }

    pub(crate) fn end_sleep(&self, thread: &'static Thread, watched: bool, notified: bool) {
        let Some(mut shared) = self.is_used().then(|| self.lock()) else {
            return;
        };
        if notified {
            shared.streams.drain_doorbell();
        }
        shared.sleepers.leave(thread, true);
        if watched && shared.sleepers.is_watched() {
            // The doorbell that has rung may have been the other watcher's too.
            shared.streams.set_asleep(true);
            shared.poll();
        } else if watched || shared.sleepers.is_empty() {
            // A thread that takes over the watch sets this again, and polls.
            shared.streams.set_asleep(false);
        }
    }

    /// Has housekeeping examine a stream. True if it must be woken for that.
    pub(crate) fn examine_soon(&self, owner: Weak<dyn Owner>) -> bool {
        let mut examined = lock(&self.examined);
        examined.push(owner);
        examined.len() == 1
    }

    pub(crate) fn needs_examining(&self) -> bool {
        !lock(&self.examined).is_empty()
    }

    pub(crate) fn examine(&self) {
        let mut due = std::mem::take(&mut *lock(&self.examined));
        due.sort_unstable_by_key(|owner| owner.as_ptr().addr());
        due.dedup_by_key(|owner| owner.as_ptr().addr());
        // One that is still busy puts itself back on the list.
        (due.iter().filter_map(Weak::upgrade)).for_each(|owner| owner.handle(&Notice::Check));
    }

    /// In a new process, whose parent keeps the streams.
    pub(crate) fn disown(&self) {
        *self.lock() = Shared::default();
        lock(&self.examined).clear();
        self.used.store(false, Relaxed);
    }
}
