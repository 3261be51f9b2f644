//! Finishing on the kernel a transfer that was begun in user space.
//!
//! A call that has moved bytes stops at an error, which it leaves for the next, and at the urgent
//! mark. A new call would take the one and pass the other, so this waits in `poll` instead.

use std::ffi::{c_int, c_short, c_ulong, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use libc::iovec;
use xlio_host::Shadow;
use xlio_socket::Blocking;

use crate::real;

const SIOCATMARK: c_ulong = 0x8905;
/// `poll` can sleep for ever on a number that has changed hands, so it looks again this often.
const RECHECK: Duration = Duration::from_millis(100);

/// Sends what follows the first `done` bytes, and returns the count in all.
#[cold]
pub(super) unsafe fn send(fd: RawFd, iovecs: &[iovec], done: usize, flags: c_int) -> isize {
    let socket = Socket::new(fd, flags, |blocking| blocking.send);
    let flags = flags | libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    each_iovec(iovecs, done, |start, len| {
        let mut sent = 0;
        while socket.is_same() && !socket.has_hung_up() {
            match real::send(fd, start.add(sent), len - sent, flags) {
                more @ 0.. => sent += more as usize,
                _ if real::errno() == libc::EAGAIN => {}
                _ => break,
            }
            if sent == len {
                break;
            }
            match socket.wait(libc::POLLOUT) {
                0 => break,
                // The error queue would end every wait at once, so let the kernel do the waiting.
                libc::POLLERR => {
                    return sent
                        + real::send(fd, start.add(sent), len - sent, flags & !libc::MSG_DONTWAIT)
                            .max(0) as usize;
                }
                _ => {}
            }
        }
        sent
    })
}

/// The same for a read with `MSG_WAITALL`.
#[cold]
pub(super) unsafe fn receive(fd: RawFd, iovecs: &[iovec], done: usize, flags: c_int) -> isize {
    let socket = Socket::new(fd, flags, |blocking| blocking.recv);
    // `poll` alone would overlook bytes below the low-water mark.
    let has_bytes = || socket.ask(libc::FIONREAD) > 0;
    each_iovec(iovecs, done, |start, len| {
        if !socket.is_same() {
            return 0;
        }
        let goes_on = has_bytes()
            || (socket.wait(libc::POLLIN | libc::POLLPRI) != 0
                && (!socket.has_hung_up() || has_bytes()));
        match goes_on && socket.ask(SIOCATMARK) == 0 {
            true => real::recv(fd, start, len, flags).max(0) as usize,
            false => 0,
        }
    })
}

/// Gives `transfer` the rest of each iovec, until it falls short.
unsafe fn each_iovec(
    iovecs: &[iovec],
    done: usize,
    transfer: impl Fn(*mut c_void, usize) -> usize,
) -> isize {
    let (mut skip, mut total) = (done, done);
    for iov in iovecs {
        let skipped = skip.min(iov.iov_len);
        skip -= skipped;
        let len = iov.iov_len - skipped;
        let moved = match len {
            0 => 0,
            _ => transfer(iov.iov_base.add(skipped), len),
        };
        total += moved;
        if moved < len {
            break;
        }
    }
    total as isize
}

/// The kernel's socket, and how long the program's call may wait for it.
struct Socket {
    fd: RawFd,
    cookie: Option<u64>,
    blocks: bool,
    deadline: Option<Instant>,
}

impl Socket {
    unsafe fn new(fd: RawFd, flags: c_int, limit: fn(Blocking) -> Option<Duration>) -> Self {
        let shadow = Shadow(BorrowedFd::borrow_raw(fd));
        let blocking = Blocking::read(shadow);
        Self {
            fd,
            cookie: shadow.cookie().ok(),
            blocks: flags & libc::MSG_DONTWAIT == 0 && !blocking.nonblocking,
            deadline: limit(blocking).and_then(|limit| Instant::now().checked_add(limit)),
        }
    }

    /// False once another thread has closed the number, which may now be another file's.
    unsafe fn is_same(&self) -> bool {
        Shadow(BorrowedFd::borrow_raw(self.fd)).cookie().ok() == self.cookie
    }

    /// The events, or 0 if the call must not block, its time is up, a signal came or it was closed.
    unsafe fn wait(&self, events: c_short) -> c_short {
        loop {
            let left = match self.deadline {
                _ if !self.blocks => return 0,
                Some(end) => end.saturating_duration_since(Instant::now()),
                None => RECHECK,
            };
            match self.poll(events, left.min(RECHECK)) {
                Some(0) if !left.is_zero() && self.is_same() => {}
                Some(ready) if self.is_same() => return ready,
                _ => return 0,
            }
        }
    }

    unsafe fn has_hung_up(&self) -> bool {
        (self.poll(0, Duration::ZERO)).is_some_and(|ready| ready & libc::POLLHUP != 0)
    }

    unsafe fn poll(&self, events: c_short, limit: Duration) -> Option<c_short> {
        let mut entry = libc::pollfd {
            fd: self.fd,
            events,
            revents: 0,
        };
        let limit = libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos().into(),
        };
        let count = real::ppoll(&raw mut entry, 1, &raw const limit, std::ptr::null());
        (count >= 0).then_some(entry.revents)
    }

    unsafe fn ask(&self, request: c_ulong) -> c_int {
        let mut answer: c_int = 0;
        real::ioctl(self.fd, request, (&raw mut answer).expose_provenance());
        answer
    }
}
