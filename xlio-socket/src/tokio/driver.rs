//! The task that drives a runtime's rings and shared memory for one tokio runtime.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Poll, ready};
use std::time::Duration;

use libc::pollfd;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Handle, Id, RuntimeFlavor};
use tokio::task::{AbortHandle, yield_now};
use xlio_host::clock::{self, NEVER};
use xlio_host::sync::lock;
use xlio_netstack::Instant;

use super::standby::Standby;
use crate::runtime::Armed;
use crate::thread::TaskRecord;
use crate::{Caller, Runtime, Thread};

/// How long a spin keeps its worker before tokio may look for other work.
const SLICE: Duration = Duration::from_micros(10);
/// How soon a peer on this host must answer for the driver to wait for it ahead of other tasks.
const QUICK_ANSWER: Duration = Duration::from_micros(2);
/// Events for which it then does not try, if no answer was that quick.
const QUICK_BACKOFF: u32 = 256;

static DRIVERS: Mutex<Vec<Weak<Driver>>> = Mutex::new(Vec::new());

/// The sockets' handle to the task, which ends with the last of them.
pub(super) struct Driver {
    runtime: &'static Runtime,
    tokio: Id,
    record: Arc<TaskRecord>,
    task: AbortHandle,
}

impl Driver {
    /// The driver for this pair of runtimes, started if there is none.
    pub(super) fn of(runtime: &'static Runtime, tokio: &Handle) -> io::Result<Arc<Self>> {
        let mut drivers = lock(&DRIVERS);
        drivers.retain(|driver| driver.strong_count() > 0);
        let is_it = |it: &Arc<Self>| std::ptr::eq(it.runtime, runtime) && it.tokio == tokio.id();
        if let Some(driver) = drivers.iter().filter_map(Weak::upgrade).find(is_it) {
            return Ok(driver);
        }
        let (record, _context) = (Arc::<TaskRecord>::default(), tokio.enter());
        let task = Task::run(runtime, record.clone(), Alarms::new()?);
        let driver = Arc::new(Self {
            runtime,
            tokio: tokio.id(),
            record,
            task: tokio.spawn(task).abort_handle(),
        });
        drivers.push(Arc::downgrade(&driver));
        Ok(driver)
    }

    /// A socket has begun to wait, which starts the spin afresh.
    #[inline]
    pub(super) fn notify(&self) {
        self.record.thread().wake();
    }

    /// A task has been woken, and needs the worker.
    #[inline]
    pub(super) fn count_event(&self) {
        self.record.events.fetch_add(1, Relaxed);
        self.notify();
    }

