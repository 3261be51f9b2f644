//! Threads that each close one descriptor and end, so that nobody else waits if the close hangs.
//!
//! They come straight from clone(2), on stacks that are set aside. A thread of the C library's would
//! allocate and take locks, which a preloaded library may not do within a program's call.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};

use rustix::io::{FdFlags, fcntl_setfd};

/// Descriptors that may be hanging or left open before no more are taken.
const MAX_UNCLOSED: usize = 16;
/// One message may come on top of those.
const THREADS: usize = MAX_UNCLOSED + 2 * crate::unix::MAX_FILES;
const STACK: usize = 4096;
const NO_FILE: c_int = -1;
/// How often to yield to a new thread, so that the descriptor's number is free when we go on.
const YIELDS: usize = 100;

#[repr(C, align(16))]
struct Thread {
    stack: UnsafeCell<[u8; STACK]>,
    /// The id of its process. The kernel sets this to 0 when the thread has ended.
    is_running: AtomicI32,
    /// Until the thread takes it.
    file: AtomicI32,
}

// SAFETY: only the thread that was started on a stack touches it.
unsafe impl Sync for Thread {}

static ALL: [Thread; THREADS] = [const {
    Thread {
        stack: UnsafeCell::new([0; STACK]),
        is_running: AtomicI32::new(0),
        file: AtomicI32::new(0),
    }
}; THREADS];
static LEFT_OPEN: AtomicUsize = AtomicUsize::new(0);

/// What `is_running` holds for a thread of this process. A child of `fork` has none of its parent's.
fn running() -> i32 {
    std::process::id() as i32
}

pub(crate) fn has_room() -> bool {
    let ours = running();
    let running = ALL.iter().filter(|it| it.is_running.load(SeqCst) == ours);
    running.count() + LEFT_OPEN.load(SeqCst) < MAX_UNCLOSED
}

/// If no thread can be started, as under an `RLIMIT_NPROC` of 0, the descriptor stays open for good.
pub(crate) fn close(file: OwnedFd) {
    let ours = running();
    let claim = |it: &&Thread| it.is_running.swap(ours, SeqCst) != ours;
    if !(ALL.iter().find(claim)).is_some_and(|it| it.start(file.as_raw_fd())) {
        // Otherwise `exec` would close it, and wait.
        let _ = fcntl_setfd(&file, FdFlags::empty());
        LEFT_OPEN.fetch_add(1, SeqCst);
    }
    std::mem::forget(file);
}

impl Thread {
    fn start(&'static self, file: c_int) -> bool {
        const FLAGS: c_int = libc::CLONE_VM
            | libc::CLONE_FS
            | libc::CLONE_FILES
            | libc::CLONE_SIGHAND
            | libc::CLONE_THREAD
            | libc::CLONE_SYSVSEM
            | libc::CLONE_CHILD_CLEARTID;
        self.file.store(file, SeqCst);
        let top = self.stack.get().wrapping_add(1).cast();
        let (argument, none) = (self.file.as_ptr().cast(), null_mut::<c_void>());
        let mask = set_signal_mask(u64::MAX);
        // SAFETY: the stack is claimed. The thread shares our thread-local storage, but `run` does not
        // use that, and no signal handler can run there.
        let id = unsafe {
            let cleared = self.is_running.as_ptr();
            libc::clone(run, top, FLAGS, argument, none, none, cleared)
        };
        set_signal_mask(mask);
        if id < 0 {
            self.is_running.store(0, SeqCst);
            return false;
        }
        for _ in (0..YIELDS).take_while(|_| self.file.load(SeqCst) != NO_FILE) {
            std::thread::yield_now();
        }
        true
    }
}

extern "C" fn run(file: *mut c_void) -> c_int {
    // SAFETY: `start` passes its static `file`, which owns the descriptor. rustix sets no `errno`.
    unsafe { rustix::io::close(AtomicI32::from_ptr(file.cast()).swap(NO_FILE, SeqCst)) };
    0
}

/// Sets the calling thread's mask of all signals, glibc's own too, and gives the former one.
pub(crate) fn set_signal_mask(mask: u64) -> u64 {
    let mut before = 0u64;
    let (how, len) = (libc::SIG_SETMASK, size_of::<u64>());
    let (new, old) = (&raw const mask, &raw mut before);
    // SAFETY: both masks are valid, and of the size that is passed.
    unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, new, old, len) };
    before
}
