//! Locks, sleeps and threads for code that runs inside another program.

use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use libc::pollfd;

/// Locks a mutex whose data stays valid at every step, so that poison means nothing.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An entry for [`poll`] that waits for input. One without a descriptor is ignored.
pub fn readable(fd: impl Into<Option<RawFd>>) -> pollfd {
    pollfd {
        fd: fd.into().unwrap_or(-1),
        events: libc::POLLIN,
        revents: 0,
    }
}

/// `ppoll`, without being a cancellation point. The error is an `errno`.
pub fn poll(set: &mut [pollfd], timeout: Option<Duration>) -> Result<usize, i32> {
    let mut time = timeout.map(|time| libc::timespec {
        tv_sec: time.as_secs() as _,
        tv_nsec: time.subsec_nanos().into(),
    });
    let time = time
        .as_mut()
        .map_or(std::ptr::null_mut(), std::ptr::from_mut);
    // SAFETY: the set and the time are valid and writable.
    let ready = unsafe {
        libc::syscall(
            libc::SYS_ppoll,
            set.as_mut_ptr(),
            set.len(),
            time,
            0usize,
            8usize,
        )
    };
    usize::try_from(ready).map_err(|_| std::io::Error::last_os_error().raw_os_error().unwrap_or(0))
}

/// Sleeps, without being a cancellation point. Unlike a yield, it lets a thread of lower priority run.
pub fn sleep(time: Duration) {
    let _ = rustix::thread::nanosleep(&time.try_into().unwrap_or_default());
}

/// For starting a thread, which inherits the mask: the program's signals go to the program's threads.
pub fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let started = start();
    // SAFETY: as above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    started
}
