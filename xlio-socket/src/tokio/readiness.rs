//! Telling tasks when a socket is worth another try, wherever its data is.
//!
//! Events in user space come through the endpoint's [`Watcher`], and the kernel's through tokio's epoll
//! set. Both are edges: a direction is *ready* from an event until a try finds nothing.

use std::future::poll_fn;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::Duration;

use slab::Slab;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::task::coop;
use xlio_host::sync::{lock, poll, readable};

use super::driver::Driver;
use crate::net::socket::Socket;
use crate::{Caller, Endpoint, Place, Readiness, Runtime, Watcher};

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Read,
    Write,
}

/// The place among a direction's wakers of whoever last called a `poll_` method.
const POLLER: usize = 0;

/// One direction of one socket.
struct Waiters {
    /// Counts events.
    events: AtomicU64,
    /// What `events` was before the last try that found nothing.
    exhausted: AtomicU64,
    wakers: Mutex<Slab<Option<Waker>>>,
}

impl Waiters {
    fn new() -> Arc<Self> {
        Arc::new(Self {
            events: AtomicU64::new(1),
            exhausted: AtomicU64::new(0),
            wakers: Mutex::new(Slab::from_iter([(POLLER, None)])),
        })
    }

    fn is_ready(&self) -> bool {
        self.events.load(SeqCst) > self.exhausted.load(SeqCst)
    }

    /// Says whether a task was waiting.
    fn note_event(&self) -> bool {
        self.events.fetch_add(1, SeqCst);
        self.wake_all()
    }

    fn wake_all(&self) -> bool {
        let mut wakers = lock(&self.wakers);
        let waiting = wakers.iter_mut().filter_map(|(_, waker)| waker.take());
        waiting.map(Waker::wake).count() > 0
    }
}

/// Tokio's epoll set has an event, which the first task to come counts.
impl Wake for Waiters {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}

/// One future's place among the wakers, which it gives up when it is cancelled.
struct Waiter<'a>(&'a Waiters, usize);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let _waker = lock(&self.0.wakers).remove(self.1);
    }
}

type KernelEvent = Pin<Box<dyn Future<Output = io::Result<()>> + Send>>;

/// The shadow's entry in tokio's epoll set. It is made at the first wait there, and anew after each stay
/// in user space: tokio never forgets a hang-up, and a hand-back shows one for a moment.
struct Registration {
    fd: Arc<AsyncFd<RawFd>>,
    next: [Option<KernelEvent>; 2],
    /// What `fd` names, if a clone of the socket has the shadow's own number in the set. It closes last.
    _duplicate: Option<OwnedFd>,
}

impl Registration {
    /// # Safety
    /// `shadow` stays open until the registration is dropped.
    unsafe fn new(shadow: RawFd) -> io::Result<Self> {
        // SAFETY: the caller's promise, and the registration owns the duplicate.
        let (fd, duplicate) = unsafe {
            match AsyncFd::register(shadow).map_err(io::Error::from) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                    let copy = rustix::io::fcntl_dupfd_cloexec(BorrowedFd::borrow_raw(shadow), 3)?;
                    (AsyncFd::register(copy.as_raw_fd())?, Some(copy))
                }
                result => (result?, None),
            }
        };
        Ok(Self {
            fd: Arc::new(fd),
            next: [None, None],
            _duplicate: duplicate,
        })
    }
}

struct Location {
    place: Place,
    registration: Option<Registration>,
}

/// What a socket's tasks wait on.
pub(super) struct Events {
    fd: RawFd,
    runtime: &'static Runtime,
    tokio: Handle,
    directions: [Arc<Waiters>; 2],
    location: Mutex<Location>,
    /// Present from its first wait outside the kernel.
    driver: OnceLock<Arc<Driver>>,
}

/// One handle's [`Events`], which end with it even if a clone keeps the socket open.
pub(super) struct Watch {
    events: Arc<Events>,
    endpoint: Arc<Endpoint>,
}

impl Deref for Watch {
    type Target = Events;

    fn deref(&self) -> &Events {
        &self.events
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.endpoint.lock(&Caller::enter()).unwatch(&*self.events);
        self.events.dropped();
    }
}

impl Watch {
    /// Starts to watch a non-blocking socket. Fails outside a tokio runtime.
    pub(super) fn new<S: AsFd>(socket: &Socket<S>) -> io::Result<Self> {
        let tokio = Handle::try_current().map_err(io::Error::other)?;
        Ok(socket.locked(|locked| {
            let events = Arc::new(Events {
                fd: socket.shadow.as_fd().as_raw_fd(),
                runtime: socket.runtime.0,
                tokio,
                directions: [Waiters::new(), Waiters::new()],
                location: Mutex::new(Location {
                    place: locked.place(),
                    registration: None,
                }),
                driver: OnceLock::new(),
            });
            locked.watch(events.clone());
            Self {
                events,
                endpoint: socket.endpoint.clone(),
            }
        }))
    }

    /// Fails with `WouldBlock` if the socket is readable only because nothing has tried it yet.
    pub(super) fn confirm_readable(&self) -> io::Result<()> {
        if self.directions[Direction::Read as usize]
            .exhausted
            .load(SeqCst)
            > 0
        {
            return Ok(());
        }
        let caller = Caller::enter();
        let mut socket = self.endpoint.lock(&caller);
        let news =
            Readiness::READABLE | Readiness::READ_HANG_UP | Readiness::ERROR | Readiness::HANG_UP;
        let in_kernel = || poll(&mut [readable(Some(self.fd))], Some(Duration::ZERO)) != Ok(0);
        match socket.readiness().intersects(news) || (socket.place() != Place::User && in_kernel())
        {
            true => Ok(()),
            false => Err(io::ErrorKind::WouldBlock.into()),
        }
    }
}

