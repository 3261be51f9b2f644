//! Starting, prodding and stopping the housekeeping thread.

use std::ffi::c_void;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType};
use xlio_host::{Monitor, PrivateFd};
use xlio_ring::{AnyRing, Backend, SteeringUpdates};

use super::{Runtime, housekeeping};
use crate::thread::without_signals;
use crate::workers::{self, Worker};
use crate::{Caller, Reason, Thread, lock};

#[derive(Default)]
pub(super) struct Housekeeper {
    wanted: AtomicBool,
    started: AtomicBool,
    stopping: AtomicBool,
    /// Its own, and the workers', which start and stop with it.
    handles: Mutex<Option<Vec<libc::pthread_t>>>,
    pub(super) thread: Mutex<Option<&'static Thread>>,
    /// Made beforehand, since the thread itself must not take the lowest free descriptor.
    pub(super) alarm: Mutex<Option<PrivateFd>>,
    pub(super) monitor: Mutex<Option<Monitor>>,
    pub(super) recall: Mutex<Option<RecallLine>>,
    /// An Ultra group's. The others offer theirs again at their next poll.
    pub(super) chores: Mutex<Option<SteeringUpdates>>,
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

    /// Call with no lock held before making an Ultra group, so that it need not wait for an
    /// adapter's firmware over each connection.
    #[doc(hidden)]
    pub fn expect_group(&'static self, caller: &Caller) {
        let adapters = AnyRing::mlx5_interfaces();
        let mut names = self.interfaces.iter().map(|interface| &interface.name);
        let makes_rules = names.any(|name| {
            matches!(name.backend, None | Some(Backend::Mlx5)) && adapters.contains(&name.name)
        });
        if makes_rules && self.need_housekeeping(false).is_ok() {
            self.ensure_housekeeping(caller);
        }
    }

    /// Leaves slow work to housekeeping, if that runs.
    pub(crate) fn take_on(&self, chores: SteeringUpdates) {
        if !self.has_housekeeping() || self.is_stopping() {
            return chores.run();
        }
        lock(&self.housekeeper.chores).get_or_insert(chores);
        self.kick();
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
            for worker in &self.workers.all {
                *lock(&worker.alarm) = Some(Thread::make_alarm()?);
            }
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
        let mut handles = Vec::new();
        let started = (0..=self.workers.all.len()).try_for_each(|number| {
            // Creating a thread calls the program's allocator, whose fork handlers may hold its locks.
            caller
                .outside(|| spawn(number))
                .map(|handle| handles.push(handle))
        });
        *lock(&self.housekeeper.handles) = Some(handles);
        if let Err(error) = started {
            tracing::warn!("cannot start a thread: {error}; all traffic stays on the kernel");
            self.suspend(caller, &Reason::lasting("there is no housekeeping thread"))
                .keep();
            self.stop_housekeeping(caller);
        }
    }

    pub(crate) fn has_housekeeping(&self) -> bool {
        self.housekeeper.started.load(SeqCst)
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.housekeeper.stopping.load(SeqCst)
    }

    pub(super) fn stop_housekeeping(&self, caller: &Caller) {
        let handle = loop {
            let handle = lock(&self.housekeeper.handles).take();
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
        if let Some(handles) = handle {
            self.housekeeper.stopping.store(true, SeqCst);
            self.kick();
            self.workers.all.iter().for_each(Worker::wake);
            for handle in handles {
                // SAFETY: the thread is ours, and is joined once.
                caller.outside(|| unsafe { libc::pthread_join(handle, std::ptr::null_mut()) });
            }
        }
        self.forget_housekeeping();
    }

    pub(super) fn forget_housekeeping(&self) {
        let housekeeper = &self.housekeeper;
        *lock(&housekeeper.handles) = None;
        *lock(&housekeeper.thread) = None;
        *lock(&housekeeper.alarm) = None;
        *lock(&housekeeper.monitor) = None;
        *lock(&housekeeper.recall) = None;
        lock(&self.jobs).clear();
        // In a new process their queues are the parent's.
        std::mem::forget(lock(&housekeeper.chores).take());
        self.workers.all.iter().for_each(Worker::forget);
        for flag in [
            &housekeeper.wanted,
            &housekeeper.started,
            &housekeeper.stopping,
        ] {
            flag.store(false, SeqCst);
        }
    }
}

/// Starts housekeeping as number 0, or a worker.
///
/// The standard library's threads allocate outside the gate, which `fork` could catch halfway.
fn spawn(number: usize) -> io::Result<libc::pthread_t> {
    extern "C" fn main(number: *mut c_void) -> *mut c_void {
        if let Some(runtime) = super::RUNTIME.get() {
            runtime.frontend.thread_started();
            match number.addr().checked_sub(1) {
                None => housekeeping::run(runtime),
                Some(worker) => workers::run(runtime, worker),
            }
        }
        std::ptr::null_mut()
    }

    let (mut handle, number) = (0, std::ptr::without_provenance_mut(number));
    // SAFETY: the handle is valid, and `main` takes any number.
    let error = without_signals(|| unsafe {
        libc::pthread_create(&raw mut handle, std::ptr::null(), main, number)
    });
    if error == 0 {
        Ok(handle)
    } else {
        Err(io::Error::from_raw_os_error(error))
    }
}
