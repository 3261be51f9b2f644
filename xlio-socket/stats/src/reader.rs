//! The reading side.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};

use crate::layout::{ABOUT, ANSWER, NAME, Place, REQUEST, TAKEN};
use crate::{Record, Request};

const PAUSE: Duration = Duration::from_millis(10);

/// A process has one board for each of its runtimes. Further ones are not read.
const MAX_BOARDS: usize = 64;

/// Another process's [`Board`](crate::Board)s.
#[derive(Debug)]
pub struct Reader(Vec<OpenBoard>);

#[derive(Debug)]
struct OpenBoard {
    /// Open for reading only, and `requests` for writing only. A descriptor that is open for both
    /// thus marks the board's owner, and no reader is mistaken for one.
    file: File,
    requests: File,
    asked: u64,
}

impl Reader {
    /// Fails with `PermissionDenied` for another user's process, and `NotFound` if it has no board.
    pub fn open(pid: u32) -> io::Result<Self> {
        let target = format!("/memfd:{NAME} (deleted)");
        let is_board = |link: &Path| fs::read_link(link).is_ok_and(|to| to.as_os_str() == &*target);
        let mut boards = Vec::new();
        for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
            let link = entry?.path();
            let is_owned = || {
                link.symlink_metadata()
                    .is_ok_and(|it| it.mode() & 0o600 == 0o600)
            };
            if boards.len() == MAX_BOARDS || !is_board(&link) || !is_owned() {
                continue;
            }
            // The process could put another file there meanwhile, so look again before writing.
            let held = rustix::fs::open(&link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            let ours = format!("/proc/self/fd/{}", held.as_raw_fd());
            if is_board(ours.as_ref()) {
                let file = File::open(&ours)?;
                rustix::fs::fcntl_get_seals(&file)?;
                let requests = OpenOptions::new().write(true).open(ours)?;
                boards.push(OpenBoard {
                    file,
                    requests,
                    asked: 0,
                });
            }
        }
        match boards.is_empty() {
            true => Err(io::ErrorKind::NotFound.into()),
            false => Ok(Self(boards)),
        }
    }

    /// What the process says of itself.
    pub fn about(&self) -> Option<Record> {
        self.0.iter().find_map(|board| board.record(ABOUT))
    }

    /// Why the socket with this descriptor and inode is on the kernel, if the process has said.
    pub fn reason(&self, fd: u32, inode: u64) -> Option<String> {
        self.0.iter().find_map(|board| board.reason(fd, inode))
    }

    /// Asks for fresh counters. The process looks for requests twice a second, and oftener after one.
    pub fn ask(&mut self, request: &Request) -> io::Result<()> {
        self.0.iter_mut().try_for_each(|board| board.ask(request))
    }

    /// The answer, or `None` from a process that has no thread to give one.
    ///
    /// Fails with `TimedOut` if it takes longer than `timeout`, as when the process is stopped.
    pub fn answer(&self, timeout: Duration) -> io::Result<Option<Vec<Record>>> {
        let (start, mut all) = (Instant::now(), None::<Vec<_>>);
        for board in &self.0 {
            if let Some(records) = board.answer(timeout.saturating_sub(start.elapsed()))? {
                all.get_or_insert_default().extend(records);
            }
        }
        Ok(all)
    }
}

impl OpenBoard {
    fn reason(&self, fd: u32, inode: u64) -> Option<String> {
        let note = self.record(Place::note(fd)?)?;
        (note.count("inode")? == inode).then(|| Some(note.get("reason")?.to_string()))?
    }

    fn record(&self, place: Place) -> Option<Record> {
        (0..3).find_map(|_| Record::decode(&place.read(self.file.as_fd())?))
    }

    fn ask(&mut self, request: &Request) -> io::Result<()> {
        let (last, pending) = Request::read(self.file.as_fd()).unwrap_or_default();
        // Another reader's request stays in force until the process has taken it.
        let taken = self.record(TAKEN).and_then(|it| it.count("id"));
        let request = if taken < Some(last) {
            request.clone().or(pending)
        } else {
            request.clone()
        };
        self.asked = last.max(self.asked).saturating_add(1);
        REQUEST.write(self.requests.as_fd(), &request.encode(self.asked))
    }

    fn answer(&self, timeout: Duration) -> io::Result<Option<Vec<Record>>> {
        let start = Instant::now();
        loop {
            let text = ANSWER.read(self.file.as_fd()).unwrap_or_default();
            let mut records = text.lines().filter_map(Record::decode);
            if records.next().and_then(|first| first.count("id")) >= Some(self.asked) {
                return Ok(Some(records.collect()));
            }
            if self
                .record(ABOUT)
                .and_then(|about| about.count("answering"))
                != Some(1)
            {
                return Ok(None);
            }
            if start.elapsed() >= timeout {
                return Err(io::ErrorKind::TimedOut.into());
            }
            std::thread::sleep(PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Board;

    #[test]
    fn a_reader_gets_notes_and_fresh_answers_only() -> io::Result<()> {
        let _turn = crate::board::ONE_BOARD.lock();
        let mut board = Board::create(Ok)?;
        let mut reader = Reader::open(std::process::id())?;
        let file = File::open("/proc/self/status")?;
        let (fd, inode) = (file.as_raw_fd() as u32, rustix::fs::fstat(&file)?.st_ino);
        board.note(file.as_fd(), &"é".repeat(300))?;
        assert!(reader.reason(fd, inode).unwrap().starts_with("éé"));
        assert_eq!(reader.reason(fd, inode + 1), None);

        let request = Request {
            log_level: Some("debug".into()),
            dump: Some("socket".into()),
            dump_fd: Some(4),
            ..Request::default()
        };
        reader.ask(&request)?;
        Reader::open(std::process::id())?.ask(&Request::default())?;
        assert_eq!(reader.answer(Duration::ZERO)?, None);
        board.describe(Record::new("process"), true)?;
        assert_eq!(board.take_request(), Some(request));
        assert_eq!(board.take_request(), None);
        let records = vec![Record::new("engine").number("rx_frames", 7u64)];
        board.answer(&records)?;
        assert_eq!(reader.answer(Duration::ZERO)?, Some(records));

        reader.ask(&Request::default())?;
        let stale = reader.answer(Duration::ZERO).unwrap_err();
        assert_eq!(stale.kind(), io::ErrorKind::TimedOut);
        assert_eq!(board.take_request(), Some(Request::default()));
        Ok(())
    }
}
