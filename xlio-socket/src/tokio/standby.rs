//! A thread that stands in for the driver while its worker is busy.
//!
//! A driver that has yielded waits in one worker's own queue, where no other worker can take it, and its
//! rings are not armed. A task that blocked that worker would stall every socket outside the kernel.

use std::future::poll_fn;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use tokio::runtime::{Handle, RuntimeFlavor};
use xlio_host::clock;

use crate::{Caller, Runtime};

/// A stall is noticed within two of these. While the driver sleeps, so does the thread.
const CHECK_INTERVAL: Duration = Duration::from_millis(2);

/// The driver's handle to the thread, which ends with it.
pub(super) struct Standby(Arc<Shared>);

struct Shared {
    driver: Waker,
    /// Counts the driver's turns on a worker.
    turns: AtomicU64,
    is_asleep: AtomicBool,
    has_ended: AtomicBool,
    thread: OnceLock<Thread>,
}

impl Standby {
    /// Stands by for the calling task. With one worker there is no other to serve, and no thread.
    pub(super) async fn start(runtime: &'static Runtime) -> Self {
        let shared = Arc::new(Shared {
            driver: poll_fn(|context| Poll::Ready(context.waker().clone())).await,
            turns: AtomicU64::new(0),
            is_asleep: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
            thread: OnceLock::new(),
        });
        if Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread {
            let builder = thread::Builder::new().name("xlio-standby".into());
            let theirs = shared.clone();
            match builder.spawn(move || theirs.run(runtime)) {
                Ok(handle) => _ = shared.thread.set(handle.thread().clone()),
                Err(error) => tracing::warn!("a task that blocks may stall other sockets: {error}"),
            }
        }
        Self(shared)
    }

    #[inline]
    pub(super) fn count_turn(&self) {
        self.0.turns.fetch_add(1, Relaxed);
    }

    /// The driver has armed the rings. The waker wakes both, since the task that calls it may block next.
    pub(super) fn begin_sleep(&self) -> Waker {
        self.0.is_asleep.store(true, SeqCst);
        self.0.clone().into()
    }

    pub(super) fn end_sleep(&self) {
        self.0.end_sleep();
    }
}

impl Drop for Standby {
    fn drop(&mut self) {
        self.0.has_ended.store(true, SeqCst);
        self.0.end_sleep();
    }
}

impl Shared {
    fn run(&self, runtime: &'static Runtime) {
        while !self.has_ended.load(SeqCst) {
            let turns = self.turns.load(Relaxed);
            thread::sleep(CHECK_INTERVAL);
            if self.is_asleep.load(SeqCst) {
                thread::park();
            } else if self.turns.load(Relaxed) == turns {
                // A wake from outside goes to an idle worker. It cannot move a driver that is already
                // next in line on the busy one, so poll as well.
                self.driver.wake_by_ref();
                let _caller = Caller::enter();
                runtime.drive_at(clock::now());
            }
        }
    }

    fn end_sleep(&self) {
        self.is_asleep.store(false, SeqCst);
        self.thread.get().map(Thread::unpark);
    }
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        self.end_sleep();
        self.driver.wake_by_ref();
    }
}