    /// Its tokio runtime has shut down.
    pub(super) fn has_stopped(&self) -> bool {
        self.task.is_finished()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Task {
    runtime: &'static Runtime,
    record: Arc<TaskRecord>,
    alarms: Alarms,
    standby: Standby,
    /// Events left before it next expects quick answers.
    quick_backoff: u32,
}

impl Task {
    async fn run(
        runtime: &'static Runtime,
        record: Arc<TaskRecord>,
        alarms: Alarms,
    ) -> io::Result<()> {
        let standby = Standby::start(runtime).await;
        let mut task = Self {
            runtime,
            record,
            alarms,
            standby,
            quick_backoff: 0,
        };
        // On several workers, a task that wakes itself also wakes an idle worker.
        let may_requeue = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread
            && !runtime.options().multiplex_spin.is_zero();
        loop {
            if !task.spin().await {
                task.sleep().await?;
            } else if may_requeue && runtime.same_host.is_used() {
                task.follow_quick_answers().await;
            }
            // The woken tasks run first. Tokio resumes us when a worker has nothing else to do.
            yield_now().await;
        }
    }

    /// Takes turns with the woken tasks for as long as each next event comes at once.
    ///
    /// After `yield_now` tokio calls `epoll_wait`, which takes about as long as a same-host round trip.
    /// A task that wakes itself only goes to the back of the queue, and tokio still asks the kernel
    /// every `event_interval` tasks.
    async fn follow_quick_answers(&mut self) {
        if self.quick_backoff > 0 {
            self.quick_backoff -= 1;
            return;
        }
        self.quick_backoff = QUICK_BACKOFF;
        loop {
            requeue().await;
            self.record.thread().wake_state.take();
            let mut now = clock::now();
            let end = clock::after(now, QUICK_ANSWER);
            if !self.poll_until(&mut now, end) {
                return;
            }
            self.quick_backoff /= 2;
        }
    }

    /// Polls until a socket has an event, and says whether one had.
    async fn spin(&self) -> bool {
        let (record, spin) = (self.record.thread(), self.runtime.options().multiplex_spin);
        record.wake_state.take();
        let mut now = clock::now();
        let spins = record.begin_spin(spin);
        let end = clock::after(now, if spins { spin } else { Duration::ZERO });
        let found = loop {
            let found = self.poll_until(&mut now, end);
            if found || now >= end {
                break found;
            }
            yield_now().await;
            now = clock::now();
        };
        if spins {
            record.record_spin(now < end);
        }
        let after_yielding = |_| {
            let has_yielded = self.runtime.yield_to_peer(record, &Caller::enter(), now);
            has_yielded && self.poll_until(&mut clock::now(), now)
        };
        found || (!spin.is_zero() && (0..crate::runtime::YIELDS).any(after_yielding))
    }

    /// One slice of a spin. It polls at least once.
    fn poll_until(&self, now: &mut Instant, end: Instant) -> bool {
        let (caller, end) = (Caller::enter(), end.min(clock::after(*now, SLICE)));
        caller.thread().expect_replies(0);
        self.standby.count_turn();
        loop {
            self.runtime.drive_at(*now);
            if self.record.thread().wake_state.take() {
                caller
                    .thread()
                    .expect_replies(self.record.events.swap(0, Relaxed));
                return true;
            }
            if *now >= end {
                return false;
            }
            std::hint::spin_loop();
            *now = clock::now();
        }
    }

    async fn sleep(&mut self) -> io::Result<()> {
        let record = self.record.thread();
        let mut sleep = Sleep::begin(self.runtime, record);
        let is_watched = self.alarms.watch(&sleep.armed);
        let waker = self.standby.begin_sleep();
        poll_fn(|context| {
            // Without alarms it must not sleep, and another round may have them.
            if is_watched.is_err() || !self.record.announce_sleep(&waker) {
                return Poll::Ready(Ok(()));
            }
            self.alarms.poll(context, &mut sleep.armed.set)
        })
        .await?;
        self.standby.end_sleep();
        drop(sleep);
        self.poll_until(&mut clock::now(), Instant::default());
        Ok(())
    }
}

/// Lets the tasks that are already runnable go first.
async fn requeue() {
    let mut has_waited = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_waited, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

/// Keeps the rings armed, however the task ends.
struct Sleep {
    runtime: &'static Runtime,
    record: &'static Thread,
    armed: Armed,
}

impl Sleep {
    fn begin(runtime: &'static Runtime, record: &'static Thread) -> Self {
        let _caller = Caller::enter();
        Self {
            runtime,
            record,
            armed: runtime.arm(record, &[], runtime.opened_engines(), clock::now()),
        }
    }
}

impl Drop for Sleep {
    fn drop(&mut self) {
        let _caller = Caller::enter();
        self.record.wake_state.take();
        self.runtime.disarm(self.record, &self.armed);
    }
}

/// An epoll set inside tokio's, for the rings' descriptors and the stack's next timer.
///
/// Its entries are one-shot, so that a ring that is being polled does not keep waking a worker.
struct Alarms {
    set: AsyncFd<OwnedFd>,
    timer: OwnedFd,
    deadline: Instant,
}

impl Alarms {
    fn new() -> io::Result<Self> {
        let set = epoll::create(CreateFlags::CLOEXEC)?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let data = EventData::new_u64(timer.as_raw_fd() as u64);
        epoll::add(&set, &timer, data, EventFlags::IN | EventFlags::ET)?;
        Ok(Self {
            // SAFETY: it owns the descriptor.
            set: unsafe { AsyncFd::register_with_interest(set, Interest::READABLE) }?,
            timer,
            deadline: NEVER,
        })
    }

    fn watch(&mut self, armed: &Armed) -> io::Result<()> {
        for entry in armed.set.iter().filter(|entry| entry.fd >= 0) {
            // SAFETY: the number is only passed to the kernel. If its ring has closed meanwhile, we
            // have been woken, and at worst are woken once more by another file.
            let fd = unsafe { BorrowedFd::borrow_raw(entry.fd) };
            let data = EventData::new_u64(entry.fd as u64);
            let flags = EventFlags::IN | EventFlags::ONESHOT;
            epoll::modify(&self.set, fd, data, flags)
                .or_else(|_| epoll::add(&self.set, fd, data, flags))?;
        }
        let now = clock::now();
        // A timer that is early costs one wake-up, and setting it at each sleep a system call.
        if armed.until != NEVER && (armed.until < self.deadline || self.deadline <= now) {
            let delay = clock::between(now, armed.until).max(Duration::from_nanos(1));
            let once = Itimerspec {
                it_interval: Timespec::default(),
                it_value: delay.try_into().map_err(io::Error::other)?,
            };
            time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once)?;
            self.deadline = armed.until;
        }
        Ok(())
    }

    /// Ready once one has gone off. Fills in `revents`.
    fn poll(
        &self,
        context: &mut std::task::Context<'_>,
        armed: &mut [pollfd],
    ) -> Poll<io::Result<()>> {
        loop {
            let mut guard = ready!(self.set.poll_read_ready(context))?;
            let mut space = [MaybeUninit::uninit(); 8];
            let (events, unused) = epoll::wait(&self.set, &mut space, Some(&Timespec::default()))?;
            if !unused.is_empty() {
                guard.clear_ready();
            }
            for event in events.iter() {
                let fd = { event.data }.u64() as i32;
                let entry = armed.iter_mut().find(|entry| entry.fd == fd);
                (entry.into_iter()).for_each(|entry| entry.revents = { event.flags }.bits() as i16);
            }
            if !events.is_empty() {
                return Poll::Ready(Ok(()));
            }
        }
    }
}
