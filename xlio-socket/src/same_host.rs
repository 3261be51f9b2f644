//! The process's same-host streams, and the poll sets in which threads look for their news.
//!
//! A poll set is driven like an engine: by the threads that use its streams. All streams start in the
//! first, and a busy thread's move to one of its own. Only sleeping and pairing take a lock that all share.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use xlio_engine::Placement;
use xlio_host::Shadow;
use xlio_host::sync::lock;
use xlio_local::{Offer, POLL_SETS, Pairing, PollSet, StreamSet};

use crate::Options;
use crate::owner::{Notice, Owner};
use crate::thread::{MAX_ENGINES, Sleepers, Thread, numbers_in};

pub(crate) struct SameHost {
    shared: Mutex<Shared>,
    poll_sets: [LockedPollSet; POLL_SETS],
    /// A bit for the [engine number](Self::engine_number) of each poll set that has ever had a stream.
    opened: AtomicU64,
    /// Which thread has which poll set.
    pub(crate) placement: Mutex<Placement>,
    /// Whether a stream has made many calls since the last round of placement.
    is_active: AtomicBool,
    /// Streams that were written to lately. Housekeeping looks for stalls in no others.
    examined: Mutex<Vec<Weak<dyn Owner>>>,
    /// Held from taking news until its streams have it. Endpoints are locked under it.
    delivery: Mutex<()>,
}

// Two threads' sets share no cache line, nor a pair that is fetched together.
#[repr(align(128))]
struct LockedPollSet {
    set: Mutex<PollSet<Arc<dyn Owner>>>,
    /// How often a thread has come to poll it, and found it locked.
    contended: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Shared {
    pub(crate) streams: StreamSet<Arc<dyn Owner>>,
    sleepers: Sleepers,
    /// How many of those wait for each poll set.
    sleeping_on: [u32; POLL_SETS],
}

#[inline]
fn poll(set: &mut PollSet<Arc<dyn Owner>>) {
    set.poll(|owner, what| _ = owner.notify(what));
}

/// The numbers of the poll sets in a set of engines.
#[inline]
fn poll_sets_in(engines: u64) -> impl Iterator<Item = usize> {
    numbers_in(engines >> MAX_ENGINES)
}

impl Default for SameHost {
    fn default() -> Self {
        Self {
            shared: Mutex::default(),
            poll_sets: PollSet::all().map(|set| LockedPollSet {
                set: Mutex::new(set),
                contended: AtomicU64::new(0),
            }),
            opened: AtomicU64::new(0),
            placement: Mutex::default(),
            is_active: AtomicBool::new(false),
            examined: Mutex::default(),
            delivery: Mutex::default(),
        }
    }
}

impl SameHost {
    /// Poll sets are numbered after the interfaces' engines, so that one word says what a thread drives.
    #[inline]
    pub(crate) const fn engine_number(poll_set: usize) -> usize {
        MAX_ENGINES + poll_set
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, Shared> {
        lock(&self.shared)
    }

    /// Locks a poll set, to add or remove a stream.
    pub(crate) fn poll_set(&self, number: usize) -> MutexGuard<'_, PollSet<Arc<dyn Owner>>> {
        let bit = 1 << Self::engine_number(number);
        if self.opened() & bit == 0 {
            self.opened.fetch_or(bit, Relaxed);
        }
        lock(&self.poll_sets[number].set)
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

    #[inline]
    pub(crate) fn opened(&self) -> u64 {
        self.opened.load(Relaxed)
    }

    /// Whether there has ever been a stream.
    pub(crate) fn is_used(&self) -> bool {
        self.opened() != 0
    }

    pub(crate) fn owners(&self) -> Vec<Arc<dyn Owner>> {
        self.lock().streams.owners().cloned().collect()
    }

    pub(crate) fn note_activity(&self) {
        if !self.is_active.load(Relaxed) {
            self.is_active.store(true, Relaxed);
        }
    }

    /// Whether a round of placement is worth a look at every stream.
    pub(crate) fn take_activity(&self) -> bool {
        self.is_active.swap(false, Relaxed)
    }

    pub(crate) fn contended_polls(&self) -> u64 {
        (self.poll_sets.iter().map(|it| it.contended.load(Relaxed))).sum()
    }

    /// Polls the sets among `engines`, unless another thread is doing so.
    #[inline]
    pub(crate) fn drive(&self, engines: u64) {
        for locked in poll_sets_in(engines).map(|number| &self.poll_sets[number]) {
            match locked.set.try_lock() {
                Ok(mut set) => poll(&mut set),
                Err(_) => _ = locked.contended.fetch_add(1, Relaxed),
            }
        }
    }

    /// Polls them, after any other thread that is doing so.
    pub(crate) fn drive_in_turn(&self, engines: u64) {
        poll_sets_in(engines).for_each(|number| poll(&mut self.poll_set(number)));
    }

    /// Tells streams what has come through the kernel: their shadows' events, and their peers' notices.
    pub(crate) fn deliver_kernel_events(&self) {
        let _delivery = lock(&self.delivery);
        let mut due = Vec::new();
        (self.lock().streams).housekeeping(|owner| due.push(owner.clone()));
        (due.into_iter()).for_each(|owner| owner.handle(&Notice::PeerNews));
    }

    /// What a thread that is about to sleep on `engines` must watch. One doorbell serves all poll
    /// sets, so one sleeper watches it for the others.
    pub(crate) fn begin_sleep(&self, thread: &'static Thread, engines: u64) -> Option<RawFd> {
        poll_sets_in(engines).next()?;
        let mut shared = self.lock();
        let watches = shared.sleepers.join(thread, 1);
        for number in poll_sets_in(engines) {
            shared.sleeping_on[number] += 1;
            if watches || shared.sleeping_on[number] == 1 {
                self.await_doorbell(number);
            }
        }
        shared.streams.doorbell().filter(|_| watches)
    }

    /// `doorbell` is what [`begin_sleep`](Self::begin_sleep) gave, with what happened to it.
    pub(crate) fn end_sleep(&self, thread: &'static Thread, engines: u64, doorbell: libc::pollfd) {
        if poll_sets_in(engines).next().is_none() {
            return;
        }
        let mut shared = self.lock();
        shared.sleepers.leave(thread, true);
        for number in poll_sets_in(engines) {
            // A signal handler's `fork` has reset the count.
            shared.sleeping_on[number] = shared.sleeping_on[number].saturating_sub(1);
            if shared.sleeping_on[number] == 0 {
                lock(&self.poll_sets[number].set).set_asleep(false);
            }
        }
        if doorbell.revents != 0 {
            shared.streams.drain_doorbell();
            // It may have rung for those who sleep on.
            (0..POLL_SETS)
                .filter(|&number| shared.sleeping_on[number] > 0)
                .for_each(|number| self.await_doorbell(number));
        }
    }

    /// Has a poll set's next news ring the doorbell, and delivers what has come already.
    fn await_doorbell(&self, number: usize) {
        let mut set = self.poll_set(number);
        set.set_asleep(true);
        poll(&mut set);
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
        for (locked, empty) in self.poll_sets.iter().zip(PollSet::all()) {
            *lock(&locked.set) = empty;
            locked.contended.store(0, Relaxed);
        }
        *lock(&self.placement) = Placement::default();
        lock(&self.examined).clear();
        self.opened.store(0, Relaxed);
    }
}
