//! Descriptors that live in a program's table without being the program's.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::io::fcntl_dupfd_cloexec;
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

/// Learns which descriptors to keep the program away from.
static OBSERVER: OnceLock<fn(RawFd, bool)> = OnceLock::new();
static MOVABLE: Mutex<Vec<Arc<AtomicI32>>> = Mutex::new(Vec::new());

/// The process's record of private descriptors.
#[derive(Debug)]
pub struct Reservations;

impl Reservations {
    /// Has `observer` told of each number that becomes private (`true`) or stops being so.
    pub fn observe(observer: fn(RawFd, bool)) {
        let _ = OBSERVER.set(observer);
    }

    /// Reports a private descriptor that something other than a [`PrivateFd`] owns.
    pub fn report(fd: RawFd, private: bool) {
        if let Some(observer) = OBSERVER.get() {
            observer(fd, private);
        }
    }

    /// The lowest number for a private descriptor: out of the way, yet inside an `fd_set`.
    ///
    /// The kernel reads and writes as many bits of a set as its table has entries, if a careless
    /// `select` lets it, so we must not be what makes the table grow past 1024.
    pub fn floor() -> RawFd {
        let limit = getrlimit(Resource::Nofile)
            .current
            .unwrap_or(u64::MAX)
            .min(1024);
        // Admission and one ring take about twenty.
        let reserved = (limit / 8).max(40).min(limit / 2);
        (limit - reserved) as RawFd
    }

    /// Moves the [`PrivateFd`] with this number to another. False if there is none, or no room.
    ///
    /// # Safety
    /// No thread may go on using a borrow of that descriptor.
    pub unsafe fn vacate(fd: RawFd) -> bool {
        let movable = movable();
        let Some(cell) = movable.iter().find(|cell| cell.load(Relaxed) == fd) else {
            return false;
        };
        // SAFETY: the cell owns this number, and gives it up below.
        let Ok(copy) = raise(unsafe { BorrowedFd::borrow_raw(fd) }) else {
            return false;
        };
        Self::report(copy.as_raw_fd(), true);
        cell.store(copy.into_raw_fd(), Relaxed);
        // SAFETY: the cell no longer names it.
        unsafe { Self::close(fd) };
        true
    }

    /// Closes a private descriptor.
    ///
    /// # Safety
    /// The caller owns it, and nothing uses it afterwards.
    pub unsafe fn close(fd: RawFd) {
        Self::report(fd, false);
        // SAFETY: passed on to the caller.
        drop(unsafe { OwnedFd::from_raw_fd(fd) });
    }
}

fn movable() -> MutexGuard<'static, Vec<Arc<AtomicI32>>> {
    MOVABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn raise(fd: BorrowedFd<'_>) -> rustix::io::Result<OwnedFd> {
    // When all numbers from the floor up are taken, ours grow downward, away from the program's.
    let mut floor = Reservations::floor();
    loop {
        match fcntl_dupfd_cloexec(fd, floor) {
            Err(_) if floor > 3 => floor = (floor - floor / 8 - 1).max(3),
            result => return result,
        }
    }
}

/// Lifts the soft limit for one call. Linux checks it only when it gives a number out.
fn copy_above(fd: BorrowedFd<'_>, soft: u64, hard: Option<u64>) -> rustix::io::Result<OwnedFd> {
    let lifted = Rlimit {
        current: hard,
        maximum: hard,
    };
    if hard == Some(soft) {
        return Err(rustix::io::Errno::MFILE);
    }
    // Two threads that lifted it together might each restore the other's value.
    let _alone = movable();
    let before = prlimit(None, Resource::Nofile, lifted)?;
    let copy = fcntl_dupfd_cloexec(fd, soft.try_into().unwrap_or(RawFd::MAX));
    let meanwhile = prlimit(None, Resource::Nofile, before)?;
    if meanwhile != lifted {
        // A thread of the program has set it.
        prlimit(None, Resource::Nofile, meanwhile)?;
    }
    copy
}

/// A close-on-exec descriptor with a high number, which moves when the program wants that number.
#[derive(Debug)]
pub struct PrivateFd(Arc<AtomicI32>);

impl PrivateFd {
    /// A private duplicate of `fd`.
    pub fn copy_of(fd: impl AsFd) -> std::io::Result<Self> {
        Ok(Self::keep(raise(fd.as_fd())?))
    }

    /// The same for one of many, which must not use up the numbers that the program may open.
    ///
    /// Once an eighth of those are private it gets a number above the soft limit. If the hard limit
    /// leaves no room there, it fails with `EMFILE` at a third.
    pub fn one_of_many(fd: impl AsFd) -> std::io::Result<Self> {
        let limit = getrlimit(Resource::Nofile);
        let (soft, private) = (limit.current.unwrap_or(u64::MAX), movable().len() as u64);
        if private >= soft / 8
            && let Ok(copy) = copy_above(fd.as_fd(), soft, limit.maximum)
        {
            return Ok(Self::keep(copy));
        }
        match private < soft / 3 {
            true => Self::copy_of(fd),
            false => Err(rustix::io::Errno::MFILE.into()),
        }
    }

    /// Makes `fd` private at the number that it has.
    pub(crate) fn keep(fd: OwnedFd) -> Self {
        let fd = fd.into_raw_fd();
        Reservations::report(fd, true);
        let cell = Arc::new(AtomicI32::new(fd));
        movable().push(cell.clone());
        Self(cell)
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: open until we drop; `vacate` answers for borrows that span a move.
        unsafe { BorrowedFd::borrow_raw(self.0.load(Relaxed)) }
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let mut movable = movable();
        if let Some(index) = movable.iter().rposition(|cell| Arc::ptr_eq(cell, &self.0)) {
            movable.swap_remove(index);
        }
        // Closing a packet socket takes milliseconds.
        drop(movable);
        // SAFETY: ours, and no longer in the record.
        unsafe { Reservations::close(self.0.load(Relaxed)) };
    }
}
