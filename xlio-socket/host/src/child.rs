//! Short jobs in a child process that the program never learns of.

use std::ffi::c_int;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, WaitOptions, waitpid};

/// Sets the calling thread's mask of all signals, glibc's own too, and gives the former one.
pub(crate) fn set_signal_mask(mask: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: both masks are valid, and of the size that is passed.
    unsafe {
        let (new, old) = (&raw const mask, &raw mut before);
        libc::syscall(
            libc::SYS_rt_sigprocmask,
            libc::SIG_SETMASK,
            new,
            old,
            size_of::<u64>(),
        );
    }
    before
}

/// Runs `job` in a copy of the process that is made with these `clone` flags, and gives its wait
/// status, which is 0 if the job succeeded. It sends no SIGCHLD and runs no signal handler.
///
/// # Safety
/// `job` may only make system calls, since other threads' locks stay taken in the copy. The flags
/// must not share memory.
pub(crate) unsafe fn run(flags: c_int, job: impl FnOnce() -> bool) -> Option<c_int> {
    let mask = set_signal_mask(u64::MAX);
    // SAFETY: the child has a copy of our memory, and ends without returning.
    let child = unsafe {
        let child = libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0);
        if child == 0 {
            libc::syscall(libc::SYS_exit, c_int::from(!job()));
        }
        child
    };
    set_signal_mask(mask);
    let child = Pid::from_raw(child.max(0) as i32)?;
    let any_kind = WaitOptions::from_bits_retain(libc::__WALL as u32);
    let (_, status) = retry_on_intr(|| waitpid(Some(child), any_kind)).ok()??;
    Some(status.as_raw())
}