impl Events {
    /// Makes one try. After `WouldBlock`, the direction is not ready until the next event.
    #[inline]
    pub(super) fn try_io<T>(
        &self,
        direction: Direction,
        call: impl FnOnce() -> io::Result<T>,
    ) -> io::Result<T> {
        let waiters = &self.directions[direction as usize];
        let seen = waiters.events.load(SeqCst);
        let result = call();
        if matches!(&result, Err(error) if error.kind() == io::ErrorKind::WouldBlock) {
            waiters.exhausted.fetch_max(seen, SeqCst);
            self.driver.get().inspect(|driver| driver.notify());
        }
        result
    }

    /// Repeats `call` whenever the direction is ready, until it does not block. Of the tasks that use
    /// this on one direction, only the last is woken.
    #[inline]
    pub(super) fn poll_io<T>(
        &self,
        context: &mut Context<'_>,
        direction: Direction,
        call: impl FnMut() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        self.poll_as(context, direction, || POLLER, call)
    }

    /// The same, for any number of tasks.
    pub(super) async fn io<T>(
        &self,
        direction: Direction,
        mut call: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        let (waiters, mut waiter) = (&*self.directions[direction as usize], None);
        let join = || Waiter(waiters, lock(&waiters.wakers).insert(None));
        poll_fn(|context| {
            let key = || waiter.get_or_insert_with(join).1;
            self.poll_as(context, direction, key, &mut call)
        })
        .await
    }

    #[inline]
    fn poll_as<T>(
        &self,
        context: &mut Context<'_>,
        direction: Direction,
        mut key: impl FnMut() -> usize,
        mut call: impl FnMut() -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        // A socket that is always ready must let other tasks run.
        let budget = ready!(coop::poll_proceed(context));
        let waiters = &self.directions[direction as usize];
        loop {
            if waiters.is_ready() {
                match self.try_io(direction, &mut call) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    result => {
                        budget.made_progress();
                        return Poll::Ready(result);
                    }
                }
            }
            let (key, waker) = (key(), context.waker().clone());
            let _previous = lock(&waiters.wakers)[key].replace(waker);
            let kernel = self.poll_sources(direction)?;
            if kernel.is_pending() && !waiters.is_ready() {
                return Poll::Pending;
            }
            let _ours = lock(&waiters.wakers)[key].take();
            if kernel.is_ready() {
                waiters.note_event();
            }
        }
    }

    /// Makes sure that the next event is noticed, wherever the socket is. Ready if the kernel has had one.
    fn poll_sources(&self, direction: Direction) -> Poll<io::Result<()>> {
        let mut location = lock(&self.location);
        let place = location.place;
        let polled = match place {
            Place::User => Poll::Pending,
            _ => self.poll_kernel(&mut location.registration, direction)?,
        };
        drop(location);
        if place != Place::Kernel {
            self.ensure_driver()?;
        }
        polled.map(Ok)
    }

    fn ensure_driver(&self) -> io::Result<()> {
        let Some(driver) = self.driver.get() else {
            let driver = Driver::of(self.runtime, &self.tokio)?;
            self.driver.get_or_init(|| driver).notify();
            return Ok(());
        };
        match driver.has_stopped() {
            true => Err(io::Error::other("its tokio runtime has shut down")),
            false => Ok(()),
        }
    }

    fn poll_kernel(
        &self,
        registration: &mut Option<Registration>,
        direction: Direction,
    ) -> Poll<io::Result<()>> {
        let Registration { fd, next, .. } = match registration {
            Some(registration) => registration,
            None => {
                let _context = self.tokio.enter();
                // SAFETY: `dropped` ends the registration before the descriptor closes.
                registration.insert(unsafe { Registration::new(self.fd) }?)
            }
        };
        let next = &mut next[direction as usize];
        let event = next.get_or_insert_with(|| {
            let fd = fd.clone();
            // An ICMP error makes a UDP socket neither readable nor hung up.
            let interest = match direction {
                Direction::Read => Interest::READABLE | Interest::ERROR,
                Direction::Write => Interest::WRITABLE,
            };
            Box::pin(async move {
                fd.ready(interest).await?.clear_ready();
                Ok(())
            })
        });
        let waker = Waker::from(self.directions[direction as usize].clone());
        let result = ready!(event.as_mut().poll(&mut Context::from_waker(&waker)));
        *next = None;
        Poll::Ready(result)
    }
}

impl Watcher for Events {
    fn descriptor(&self) -> RawFd {
        self.fd
    }

    #[inline]
    fn notify(&self, what: Readiness) {
        let either = Readiness::ERROR | Readiness::HANG_UP | Readiness::URGENT;
        let wanted = [
            Readiness::READABLE | Readiness::READ_HANG_UP,
            Readiness::WRITABLE,
        ];
        for (waiters, wanted) in self.directions.iter().zip(wanted) {
            if what.intersects(wanted | either) && waiters.note_event() {
                self.driver.get().inspect(|driver| driver.count_event());
            }
        }
    }

    fn prepare(&self) -> bool {
        true
    }

    fn moved(&self, place: Place) {
        let mut location = lock(&self.location);
        if std::mem::replace(&mut location.place, place) == place {
            return;
        }
        location.registration.take_if(|_| place == Place::User);
        drop(location);
        self.directions.iter().for_each(|it| _ = it.note_event());
    }

    fn dropped(&self) {
        // The descriptor closes next.
        lock(&self.location).registration = None;
    }
}
