//! What the processes that hold one socket know of each other.
//!
//! Those that are related by `fork` are a *family*, which counts its members in shared memory. Families
//! learn of each other from the socket's [`marks`], and of programs without the library by a [`search`].

mod marks;
mod search;

use std::any::Any;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use rustix::net::SendFlags;
use rustix::thread::{Timespec, futex};
use xlio_host::PrivateFd;
use xlio_shm::{Mapping, Shareable};
use xlio_socket::{Holders, Locked, Reason};

pub(crate) use marks::{END_OF_PROGRAMS_LOCKS, Kind, Mark, Marks};
pub(crate) use search::{forget as forget_search, numbers_in};

use crate::process;

#[derive(Default)]
#[repr(C)]
pub(crate) struct Family {
    /// Processes that hold the socket. One that dies is not subtracted, which only costs speed.
    count: AtomicU32,
    /// Whether one of them has it outside the kernel. A futex.
    adopted: AtomicU32,
    /// Whether another wants it back in the kernel.
    wanted: AtomicU32,
    /// The family's [`Kind::Held`] mark, or 0 if no other family can have the socket.
    mark: AtomicU64,
}

// SAFETY: only atomics.
unsafe impl Shareable for Family {}

/// Where a [`Family`] is kept.
pub(crate) enum Storage {
    /// Until the first `fork`.
    Private(Family),
    /// At an index in memory that stays shared across `fork`.
    Shared(Arc<Mapping>, usize),
}

impl Storage {
    pub(crate) fn allocate(count: usize) -> io::Result<impl Iterator<Item = Self>> {
        let page = Arc::new(Mapping::shared_anonymous(count * size_of::<Family>())?);
        Ok((0..count).map(move |index| Self::Shared(page.clone(), index)))
    }
}

/// The marks are read again after as long as the socket has been shared, within these limits.
const LEAST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// How long preloaded holders have to remove their marks, before a search asks whether they still can.
const SEARCH_DELAY: Duration = Duration::from_millis(100);

/// How often a child that waits for a socket asks again, and so finds out whether its parent lives.
const REMINDER: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};

/// One socket's holders, as one process sees them.
pub(crate) struct SocketHolders {
    storage: Storage,
    /// Whether the family counts this process.
    is_counted: bool,
    /// When this process last got the socket, passed it on or forked.
    since: Instant,
    /// What the marks said, and until when that is believed.
    refusal: Option<(Reason, Instant)>,
    /// Wakes the process that had it outside the kernel when this one was forked.
    pub(crate) adopter: Option<Arc<PrivateFd>>,
}

impl SocketHolders {
    /// A family of this process alone.
    pub(crate) fn private() -> Self {
        let family = Family {
            count: 1.into(),
            ..Family::default()
        };
        Self {
            storage: Storage::Private(family),
            is_counted: true,
            since: Instant::now(),
            refusal: None,
            adopter: None,
        }
    }

    /// A socket's, which are made if it has never been shared.
    pub(crate) fn of<'a>(socket: &'a mut Locked<'_>) -> &'a mut Self {
        let is_adopted = socket.is_adopted();
        let holders: &mut dyn Any = &mut **socket.holders().get_or_insert_with(|| {
            let holders = Self::private();
            holders.set_adopted(is_adopted);
            Box::new(holders)
        });
        holders.downcast_mut().expect("no other kind is ever set")
    }

    fn family(&self) -> &Family {
        match &self.storage {
            Storage::Private(family) => family,
            Storage::Shared(page, index) => page.field(index * size_of::<Family>()),
        }
    }

    pub(crate) fn is_private(&self) -> bool {
        matches!(self.storage, Storage::Private(_))
    }

    /// Moves a private family to shared memory.
    pub(crate) fn move_to(&mut self, storage: Storage) {
        if let Storage::Private(before) = std::mem::replace(&mut self.storage, storage) {
            let family = self.family();
            family.count.store(before.count.into_inner(), SeqCst);
            family.adopted.store(before.adopted.into_inner(), SeqCst);
            family.mark.store(before.mark.into_inner(), SeqCst);
        }
    }

    /// Counts the child that is about to be made.
    pub(crate) fn add_child(&mut self) {
        self.family()
            .count
            .fetch_add(self.is_counted.into(), SeqCst);
        self.since = Instant::now();
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.family().wanted.load(SeqCst) != 0
    }

    fn mark(&self) -> Option<Mark> {
        Some(Mark(self.family().mark.load(SeqCst))).filter(|mark| mark.0 != 0)
    }

