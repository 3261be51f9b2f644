//! Counters that are written to files: a socket's when it ends, and the process's at exit.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags};
use xlio_stats::{Record, may_grow_to};

use crate::{Caller, Report, Runtime};

const MEMORY: &str = "packet memory ran out: raise core.resources.memory_limit";
/// Counters that mean a shortage, and what to do about each.
const ADVICE: [(&str, &str); 4] = [
    ("no_memory", MEMORY),
    (
        "rx_drops",
        "frames came faster than they were taken: call the library oftener, or lower performance.completion_queue.periodic_drain_msec",
    ),
    (
        "udp_overflows",
        "a UDP socket's queue was full: raise SO_RCVBUF or performance.override_rcvbuf_limit",
    ),
    (
        "tx_dropped",
        "the interface took frames more slowly than they were sent",
    ),
];

/// Opens a file to add to. The first `%d` becomes the process id.
///
/// It may be in `/tmp`, where another user could have put a link or a file of their own.
pub(super) fn open(pattern: &Path) -> io::Result<OwnedFd> {
    let mut path = pattern.as_os_str().as_bytes().to_vec();
    if let Some(at) = path.windows(2).position(|pair| pair == b"%d") {
        path.splice(at..at + 2, std::process::id().to_string().into_bytes());
    }
    let flags = OFlags::RDWR | OFlags::APPEND | OFlags::CREATE | OFlags::NOFOLLOW;
    let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?;
    let status = rustix::fs::fstat(&file)?;
    if FileType::from_raw_mode(status.st_mode) != FileType::RegularFile
        || status.st_uid != rustix::process::geteuid().as_raw()
    {
        return Err(io::Error::other("it is not a regular file of this user"));
    }
    Ok(file)
}

/// One write, so that those of several processes do not mix.
pub(super) fn append(file: impl AsFd, bytes: &[u8]) -> io::Result<()> {
    let size = || rustix::fs::fstat(&file).map_or(0, |status| status.st_size as u64);
    if !may_grow_to(|| size() + bytes.len() as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    if rustix::io::write(&file, bytes)? < bytes.len() {
        return Err(io::ErrorKind::StorageFull.into());
    }
    Ok(())
}

fn write(pattern: &Path, text: &str) {
    if let Err(error) = open(pattern).and_then(|file| append(file, text.as_bytes())) {
        tracing::warn!("cannot write {}: {error}", pattern.display());
    }
}

impl Runtime {
    /// Keeps the counters of a socket that has left its path.
    pub(crate) fn file_socket(&self, record: Option<Record>) {
        if let (Some(path), Some(record)) = (&self.options.monitoring.socket_file, record) {
            let record = record.number("pid", std::process::id());
            write(path, &format!("{record}\n"));
        }
    }

    /// Writes the report that [`Monitoring::report`](crate::Monitoring::report) asks for. Call it at exit.
    pub fn write_report(&self, _caller: &Caller) {
        let (path, always) = match &self.options.monitoring.report {
            Report::Never => return,
            Report::OnShortage(path) => (path, false),
            Report::Always(path) => (path, true),
        };
        let records = self.records();
        let total = |name| -> u64 { records.iter().filter_map(|it| it.count(name)).sum() };
        let advice: Vec<_> = ADVICE
            .iter()
            .filter(|(name, _)| total(name) > 0)
            .map(|(name, advice)| format!("advice: {name}={}: {advice}", total(name)))
            .collect();
        if always || !advice.is_empty() {
            let lines = records.iter().map(Record::to_string).chain(advice);
            let title = format!("XLIO report of process {}\n", std::process::id());
            write(path, &lines.fold(title, |text, line| text + &line + "\n"));
        }
    }
}
