//! Event loops that we cannot see: epoll through inline system calls, and io_uring.
//!
//! Such a loop would never learn that an adopted socket is ready.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use xlio_socket::lock;

use crate::table::{self, Tag};

/// How long a "no" is believed. A "yes" holds for good.
const FRESH: Duration = Duration::from_secs(1);

/// Whether the process has an epoll set or an io_uring that was not made through us.
pub(crate) fn exists() -> bool {
    static ANSWER: Mutex<Option<(bool, Instant)>> = Mutex::new(None);
    let mut answer = lock(&ANSWER);
    answer.take_if(|(found, when)| !*found && when.elapsed() > FRESH);
    answer.get_or_insert_with(|| (look(), Instant::now())).0
}

/// `opendir` would call the program's allocator, so each number in the kernel's table is tried.
fn look() -> bool {
    let is_loop = |fd: &i32| {
        let target = std::fs::read_link(format!("/proc/self/fd/{fd}")).unwrap_or_default();
        matches!(
            target.to_str(),
            Some("anon_inode:[eventpoll]" | "anon_inode:[io_uring]")
        )
    };
    // SAFETY: it takes no pointer.
    let is_open = |&fd: &i32| unsafe { crate::real::fcntl(fd, libc::F_GETFD, 0) } >= 0;
    (0..table::kernel_size().unwrap_or(0) as i32)
        .filter(|&fd| table::tag(fd) == Tag::Ordinary)
        .filter(is_open)
        .any(|fd| is_loop(&fd))
}
