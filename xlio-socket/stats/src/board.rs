//! The publishing side.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, PoisonError};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::Record;
use crate::layout::{ABOUT, ANSWER, NAME, NOTES_IN_PAGE, Place, REQUEST, TAKEN, free_notes};

/// The pages of the lowest descriptors are soon used again, and are not worth looking at.
const KEPT_PAGES: u32 = 32;
/// How many pages one [`Board::trim`] looks at.
const TRIMMED_PAGES: usize = 128;

/// What a reader asks for besides fresh counters.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Request {
    /// A new `monitor.log.level`, by name or number.
    pub log_level: Option<String>,
    /// A new `monitor.log.details`.
    pub log_details: Option<u32>,
    /// The kind of record to write to the log.
    pub dump: Option<String>,
    /// The one descriptor to which `dump` applies.
    pub dump_fd: Option<u32>,
}

impl Request {
    /// With whatever else `other` asks for.
    pub(crate) fn or(self, other: Self) -> Self {
        let (dump, dump_fd) = if self.dump.is_some() {
            (self.dump, self.dump_fd)
        } else {
            (other.dump, other.dump_fd)
        };
        Self {
            log_level: self.log_level.or(other.log_level),
            log_details: self.log_details.or(other.log_details),
            dump,
            dump_fd,
        }
    }

    pub(crate) fn encode(&self, id: u64) -> String {
        let mut record = Record::new("request").number("id", id);
        for (name, text) in [("log_level", &self.log_level), ("dump", &self.dump)] {
            record = text.iter().fold(record, |to, text| to.text(name, text));
        }
        for (name, count) in [("log_details", self.log_details), ("fd", self.dump_fd)] {
            record = count.iter().fold(record, |to, &n| to.number(name, n));
        }
        record.encode()
    }

    pub(crate) fn read(file: BorrowedFd<'_>) -> Option<(u64, Self)> {
        let record = Record::decode(&REQUEST.read(file)?)?;
        let small = |name| record.count(name)?.try_into().ok();
        let request = Self {
            log_level: record.get("log_level").map(ToString::to_string),
            log_details: small("log_details"),
            dump: record.get("dump").map(ToString::to_string),
            dump_fd: small("fd"),
        };
        Some((record.count("id")?, request))
    }
}

/// A memory file in which a process says what it is doing.
#[derive(Debug)]
pub struct Board<F> {
    file: F,
    /// The last request that was taken.
    taken: u64,
    /// The pages that have notes, and the next for `trim` to look at.
    noted: Mutex<BTreeSet<u32>>,
    next_trimmed: u32,
}

impl<F: AsFd> Board<F> {
    /// Makes the file, and has `keep` choose how to hold its descriptor.
    pub fn create(keep: impl FnOnce(OwnedFd) -> io::Result<F>) -> io::Result<Self> {
        let file = keep(memfd_create(NAME, MemfdFlags::CLOEXEC)?)?;
        Ok(Self {
            file,
            taken: 0,
            noted: Mutex::default(),
            next_trimmed: KEPT_PAGES,
        })
    }

    /// Describes the process. `answering` says whether a reader should wait for [`answer`](Self::answer).
    pub fn describe(&self, about: Record, answering: bool) -> io::Result<()> {
        let about = about.number("answering", answering);
        ABOUT.write(self.file.as_fd(), &about.encode())
    }

    /// Says why a socket is on the kernel. The note lapses when the number names another file.
    pub fn note(&self, socket: BorrowedFd<'_>, reason: &str) -> io::Result<()> {
        let note = Record::new("note")
            .number("inode", rustix::fs::fstat(socket)?.st_ino)
            .text("reason", reason);
        let fd = socket.as_raw_fd() as u32;
        let Some(place) = Place::note(fd) else {
            return Ok(());
        };
        (self.noted.lock().unwrap_or_else(PoisonError::into_inner)).insert(fd / NOTES_IN_PAGE);
        place.write(self.file.as_fd(), &note.encode())
    }

    /// Gives back the memory of closed descriptors' notes, a part at each call.
    pub fn trim(&mut self, is_open: impl Fn(RawFd) -> bool) {
        let noted = self.noted.get_mut().unwrap_or_else(PoisonError::into_inner);
        let mut rest = noted.range(self.next_trimmed..).copied();
        let pages = Vec::from_iter(rest.by_ref().take(TRIMMED_PAGES));
        self.next_trimmed = rest.next().unwrap_or(KEPT_PAGES);
        for page in pages {
            if !(page * NOTES_IN_PAGE..(page + 1) * NOTES_IN_PAGE).any(|fd| is_open(fd as RawFd)) {
                free_notes(self.file.as_fd(), page);
                noted.remove(&page);
            }
        }
    }

    /// A request that has come since the last one. Costs one system call until a reader has come.
    pub fn take_request(&mut self) -> Option<Request> {
        let (id, request) = Request::read(self.file.as_fd())?;
        if std::mem::replace(&mut self.taken, id) == id {
            return None;
        }
        let _ = TAKEN.write(
            self.file.as_fd(),
            &Record::new("taken").number("id", id).encode(),
        );
        Some(request)
    }

    /// Answers the request that was taken last.
    pub fn answer(&self, records: &[Record]) -> io::Result<()> {
        let first = Record::new("answer").number("id", self.taken);
        let text: String = [&first]
            .into_iter()
            .chain(records)
            .map(Record::encode)
            .collect();
        ANSWER.write(self.file.as_fd(), &text)
    }
}

/// A reader finds every board of a process, so the tests make theirs in turn.
#[cfg(test)]
pub(crate) static ONE_BOARD: Mutex<()> = Mutex::new(());

#[test]
fn only_the_notes_of_closed_descriptors_are_freed() -> io::Result<()> {
    let _turn = ONE_BOARD.lock();
    let mut board = Board::create(Ok)?;
    let copies = (0..600).map(|_| board.file.try_clone());
    let copies = copies.collect::<io::Result<Vec<_>>>()?;
    (copies.iter()).try_for_each(|copy| board.note(copy.as_fd(), "a reason"))?;
    let (closed, open) = (copies[400].as_raw_fd(), copies[500].as_raw_fd());
    board.trim(|fd| fd == open);
    let note = |fd| Place::note(fd as u32)?.read(board.file.as_fd());
    assert!(note(closed).is_none() && note(open).is_some());
    Ok(())
}
