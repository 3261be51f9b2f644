//! What we know of each descriptor. Pages appear as their numbers come into use.

use std::os::fd::RawFd;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use xlio_host::sync::lock;
use xlio_socket::Endpoint;

use crate::epoll::Set;
use crate::inside::Inside;

const PAGE: usize = 1024;
/// Descriptors from 4,194,304 up stay on the kernel.
const PAGES: usize = 4096;
pub(crate) const CAPACITY: usize = PAGE * PAGES;
const _: () = assert!(CAPACITY as u64 <= crate::epoll::MAX_DESCRIPTOR + 1);

static TABLE: [OnceLock<Box<Page>>; PAGES] = [const { OnceLock::new() }; PAGES];
/// The first page's tags, where a call finds them without following a pointer.
#[unsafe(link_section = "xlio_hot_data")]
static FIRST_TAGS: Tags = [const { AtomicU8::new(0) }; PAGE];
static PAGES_USED: AtomicUsize = AtomicUsize::new(0);

/// A bit for each descriptor that has a stdio stream. Only the pages in use take memory.
static STREAMS: [AtomicU64; CAPACITY / 64] = [const { AtomicU64::new(0) }; _];

type Tags = [AtomicU8; PAGE];

/// Tags are apart from entries, so that an ordinary descriptor costs one byte's load.
struct Page {
    tags: &'static Tags,
    entries: Box<[Mutex<Option<Entry>>]>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Tag {
    /// Not ours in any way.
    Ordinary,
    Socket,
    /// A socket on the kernel for good. Only its options and its close concern us.
    KernelOnly,
    Epoll,
    /// The runtime's own. To the program it is not open.
    Private,
}

#[derive(Clone)]
pub(crate) enum Entry {
    Socket(Arc<Endpoint>),
    Epoll(Arc<Set>),
}

#[inline]
fn find(fd: RawFd) -> Option<(&'static Page, usize)> {
    Some((TABLE.get(fd as usize / PAGE)?.get()?, fd as usize % PAGE))
}

fn make(fd: RawFd) -> Option<(&'static Page, usize)> {
    let number = fd as usize / PAGE;
    TABLE.get(number)?.get_or_init(|| {
        PAGES_USED.fetch_max(number + 1, Ordering::Release);
        Box::new(Page {
            tags: match number {
                0 => &FIRST_TAGS,
                _ => Box::leak(Box::new([const { AtomicU8::new(0) }; PAGE])),
            },
            entries: (0..PAGE).map(|_| Mutex::new(None)).collect(),
        })
    });
    find(fd)
}

fn stream_bit(fd: RawFd) -> Option<(&'static AtomicU64, u64)> {
    Some((STREAMS.get(fd as usize / 64)?, 1 << (fd as usize % 64)))
}

pub(crate) fn has_stream(fd: RawFd) -> bool {
    fd <= libc::STDERR_FILENO
        || stream_bit(fd).is_some_and(|(word, bit)| word.load(Ordering::Relaxed) & bit != 0)
}

pub(crate) fn set_stream(fd: RawFd, has_stream: bool) {
    match stream_bit(fd) {
        Some((word, bit)) if has_stream => word.fetch_or(bit, Ordering::Relaxed),
        Some((word, bit)) => word.fetch_and(!bit, Ordering::Relaxed),
        None => 0,
    };
}

/// Whether the table has room for this number.
pub(crate) fn covers(fd: RawFd) -> bool {
    (fd as usize) < CAPACITY
}

#[inline(always)]
pub(crate) fn tag(fd: RawFd) -> Tag {
    let later = || find(fd).map(|(page, index)| &page.tags[index]);
    let tag = FIRST_TAGS.get(fd as usize).or_else(later);
    match tag.map_or(0, |tag| tag.load(Ordering::Acquire)) {
        0 => Tag::Ordinary,
        1 => Tag::Socket,
        2 => Tag::KernelOnly,
        3 => Tag::Epoll,
        _ => Tag::Private,
    }
}

#[inline]
pub(crate) fn get(fd: RawFd) -> Option<Entry> {
    let (page, index) = find(fd)?;
    let entry = lock(&page.entries[index]);
    if matches!(&*entry, Some(Entry::Socket(endpoint)) if endpoint.is_kernel_only()) {
        page.tags[index].store(Tag::KernelOnly as u8, Ordering::Release);
    }
    entry.clone()
}

#[inline]
pub(crate) fn socket(fd: RawFd) -> Option<Arc<Endpoint>> {
    match get(fd)? {
        Entry::Socket(endpoint) => Some(endpoint),
        Entry::Epoll(_) => None,
    }
}

/// Runs `task` on a socket that is in the table.
#[inline]
pub(crate) fn with_socket<T>(
    fd: RawFd,
    task: impl FnOnce(&Inside, &Arc<Endpoint>) -> T,
) -> Option<T> {
    if !matches!(tag(fd), Tag::Socket | Tag::KernelOnly) {
        return None;
    }
    let inside = Inside::enter()?;
    let endpoint = socket(fd)?;
    Some(task(&inside, &endpoint))
}

pub(crate) fn epoll(fd: RawFd) -> Option<Arc<Set>> {
    match get(fd)? {
        Entry::Epoll(set) => Some(set),
        Entry::Socket(_) => None,
    }
}

/// Sets a descriptor's entry, and returns the one before.
pub(crate) fn replace(fd: RawFd, entry: Option<Entry>) -> Option<Entry> {
    let (page, index) = if entry.is_some() { make(fd) } else { find(fd) }?;
    let mut slot = lock(&page.entries[index]);
    let tag = match entry {
        Some(Entry::Socket(_)) => Tag::Socket,
        Some(Entry::Epoll(_)) => Tag::Epoll,
        None => Tag::Ordinary,
    };
    page.tags[index].store(tag as u8, Ordering::Release);
    std::mem::replace(&mut slot, entry)
}

pub(crate) fn reserve(fd: RawFd, private: bool) {
    if let Some((page, index)) = make(fd) {
        page.tags[index].store(
            if private { Tag::Private } else { Tag::Ordinary } as u8,
            Ordering::Release,
        );
    }
}

/// The descriptors from `first` on that are not ordinary, in order.
pub(crate) fn tagged(first: RawFd) -> impl Iterator<Item = (RawFd, Tag)> {
    let end = (PAGES_USED.load(Ordering::Acquire) * PAGE) as RawFd;
    (first..end)
        .map(|fd| (fd, tag(fd)))
        .filter(|&(_, tag)| tag != Tag::Ordinary)
}

/// The sockets that are or may yet be accelerated, once for each descriptor.
pub(crate) fn sockets() -> impl Iterator<Item = (RawFd, Arc<Endpoint>)> {
    tagged(0)
        .filter(|&(_, tag)| tag == Tag::Socket)
        .filter_map(|(fd, _)| Some((fd, socket(fd)?)))
}

/// How many descriptors the kernel's own table has room for.
pub(crate) fn kernel_size() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status
        .lines()
        .find_map(|line| line.strip_prefix("FDSize:")?.trim().parse().ok())
}
