//! The objects that the dynamic linker has loaded, and reading their code.

use std::ffi::{CStr, c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, IoSliceMut};
use std::num::NonZero;
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;

use libc::{Elf64_Phdr, PF_R, PT_LOAD, dl_phdr_info};
use rustix::fs::{Advice, Mode, OFlags};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use xlio_syscalls::Image;

use crate::arguments::{array, can_read};
use crate::elf;

/// This much of an object's start has its headers and its build id.
const HEAD: usize = 1024;

/// An object that cannot be unloaded meanwhile.
pub(super) struct Loaded<'a>(&'a dl_phdr_info);

/// Visits the objects after the first `skipped`, in the order of their loading, until one breaks.
pub(super) fn try_for_each<T>(
    mut skipped: usize,
    mut visit: impl FnMut(&Loaded<'_>) -> ControlFlow<T>,
) -> Option<T> {
    type Visit<'a> = &'a mut dyn FnMut(&dl_phdr_info) -> bool;
    unsafe extern "C" fn call(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: it is the closure below, and the dynamic linker's description of an object.
        unsafe { (*visit.cast::<Visit<'_>>())(&*info).into() }
    }
    let mut result = None;
    let mut ends: Visit<'_> = &mut |info| {
        match skipped.checked_sub(1) {
            Some(left) => skipped = left,
            None => result = visit(&Loaded(info)).break_value(),
        }
        result.is_some()
    };
    // SAFETY: the closure outlives the call.
    unsafe { elf::iterate(call, (&raw mut ends).cast()) };
    result
}

/// Runs `task` while no object can come or go, and tells it how many have been unloaded so far.
pub(super) fn with_list_locked(mut task: impl FnMut(u64)) {
    // The lock is recursive.
    try_for_each(0, |first| {
        task(first.0.dlpi_subs);
        ControlFlow::Break(())
    });
}

impl Loaded<'_> {
    /// Empty for the program.
    fn path(&self) -> &CStr {
        // SAFETY: the dynamic linker gives each object a name.
        unsafe { CStr::from_ptr(self.0.dlpi_name) }
    }

    pub(super) fn file_name(&self) -> &[u8] {
        let mut parts = self.path().to_bytes().rsplit(|&byte| byte == b'/');
        parts.next().unwrap_or_default()
    }

    pub(super) fn headers(&self) -> &[Elf64_Phdr] {
        // SAFETY: they last as long as the object.
        unsafe { array(self.0.dlpi_phdr, self.0.dlpi_phnum.into()) }
    }

    fn segments(&self) -> impl Iterator<Item = &Elf64_Phdr> {
        self.headers().iter().filter(|it| it.p_type == PT_LOAD)
    }

    fn start_of(&self, segment: &Elf64_Phdr) -> u64 {
        self.0.dlpi_addr.wrapping_add(segment.p_vaddr)
    }

    pub(super) fn is_this_library(&self) -> bool {
        let ours = Self::is_this_library as *const () as u64;
        (self.segments()).any(|it| ours.wrapping_sub(self.start_of(it)) < it.p_memsz)
    }

    /// Up to `len` of a segment's bytes, from `offset`. Empty if they cannot be read.
    fn memory(&self, segment: &Elf64_Phdr, offset: u64, len: usize) -> &[u8] {
        let left = segment.p_filesz.saturating_sub(offset) as usize;
        let (start, len) = (
            (self.start_of(segment) + offset) as *const u8,
            len.min(left),
        );
        // The program may have protected or unmapped a part, or the file may have been cut short.
        if segment.p_flags & PF_R == 0 || !can_read(start, len) {
            return &[];
        }
        // SAFETY: they are readable. The search asks only for code and constants.
        unsafe { array(start, len) }
    }

    fn head(&self) -> &[u8] {
        (self.segments().next()).map_or(&[], |first| self.memory(first, 0, HEAD))
    }

    /// The same for the same file, wherever it is loaded.
    pub(super) fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.path(), self.head()).hash(&mut hasher);
        hasher.finish()
    }

    /// Unless it `waits`, a read that needs the disk starts that and fails with `WouldBlock`.
    pub(super) fn image(&self, waits: bool) -> Contents<'_> {
        let path = match self.path() {
            path if path.is_empty() => Some(c"/proc/self/exe"),
            // That number may name another file by now, whose record locks our `close` would release.
            path if names_descriptor(path) => None,
            path => Some(path),
        };
        let flags = OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        // The file may have been replaced since, or the root or the working directory changed.
        let is_same = |file: &OwnedFd| {
            let mut head = vec![0; self.head().len()];
            !head.is_empty()
                && rustix::io::pread(file, &mut head[..], 0) == Ok(head.len())
                && head == self.head()
        };
        Contents {
            object: self,
            file: path
                .and_then(|path| rustix::fs::open(path, flags, Mode::empty()).ok())
                .filter(is_same),
            waits,
        }
    }
}

/// Whether it is like `/proc/self/fd/3`, by which programs load a library from memory.
fn names_descriptor(path: &CStr) -> bool {
    path.to_bytes().rsplit(|&byte| byte == b'/').nth(1) == Some(b"fd")
}

/// An object's bytes. They come from its file if possible, since reading its memory would make all of
/// its code resident in the process.
pub(super) struct Contents<'a> {
    object: &'a Loaded<'a>,
    file: Option<OwnedFd>,
    waits: bool,
}

impl Image for Contents<'_> {
    fn read(&self, segment: &Elf64_Phdr, offset: u64, into: &mut [u8]) -> io::Result<()> {
        if let Some(file) = &self.file {
            let (len, position) = (into.len(), segment.p_offset + offset);
            let mut read = |flags| preadv2(file, &mut [IoSliceMut::new(into)], position, flags);
            let result = match (!self.waits).then(|| read(ReadWriteFlags::NOWAIT)) {
                Some(Err(Errno::AGAIN)) => return Err(read_ahead(file, position)),
                Some(Ok(count)) if (1..len).contains(&count) => {
                    return Err(read_ahead(file, position + count as u64));
                }
                // Some file systems can only wait.
                None | Some(Err(_)) => read(ReadWriteFlags::empty()),
                Some(result) => result,
            };
            if result == Ok(len) {
                return Ok(());
            }
        }
        io::Read::read_exact(&mut self.object.memory(segment, offset, into.len()), into)
    }
}

/// Starts to fetch a file from the disk, which a read with `RWF_NOWAIT` does not do on every kernel.
fn read_ahead(file: &OwnedFd, position: u64) -> io::Error {
    let _ = rustix::fs::fadvise(file, position, NonZero::new(128 << 10), Advice::WillNeed);
    io::ErrorKind::WouldBlock.into()
}
