//! Marks on a socket that tell unrelated processes who holds it, or is about to.
//!
//! Linux does not say how many descriptors a socket has. But a socket can carry record locks, and one
//! of the open file description (`F_OFD_SETLK` in fcntl(2)) is seen by every holder, needs no
//! privilege, and lasts until it is removed or the socket ends. So each mark is a lock on one byte,
//! whose offset says what it means.
//!
//! A process marks a socket before it passes it on, and only a holder adds a mark. Whoever finds no
//! mark but its own is therefore alone. A mark that is left behind only costs speed.

use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use crate::real;

/// From the highest bits of an offset: the kind, the PID namespace and the id of the process that set it, a
/// detail, and an index that tells equal marks apart. The lowest bit is 0, since Linux would merge
/// adjacent locks.
const KIND_SHIFT: u32 = 60;
/// The low bits of the namespace's inode. Linux gives a new namespace the lowest number that is free.
const NAMESPACE: Range<u32> = 42..KIND_SHIFT;
/// As wide as Linux's largest process id.
const PROCESS: Range<u32> = 20..NAMESPACE.start;
const DETAIL: Range<u32> = 5..PROCESS.start;
const INDICES: u64 = 1 << (DETAIL.start - 1);
const MAX_LISTED: usize = 256;
const EVERYTHING: Range<u64> = OWN_BYTE..i64::MAX as u64;
/// Takes a lock of the process's own, which Linux removes at `close` and hides from that process.
const OWN_BYTE: u64 = (1 << KIND_SHIFT) - 2;
/// The program's own locks are cut off before this offset, so that they touch none of ours.
pub(crate) const END_OF_PROGRAMS_LOCKS: i64 = OWN_BYTE as i64 - 1;

/// What a mark says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A process holds it, or those that were forked from it do.
    Held = 1,
    /// A process has sent it with `SCM_RIGHTS`. The detail names the Unix socket that it waits in.
    Sent,
    /// A process calls `exec`. The detail is a hash of the program's name.
    Executed,
    /// The same, for a child that the process starts.
    Spawned,
    /// A program without the library may have had it, and may have it still.
    Unknown,
    /// It came from outside a PID namespace, where no search can follow it.
    Outside,
    /// A holder did something with it that only the kernel implements.
    KernelOnly,
}

/// The offset of a mark's byte, which is never 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Mark(pub(super) u64);

impl Mark {
    pub(crate) fn new(kind: Kind, process: u32, detail: u32) -> Self {
        let fields = place(NAMESPACE, pid_namespace())
            | place(PROCESS, process.into())
            | place(DETAIL, detail.into());
        Self((kind as u64) << KIND_SHIFT | fields)
    }

    /// For a copy that this process sends to the Unix socket with the inode `receiver`, if that is known.
    pub(crate) fn sent(receiver: Option<u64>) -> Self {
        Self::new(Kind::Sent, std::process::id(), receiver_detail(receiver))
    }

    /// One that says nothing but its kind.
    pub(crate) fn plain(kind: Kind) -> Self {
        Self::new(kind, 0, 0)
    }

    pub(crate) fn is(self, kind: Kind) -> bool {
        self.0 >> KIND_SHIFT == kind as u64
    }

    pub(crate) fn is_sent_to(self, receiver: Option<u64>) -> bool {
        self.is(Kind::Sent) && self.has(DETAIL, receiver_detail(receiver).into())
    }

    /// Whether the process that has this id in our PID namespace set it.
    pub(crate) fn is_from(self, process: u32) -> bool {
        self.has(PROCESS, process.into()) && self.is_from_namespace(pid_namespace())
    }

    pub(super) fn is_from_namespace(self, inode: u64) -> bool {
        self.has(NAMESPACE, inode)
    }

    fn has(self, field: Range<u32>, value: u64) -> bool {
        self.0 & place(field.clone(), u64::MAX) == place(field, value)
    }

    /// The offsets of all that equal it but for their index.
    fn copies(self) -> Range<u64> {
        self.0..self.0 + 2 * INDICES
    }
}

/// Puts as many of a value's low bits as fit in a field of an offset.
fn place(field: Range<u32>, value: u64) -> u64 {
    (value & ((1 << field.len()) - 1)) << field.start
}

