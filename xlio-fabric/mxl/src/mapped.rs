//! A file that other processes change while we have it mapped.

use std::fs::{File, OpenOptions};
use std::ops::Deref;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use xlio_shm::{Mapping, Protection};

use crate::error::{Doing, Result, require};

pub struct Mapped {
    pub file: File,
    pub path: PathBuf,
    mapping: Mapping,
}

impl Mapped {
    /// Maps a file that must have exactly `len` bytes.
    pub fn open(path: &Path, len: usize, writable: bool) -> Result<Self> {
        let file = OpenOptions::new()
            .read(true)
            .write(writable)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .doing("open", path)?;
        check_size(&file, path, len)?;
        let protection = if writable {
            Protection::ReadWrite
        } else {
            Protection::Read
        };
        Ok(Self {
            mapping: Mapping::file(&file, len, protection).doing("map", path)?,
            file,
            path: path.into(),
        })
    }

    /// Fails if the file has been cut since, when touching it would raise SIGBUS.
    pub fn check(&self) -> Result<()> {
        check_size(&self.file, &self.path, self.len())
    }
}

impl Deref for Mapped {
    type Target = Mapping;

    fn deref(&self) -> &Mapping {
        &self.mapping
    }
}

fn check_size(file: &File, path: &Path, len: usize) -> Result<()> {
    let size = rustix::fs::fstat(file).doing("examine", path)?.st_size;
    require!(
        size as u64 == len as u64,
        "{} is truncated or inconsistent: it has {size} bytes, not {len}",
        path.display()
    );
    Ok(())
}
