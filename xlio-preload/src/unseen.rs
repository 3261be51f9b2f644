//! Event loops that we cannot see: epoll through inline system calls, and io_uring.

use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, RawDir};
use xlio_host::sync::lock;
use xlio_socket::Reason;

use crate::table::{self, Tag};

/// How long an answer is believed. An io_uring counts for good.
const FRESH: Duration = Duration::from_secs(1);

pub(crate) const IO_URING: Reason = Reason::permanent(
    "the process uses io_uring, where we cannot see its socket calls; have the program use epoll instead",
);

/// A kernel facility that does not know of adopted sockets. The later one can do more with a socket.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum EventLoop {
    /// It would never report them as ready.
    Epoll,
    /// It could also send and receive on their shadows.
    IoUring,
}

/// Refuses a socket that such a loop may use. `waits_unseen` says that we have seen no wait for it.
pub(crate) fn check(waits_unseen: bool) -> Result<(), Reason> {
    match event_loop() {
        Some(EventLoop::IoUring) => Err(IO_URING),
        Some(EventLoop::Epoll) if waits_unseen => Err(Reason::transient(
            "the program may wait for it with inline system calls; only calls through the C library can be accelerated",
        )),
        _ => Ok(()),
    }
}

/// The process's io_uring, or else an epoll set that was not made through us.
fn event_loop() -> Option<EventLoop> {
    static ANSWER: Mutex<Option<(Option<EventLoop>, Instant)>> = Mutex::new(None);
    let mut answer = lock(&ANSWER);
    answer.take_if(|(found, when)| *found != Some(EventLoop::IoUring) && when.elapsed() > FRESH);
    answer.get_or_insert_with(|| (look(), Instant::now())).0
}

fn look() -> Option<EventLoop> {
    let kind = |fd: i32| {
        let target = std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default();
        match target.to_str()? {
            "anon_inode:[eventpoll]" => Some(EventLoop::Epoll),
            "anon_inode:[io_uring]" => Some(EventLoop::IoUring),
            _ => None,
        }
    };
    // SAFETY: it takes no pointer.
    let is_open = |&fd: &i32| unsafe { crate::real::fcntl(fd, libc::F_GETFD, 0) } >= 0;
    let numbers =
        few_open().unwrap_or_else(|| (0..table::kernel_size().unwrap_or(0) as i32).collect());
    (numbers.into_iter())
        .filter(|&fd| table::tag(fd) == Tag::Ordinary)
        .filter(is_open)
        .filter_map(kind)
        .max()
}

/// The open descriptors, if they are so few that listing them beats trying each number in the kernel's
/// table. `opendir` would call the program's allocator.
fn few_open() -> Option<Vec<i32>> {
    const FEW: usize = 64;
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let directory = rustix::fs::open("/proc/self/fd", flags, Mode::empty()).ok()?;
    let mut buffer = [MaybeUninit::uninit(); 1024];
    let (mut entries, mut numbers) = (RawDir::new(directory, &mut buffer), Vec::new());
    while let Some(entry) = entries.next() {
        numbers.extend(entry.ok()?.file_name().to_str().ok()?.parse::<i32>());
        if numbers.len() > FEW {
            return None;
        }
    }
    Some(numbers)
}
