//! Short-lived child processes that run in our memory, and of which the program never learns.
//!
//! They come straight from clone(2). The C library's `fork` would copy the address space, run the
//! program's handlers and take locks.

use std::ffi::{c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::sync::LazyLock;

use rustix::fs::stat;
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Resource, WaitOptions, getrlimit, waitpid};

/// Such a child sends no `SIGCHLD`, and waitpid(2) sees it only with this option.
pub(crate) const ANY_KIND: WaitOptions = WaitOptions::from_bits_retain(libc::__WALL as u32);

/// Also keeps the calling thread's signals blocked, glibc's own too, until it is dropped. So no handler runs
/// in the child, nor jumps out of the frame that holds the child's job.
pub(crate) struct Stack {
    memory: *mut [MaybeUninit<u128>],
    mask: u64,
}

impl Stack {
    pub(crate) fn new() -> Self {
        const LEN: usize = 32 << 10;
        Self {
            memory: Box::into_raw(Box::new_uninit_slice(LEN / size_of::<u128>())),
            mask: set_signal_mask(u64::MAX),
        }
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        // SAFETY: it is the box of `new`.
        drop(unsafe { Box::from_raw(self.memory) });
        set_signal_mask(self.mask);
    }
}

/// False if it is known beforehand that [`start`] fails.
pub(crate) fn can_start() -> bool {
    // Valgrind ends a program for a clone(2) that is neither a thread nor a fork.
    static IS_UNDER_VALGRIND: LazyLock<bool> = LazyLock::new(|| {
        std::env::var("LD_PRELOAD").is_ok_and(|libraries| libraries.contains("/vgpreload_"))
    });
    !*IS_UNDER_VALGRIND && getrlimit(Resource::Nproc).current != Some(0)
}

/// After unshare(2) of the PID namespace, the first child's end would be the namespace's too.
fn would_be_init() -> bool {
    stat(c"/proc/thread-self/ns/pid_for_children").is_err()
        && stat(c"/proc/thread-self/ns/pid").is_ok()
}

/// Starts a child that shares our memory and descriptors, with these further `flags` and clone(2)'s `child_tid`.
///
/// # Safety
/// `job`, `stack` and `child_tid` outlive the child's use of our memory. `run` takes a `*const T`, and is
/// sound although it has this thread's thread-local storage.
pub(crate) unsafe fn start<T>(
    run: extern "C" fn(*mut c_void) -> c_int,
    job: &T,
    stack: &Stack,
    flags: c_int,
    child_tid: *mut u32,
) -> io::Result<Pid> {
    if !can_start() || would_be_init() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let top = stack.memory.cast::<u128>().wrapping_add(stack.memory.len());
    let flags = flags | libc::CLONE_VM | libc::CLONE_FILES;
    let (job, none) = (std::ptr::from_ref(job).cast_mut(), null_mut::<c_void>());
    // SAFETY: the caller's promise.
    let child = unsafe { libc::clone(run, top.cast(), flags, job.cast(), none, none, child_tid) };
    Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error)
}

/// Its exit status.
pub(crate) fn wait(child: Pid) -> Option<i32> {
    let (_, status) = retry_on_intr(|| waitpid(Some(child), ANY_KIND)).ok()??;
    status.exit_status()
}

/// Gives the former mask.
fn set_signal_mask(mask: u64) -> u64 {
    let mut before = 0u64;
    let (how, len) = (libc::SIG_SETMASK, size_of::<u64>());
    let (new, old) = (&raw const mask, &raw mut before);
    // SAFETY: both masks are valid, and of the size that is passed.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, new, old, len) };
    before
}