/// 0 only for a receiver that is not known.
fn receiver_detail(inode: Option<u64>) -> u32 {
    inode.map_or(0, |inode| 1 + (inode % ((1 << DETAIL.len()) - 1)) as u32)
}

/// The inode of this process's PID namespace, or 0 without `/proc`.
pub(super) fn pid_namespace() -> u64 {
    rustix::fs::stat(c"/proc/self/ns/pid").map_or(0, |stat| stat.st_ino)
}

/// The marks of one socket.
#[derive(Clone, Copy)]
pub(crate) struct Marks<'a>(pub(crate) BorrowedFd<'a>);

impl Marks<'_> {
    /// Sets a mark that is the same however often it is set. False if the kernel has no room.
    pub(crate) fn set(self, mark: Mark) -> bool {
        self.lock(libc::F_OFD_SETLK, libc::F_RDLCK, mark.0..mark.0 + 1)
            .is_some()
    }

    /// Sets one more copy of a mark, and gives that.
    pub(crate) fn add(self, mark: Mark) -> Option<Mark> {
        let is_free = |&offset: &u64| self.any(offset..offset + 1).is_none();
        let copy = Mark(mark.copies().step_by(2).find(is_free)?);
        self.set(copy).then_some(copy)
    }

    /// Some copy of a mark.
    pub(crate) fn find(self, mark: Mark) -> Option<Mark> {
        self.any(mark.copies())
    }

    pub(crate) fn remove(self, mark: Mark) {
        self.lock(libc::F_OFD_SETLK, libc::F_UNLCK, mark.0..mark.0 + 1);
    }

    /// Removes a holder's mark as of the moment when its process closes the socket.
    pub(super) fn remove_at_close(self, mark: Mark) {
        if self.lock_own_byte(libc::F_RDLCK) {
            self.remove(mark);
        }
    }

    /// Undoes [`remove_at_close`](Self::remove_at_close).
    pub(super) fn restore(self, mark: Mark) {
        if self.set(mark) {
            self.lock_own_byte(libc::F_UNLCK);
        }
    }

    /// Removes a holder's mark if there is no other. Unlike a [list](Self::all), this asks one question,
    /// and so cannot miss a mark that another process is replacing.
    pub(super) fn remove_if_alone(self, mark: Mark) -> bool {
        self.remove_at_close(mark);
        let is_alone = self.any(EVERYTHING).is_none();
        match is_alone {
            true => _ = self.lock_own_byte(libc::F_UNLCK),
            false => self.restore(mark),
        }
        is_alone
    }

    pub(crate) fn all(self) -> Vec<Mark> {
        let (mut marks, mut ranges) = (Vec::new(), vec![EVERYTHING]);
        while let Some(range) = ranges.pop().filter(|_| marks.len() < MAX_LISTED) {
            // The lock of a program without the library may begin before the range.
            if let Some(mark) = self.any(range.clone()).filter(|it| range.contains(&it.0)) {
                marks.push(mark);
                let rest = [range.start..mark.0, mark.0 + 1..range.end];
                ranges.extend(rest.into_iter().filter(|range| !range.is_empty()));
            }
        }
        marks
    }

    /// A failure counts as a mark.
    fn any(self, range: Range<u64>) -> Option<Mark> {
        match self.lock(libc::F_GETLK, libc::F_WRLCK, range) {
            Some(found) => {
                (c_int::from(found.l_type) != libc::F_UNLCK).then_some(Mark(found.l_start as u64))
            }
            None => Some(Mark::plain(Kind::KernelOnly)),
        }
    }

    fn lock_own_byte(self, kind: c_int) -> bool {
        self.lock(libc::F_SETLK, kind, OWN_BYTE..OWN_BYTE + 1)
            .is_some()
    }

    fn lock(self, command: c_int, kind: c_int, range: Range<u64>) -> Option<libc::flock> {
        let mut lock = libc::flock {
            l_type: kind as _,
            l_whence: libc::SEEK_SET as _,
            l_start: range.start as _,
            l_len: (range.end - range.start) as _,
            l_pid: 0,
        };
        // SAFETY: these commands take one `struct flock`.
        let result = unsafe { real::fcntl(self.0.as_raw_fd(), command, &raw mut lock as usize) };
        (result == 0).then_some(lock)
    }
}