    /// Makes the family known to other holders. False if the socket takes no further mark.
    pub(crate) fn announce(&mut self, marks: Marks<'_>) -> bool {
        (self.since, self.refusal) = (Instant::now(), None);
        if self.mark().is_some() {
            return true;
        }
        let Some(mark) = marks.add(Mark::new(Kind::Held, process::owner(), 0)) else {
            return false;
        };
        // Another member may have been quicker.
        if (self
            .family()
            .mark
            .compare_exchange(0, mark.0, SeqCst, SeqCst))
        .is_err()
        {
            marks.remove(mark);
        }
        true
    }

    /// Removes all marks if the family, whose mark is `ours`, turns out to be alone.
    fn check_marks(&self, marks: Marks<'_>, ours: Mark, descriptors: usize) -> Result<(), Reason> {
        let mut others = marks.all();
        others.retain(|&mark| mark != ours);
        let has = |kind| others.iter().any(|mark| mark.is(kind));
        if has(Kind::KernelOnly) {
            return Err(Reason::permanent(
                "another process that held it has left it to the kernel for good; see that process's reason",
            ));
        }
        if has(Kind::Outside) {
            return Err(Reason::permanent(
                "it came from another PID namespace, whose processes may still hold it",
            ));
        }
        if !others.is_empty() {
            if !has(Kind::Unknown) && self.since.elapsed() < SEARCH_DELAY {
                return Err(Reason::SharedWithProcess);
            }
            match search::other_holder(marks.0, &others, descriptors, self.since) {
                None => others.iter().for_each(|&mark| marks.remove(mark)),
                Some(_) if has(Kind::Held) => return Err(Reason::SharedWithProcess),
                Some(reason) => return Err(reason),
            }
        }
        marks
            .remove_if_alone(ours)
            .then_some(())
            .ok_or(Reason::SharedWithProcess)
    }

    /// False if the adopter is gone.
    fn wake_adopter(&self) -> bool {
        let sent = (self.adopter.as_deref())
            .map(|line| rustix::net::send(line, &[0], SendFlags::NOSIGNAL));
        matches!(sent, Some(Ok(_) | Err(rustix::io::Errno::AGAIN)))
    }
}

impl Holders for SocketHolders {
    fn is_shared(&self) -> bool {
        self.family().count.load(SeqCst) > 1
    }

    fn check_alone(&mut self, socket: BorrowedFd<'_>, descriptors: usize) -> Result<(), Reason> {
        if self.is_shared() {
            // A relative may pass it on, so no earlier search holds.
            self.since = Instant::now();
            return Err(Reason::SharedWithProcess);
        }
        let Some(ours) = self.mark() else {
            return Ok(());
        };
        let now = Instant::now();
        if let Some((reason, _)) = self.refusal.as_ref().filter(|(_, until)| now < *until) {
            return Err(reason.clone());
        }
        let checked = self.check_marks(Marks(socket), ours, descriptors);
        let until = now + (now - self.since).clamp(LEAST_PAUSE, LONGEST_PAUSE);
        self.refusal = checked.clone().err().map(|reason| (reason, until));
        checked.inspect(|()| self.family().mark.store(0, SeqCst))
    }

    fn set_holding(&mut self, socket: Option<BorrowedFd<'_>>, holds: bool) {
        if std::mem::replace(&mut self.is_counted, holds) == holds {
            return;
        }
        let is_only_member = match holds {
            true => self.family().count.fetch_add(1, SeqCst) == 0,
            false => self.family().count.fetch_sub(1, SeqCst) == 1,
        };
        match (socket.map(Marks), self.mark().filter(|_| is_only_member)) {
            (Some(marks), Some(mark)) if holds => marks.restore(mark),
            (Some(marks), Some(mark)) => marks.remove_at_close(mark),
            _ => {}
        }
    }

    fn keep_on_kernel(&self, socket: BorrowedFd<'_>) {
        if self.mark().is_some() {
            Marks(socket).set(Mark::plain(Kind::KernelOnly));
        }
    }

    fn set_adopted(&self, adopted: bool) {
        let family = self.family();
        family.adopted.store(adopted.into(), SeqCst);
        if !adopted && family.wanted.swap(0, SeqCst) != 0 {
            let _ = futex::wake(&family.adopted, futex::Flags::empty(), i32::MAX as u32);
        }
    }

    fn recall(&self) -> bool {
        let family = self.family();
        while family.adopted.load(SeqCst) != 0 {
            family.wanted.store(1, SeqCst);
            if !self.wake_adopter() {
                return family.adopted.load(SeqCst) == 0;
            }
            let _ = futex::wait(&family.adopted, futex::Flags::empty(), 1, Some(&REMINDER));
        }
        family.wanted.store(0, SeqCst);
        true
    }
}
