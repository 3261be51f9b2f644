//! Adding to the files that the user has named for counters and captures.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags};
use xlio_stats::may_grow_to;

/// Opens a file to add to. The first `%d` becomes the process id.
///
/// It may be in `/tmp`, where another user could have put a link or a file of their own.
pub(crate) fn open(pattern: &Path) -> io::Result<OwnedFd> {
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
pub(crate) fn append(file: impl AsFd, bytes: &[u8]) -> io::Result<()> {
    let size = || rustix::fs::fstat(&file).map_or(0, |status| status.st_size as u64);
    if !may_grow_to(|| size() + bytes.len() as u64) {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    if rustix::io::write(&file, bytes)? < bytes.len() {
        return Err(io::ErrorKind::StorageFull.into());
    }
    Ok(())
}

/// Adds text to a file, or warns that it cannot.
pub(crate) fn write(pattern: &Path, text: &str) {
    if let Err(error) = open(pattern).and_then(|file| append(file, text.as_bytes())) {
        tracing::warn!("cannot write {}: {error}", pattern.display());
    }
}
