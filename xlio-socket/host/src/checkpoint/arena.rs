//! Blocks of a file that the process maps and the keeper reads.

use std::io;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, ftruncate, memfd_create};
use rustix::mm::{Advice, madvise};
use rustix::process::{Resource, getrlimit};
use xlio_shm::Mapping;

use crate::PrivateFd;

/// The file grows by at least this much. Smaller blocks are cut from such a segment.
const SEGMENT: usize = 256 << 10;
/// A free block this large gives its memory back. No architecture's page is larger.
const LARGE: usize = 64 << 10;

/// A power of two of bytes, which stay mapped for the life of the process and have one owner.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub start: NonNull<u8>,
    /// Where it is in the file.
    pub offset: u64,
    pub len: usize,
}

// SAFETY: a block's owner is the only one in this process to touch it, on whichever thread.
unsafe impl Send for Block {}

#[derive(Debug)]
pub(super) struct Arena {
    pub file: PrivateFd,
    file_len: u64,
    /// By the logarithm of their length.
    free: [Vec<Block>; 32],
}

impl Arena {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            file: PrivateFd::copy_of(memfd_create(c"xlio-checkpoints", MemfdFlags::CLOEXEC)?)?,
            file_len: 0,
            free: Default::default(),
        })
    }

    /// A block of `len` bytes, which is a power of two. The first that is asked for is at offset 0.
    pub fn allocate(&mut self, len: usize) -> io::Result<Block> {
        let class = len.ilog2() as usize;
        if let Some(block) = self
            .free
            .get_mut(class)
            .ok_or(io::ErrorKind::OutOfMemory)?
            .pop()
        {
            return Ok(block);
        }
        if len >= SEGMENT {
            return self.grow(len);
        }
        let whole = self.allocate(len * 2)?;
        self.free[class].push(Block {
            // SAFETY: the middle of a block is within its mapping.
            start: unsafe { whole.start.add(len) },
            offset: whole.offset + len as u64,
            len,
        });
        Ok(Block { len, ..whole })
    }

    pub fn free(&mut self, block: Block) {
        if block.len >= LARGE {
            // SAFETY: whole pages of our own, which nobody owns now.
            let _ = unsafe { madvise(block.start.as_ptr().cast(), block.len, Advice::LinuxRemove) };
        }
        self.free[block.len.ilog2() as usize].push(block);
    }

    /// Gives back the pages that lie wholly in free blocks.
    pub fn trim(&mut self) {
        self.join_halves();
        let mut blocks = Vec::from_iter(self.free.iter().flatten());
        blocks.sort_unstable_by_key(|block| block.offset);
        for run in blocks.chunk_by(|one, next| one.offset + one.len as u64 == next.offset) {
            let len = run.iter().map(|block| block.len as u64).sum();
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.file, flags, run[0].offset, len);
        }
    }

    /// Undoes each split whose halves are both free.
    fn join_halves(&mut self) {
        for class in 0..SEGMENT.ilog2() as usize {
            let mut blocks = std::mem::take(&mut self.free[class]);
            blocks.sort_unstable_by_key(|block| block.offset);
            for halves in blocks.chunk_by(|one, next| one.offset ^ next.offset == one.len as u64) {
                let len = halves.len() * halves[0].len;
                self.free[len.ilog2() as usize].push(Block { len, ..halves[0] });
            }
        }
    }

    fn grow(&mut self, len: usize) -> io::Result<Block> {
        let (offset, end) = (self.file_len, self.file_len + len as u64);
        // Passing this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize)
            .current
            .is_some_and(|limit| end > limit)
        {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        ftruncate(&self.file, end)?;
        // SAFETY: it is never dropped, and a child starts an arena of its own.
        let mapping = unsafe { Mapping::at(&self.file, offset, len)?.dont_fork() }?;
        let start = ManuallyDrop::new(mapping).start();
        self.file_len = end;
        let start = NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Block { start, offset, len })
    }
}
