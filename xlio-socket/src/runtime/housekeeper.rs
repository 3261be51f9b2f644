//! Starting, prodding and stopping the housekeeping thread.

use std::ffi::c_void;
use std::io;
use std::mem::MaybeUninit;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use xlio_host::{Monitor, PrivateFd};

use super::{Runtime, housekeeping};
use crate::{Caller, Reason, Thread, lock};

#[derive(Default)]
pub(super) struct Housekeeper {
    wanted: AtomicBool,
    started: AtomicBool,
    pub(super) stopping: AtomicBool,
    handle: Mutex<Option<libc::pthread_t>>,
    pub(super) thread: Mutex<Option<&'static Thread>>,
    /// Made beforehand, since the thread itself must not take the lowest free descriptor.
    pub(super) alarm: Mutex<Option<PrivateFd>>,
    pub(super) monitor: Mutex<Option<Monitor>>,
    pub(super) recall: Mutex<Option<RecallLine>>,
}

/// How a child asks for a socket back. Its end stops working when this process is gone.
pub(super) struct RecallLine {
    pub(super) ours: PrivateFd,
    pub(super) theirs: std::sync::Arc<PrivateFd>,
}

impl RecallLine {
    pub(super) fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) =
            rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        Ok(Self {
            ours: PrivateFd::copy_of(ours)?,
            theirs: PrivateFd::copy_of(theirs)?.into(),
        })
    }
}

impl Runtime {
    /// Prods the adopter at the other end of a recall line. False if it is gone.
    pub(crate) fn remind(line: &PrivateFd) -> bool {
        matches!(
            rustix::net::send(line, &[0], SendFlags::NOSIGNAL),
            Ok(_) | Err(rustix::io::Errno::AGAIN)
        )
    }

    pub(crate) fn kick(&self) {
        if let Some(thread) = *lock(&self.housekeeper.thread) {
            thread.wake();
        }
    }

    /// Before an adoption. Subscribing first means that no change after its lookups is missed.
    pub(crate) fn need_housekeeping(&self, wire: bool) -> io::Result<()> {
        let mut monitor = lock(&self.housekeeper.monitor);
        if wire && monitor.is_none() {
            *monitor = Some(Monitor::open()?);
            self.kick();
        }
        if !self.housekeeper.wanted.load(SeqCst) {
            *lock(&self.housekeeper.alarm) = Some(Thread::make_alarm()?);
            self.housekeeper.wanted.store(true, SeqCst);
        }
        Ok(())
    }

    /// After an adoption, with no lock held.
    #[inline]
    pub(crate) fn ensure_housekeeping(&'static self, caller: &Caller) {
        let housekeeper = &self.housekeeper;
        if !housekeeper.started.load(SeqCst)
            && housekeeper.wanted.load(SeqCst)
            && !housekeeper.started.swap(true, SeqCst)
        {
            self.start_housekeeping(caller);
        }
    }

    #[cold]
    fn start_housekeeping(&'static self, caller: &Caller) {
        // Creating a thread calls the program's allocator, whose fork handlers may hold its locks.
        match caller.outside(|| spawn(self)) {
            Ok(handle) => *lock(&self.housekeeper.handle) = Some(handle),
            Err(error) => {
                tracing::warn!("cannot start a thread: {error}; all traffic stays on the kernel");
                self.suspend(caller, &Reason::lasting("there is no housekeeping thread"))
                    .keep();
                self.forget_housekeeping();
            }
        }
    }

    pub(super) fn stop_housekeeping(&self, caller: &Caller) {
        let handle = loop {
            let handle = lock(&self.housekeeper.handle).take();
            if handle.is_some() || !self.housekeeper.started.load(SeqCst) {
                break handle;
            }
            // Another thread is starting or stopping it.
            let _ = caller.outside(|| {
                rustix::thread::nanosleep(&rustix::thread::Timespec {
                    tv_sec: 0,
                    tv_nsec: 50_000,
                })
            });
        };
        if let Some(handle) = handle {
            self.housekeeper.stopping.store(true, SeqCst);
            self.kick();
            // SAFETY: the thread is ours, and is joined once.
            caller.outside(|| unsafe { libc::pthread_join(handle, std::ptr::null_mut()) });
        }
        self.forget_housekeeping();
    }

    pub(super) fn forget_housekeeping(&self) {
        let housekeeper = &self.housekeeper;
        *lock(&housekeeper.handle) = None;
        *lock(&housekeeper.thread) = None;
        *lock(&housekeeper.alarm) = None;
        *lock(&housekeeper.monitor) = None;
        *lock(&housekeeper.recall) = None;
        lock(&self.jobs).clear();
        for flag in [
            &housekeeper.wanted,
            &housekeeper.started,
            &housekeeper.stopping,
        ] {
            flag.store(false, SeqCst);
        }
    }
}

/// The standard library's threads allocate outside the gate, which `fork` could catch halfway.
fn spawn(runtime: &'static Runtime) -> io::Result<libc::pthread_t> {
    extern "C" fn main(runtime: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` passes a static reference.
        housekeeping::run(unsafe { &*runtime.cast::<Runtime>() });
        std::ptr::null_mut()
    }

    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let mut handle = 0;
    // SAFETY: each set is filled before it is read. The thread inherits a mask that blocks
    // everything, so the program's signals go to the program's threads.
    let error = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let error = libc::pthread_create(
            &raw mut handle,
            std::ptr::null(),
            main,
            std::ptr::from_ref(runtime).cast_mut().cast(),
        );
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
        error
    };
    if error == 0 {
        Ok(handle)
    } else {
        Err(io::Error::from_raw_os_error(error))
    }
}
