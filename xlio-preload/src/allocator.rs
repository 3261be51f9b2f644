//! The library's own heap. A signal handler may call us while the program's allocator is locked.
//!
//! dlmalloc gives the system only the top of its heap and segments that are wholly free, so a few
//! lasting allocations would keep all that a burst of connections has touched. Like glibc's
//! `malloc_trim`, this also discards the pages inside free chunks, whenever the bytes in use have
//! fallen by a quarter.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::{self, NonNull};
use std::sync::Mutex;

use dlmalloc::Dlmalloc;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use xlio_host::sync::lock;

/// Fewer freed bytes are not worth the system calls, or the page faults when they are used again.
const MIN_TRIMMED: usize = 1 << 20;
/// The largest and the smallest piece of free memory that is discarded at a time.
const LARGEST_PIECE: usize = 1 << 30;
const SMALLEST_PIECE: usize = 8 << 10;
const PIECE_ALIGNMENT: usize = align_of::<FreePiece>();

pub(crate) struct Allocator(Mutex<Heap>);

struct Heap {
    chunks: Dlmalloc<Pages>,
    in_use: usize,
    /// The most bytes in use since the last trim.
    peak: usize,
}

/// Where dlmalloc gets its segments.
struct Pages {
    may_grow: bool,
}

/// The start of a piece of free memory that a trim holds.
struct FreePiece {
    len: usize,
    next: Option<NonNull<FreePiece>>,
}

impl Allocator {
    pub(crate) const fn new() -> Self {
        Self(Mutex::new(Heap {
            chunks: Dlmalloc::new_with_allocator(Pages { may_grow: true }),
            in_use: 0,
            peak: 0,
        }))
    }
}

impl Heap {
    /// Notes that an allocation of `old` bytes has become `block`, of `new` bytes, unless that is null.
    fn count(&mut self, block: *mut u8, old: usize, new: usize) -> *mut u8 {
        if !block.is_null() {
            self.in_use = self.in_use - old + new;
            self.peak = self.peak.max(self.in_use);
            if self.peak - self.in_use >= (self.peak / 4).max(MIN_TRIMMED) {
                self.trim();
            }
        }
        block
    }

    /// dlmalloc does not list its free chunks, so this allocates them all, largest first.
    #[cold]
    fn trim(&mut self) {
        self.peak = self.in_use;
        self.chunks.allocator_mut().may_grow = false;
        let (mut held, mut len) = (None, LARGEST_PIECE);
        while len >= SMALLEST_PIECE {
            // SAFETY: the alignment is a power of two.
            match NonNull::new(unsafe { self.chunks.malloc(len, PIECE_ALIGNMENT) }) {
                // SAFETY: the piece is ours, aligned, and longer than its header.
                Some(piece) => unsafe {
                    piece.cast().write(FreePiece { len, next: held });
                    held = Some(piece.cast());
                    discard(
                        piece.add(size_of::<FreePiece>()),
                        len - size_of::<FreePiece>(),
                    );
                },
                None => len /= 2,
            }
        }
        self.chunks.allocator_mut().may_grow = true;
        while let Some(piece) = held {
            // SAFETY: it was allocated above, with this length, and its header was not discarded.
            unsafe {
                let FreePiece { len, next } = piece.read();
                self.chunks
                    .free(piece.as_ptr().cast(), len, PIECE_ALIGNMENT);
                held = next;
            }
        }
    }
}

fn page_size() -> usize {
    // SAFETY: it takes no pointer.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Gives the system the whole pages of a range.
///
/// # Safety
/// It is the caller's, who does not need its contents.
unsafe fn discard(start: NonNull<u8>, len: usize) {
    let page = page_size();
    let skipped = start.align_offset(page).min(len);
    // SAFETY: the pages lie within the range.
    let _ = unsafe {
        let first = start.add(skipped).as_ptr().cast();
        madvise(first, (len - skipped) / page * page, Advice::LinuxDontNeed)
    };
}

// SAFETY: each call is dlmalloc's, under the lock.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut heap = lock(&self.0);
        // SAFETY: the caller's layout.
        let block = unsafe { heap.chunks.malloc(layout.size(), layout.align()) };
        heap.count(block, 0, layout.size())
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let mut heap = lock(&self.0);
        // SAFETY: the caller's block, with its layout.
        unsafe { heap.chunks.free(block, layout.size(), layout.align()) };
        heap.count(block, layout.size(), 0);
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let mut heap = lock(&self.0);
        // SAFETY: as above.
        let block = unsafe { (heap.chunks).realloc(block, layout.size(), layout.align(), size) };
        heap.count(block, layout.size(), size)
    }
}

// SAFETY: `alloc` gives fresh mappings, and the others unmap only what dlmalloc has done with.
unsafe impl dlmalloc::Allocator for Pages {
    fn alloc(&self, size: usize) -> (*mut u8, usize, u32) {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let map = || unsafe { mmap_anonymous(ptr::null_mut(), size, access, MapFlags::PRIVATE) };
        match self.may_grow.then(map) {
            Some(Ok(start)) => (start.cast(), size, 0),
            _ => (ptr::null_mut(), 0, 0),
        }
    }

    /// dlmalloc then copies.
    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        ptr::null_mut()
    }

    fn free_part(&self, start: *mut u8, old_size: usize, new_size: usize) -> bool {
        self.free(start.wrapping_add(new_size), old_size - new_size)
    }

    fn free(&self, start: *mut u8, size: usize) -> bool {
        // SAFETY: dlmalloc no longer uses the range.
        unsafe { munmap(start.cast(), size) }.is_ok()
    }

    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        page_size()
    }
}
