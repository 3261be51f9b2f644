//! The publishing side.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{MemfdFlags, memfd_create};

use crate::Record;
use crate::layout::{ABOUT, ANSWER, NAME, Place, REQUEST, TAKEN};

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
}

impl<F: AsFd> Board<F> {
    /// Makes the file, and has `keep` choose how to hold its descriptor.
    pub fn create(keep: impl FnOnce(OwnedFd) -> io::Result<F>) -> io::Result<Self> {
        let file = keep(memfd_create(NAME, MemfdFlags::CLOEXEC)?)?;
        Ok(Self { file, taken: 0 })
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
        Place::note(socket.as_raw_fd() as u32)
            .map_or(Ok(()), |at| at.write(self.file.as_fd(), &note.encode()))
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
