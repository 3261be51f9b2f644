//! Where things are in a board. The file is sparse, so only what is written takes memory.
//!
//! Each place holds a length, a hash and then text. Nobody takes a lock: a reader that catches a
//! write halfway finds the hash wrong, and reads again.

use std::io;
use std::os::fd::BorrowedFd;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::{Resource, getrlimit};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

/// The 2 is the version of this layout.
pub(crate) const NAME: &str = "xlio-stats-2";

const PREFIX: usize = size_of::<Prefix>();
const NOTE: usize = 512;
/// The notes in a small page.
pub(crate) const NOTES_IN_PAGE: u32 = 4096 / NOTE as u32;
const MAX_DESCRIPTORS: u64 = 1 << 21;

/// What comes before a text.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Prefix {
    len: U32,
    hash: U64,
}

/// A range of the file that holds one text.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    offset: u64,
    capacity: usize,
}

pub(crate) const ABOUT: Place = Place::new(0, 4096);
pub(crate) const REQUEST: Place = Place::new(4096, 2048);
pub(crate) const TAKEN: Place = Place::new(6144, 2048);
const NOTES: u64 = 8192;
pub(crate) const ANSWER: Place = Place::new(NOTES + MAX_DESCRIPTORS * NOTE as u64, 256 << 20);

impl Place {
    const fn new(offset: u64, size: usize) -> Self {
        Self {
            offset,
            capacity: size - PREFIX,
        }
    }

    /// Why the socket with this descriptor is on the kernel.
    pub(crate) fn note(fd: u32) -> Option<Self> {
        let fd = u64::from(fd);
        (fd < MAX_DESCRIPTORS).then(|| Self::new(NOTES + fd * NOTE as u64, NOTE))
    }

    /// Text beyond the capacity is cut off.
    pub(crate) fn write(self, file: BorrowedFd<'_>, text: &str) -> io::Result<()> {
        let text = &text.as_bytes()[..text.floor_char_boundary(self.capacity)];
        let prefix = Prefix {
            len: (text.len() as u32).into(),
            hash: hash(text).into(),
        };
        let bytes = [prefix.as_bytes(), text].concat();
        if !may_grow_to(|| self.offset + bytes.len() as u64) {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        rustix::io::pwrite(file, &bytes, self.offset)?;
        Ok(())
    }

    /// `None` if nothing whole is there.
    pub(crate) fn read(self, file: BorrowedFd<'_>) -> Option<String> {
        let mut prefix = Prefix::new_zeroed();
        rustix::io::pread(file, prefix.as_mut_bytes(), self.offset).ok()?;
        let len = prefix.len.get() as usize;
        let mut text = (1..=self.capacity).contains(&len).then(|| vec![0; len])?;
        rustix::io::pread(file, &mut text[..], self.offset + PREFIX as u64).ok()?;
        (hash(&text) == prefix.hash.get()).then(|| String::from_utf8(text).ok())?
    }
}

/// Frees the notes of the descriptors from `page * NOTES_IN_PAGE` to the next such number.
pub(crate) fn free_notes(file: BorrowedFd<'_>, page: u32) {
    let len = u64::from(NOTES_IN_PAGE) * NOTE as u64;
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let _ = fallocate(file, flags, NOTES + u64::from(page) * len, len);
}

/// Whether this process may write a file up to that size. Beyond it, `SIGXFSZ` would end the process.
pub fn may_grow_to(size: impl FnOnce() -> u64) -> bool {
    getrlimit(Resource::Fsize)
        .current
        .is_none_or(|limit| size() <= limit)
}

/// FNV-1a.
fn hash(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}
