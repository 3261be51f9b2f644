//! Opening one ring on a thread that has a [table of descriptors of its own](SeparateTable).
//!
//! The thread is inside the gate while it works, so `fork`, `exec` and `exit` find a ring either not
//! begun or complete. It then sleeps until the ring has been taken. If the ring is no longer wanted, the
//! thread closes it, since only there are its descriptors valid.

use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use xlio_engine::open_ring;
use xlio_host::sync::{lock, sleep};
use xlio_host::{PrivateFd, ReservedNumbers, SeparateTable};
use xlio_ring::{AnyRing, OpenError, Ring, RingOptions};

use super::deferred_log::DeferredLog;
use crate::Caller;

/// How long to stay out of the way of another thread's `fork`.
const FORK_PAUSE: Duration = Duration::from_millis(1);

/// What has come of an opening.
pub(super) enum Outcome {
    Opened(Box<AnyRing>),
    Failed(OpenError),
    /// There was no thread for it, or its descriptors could not be passed.
    Unavailable,
}

/// The program's side. Dropping it gives the ring up.
pub(super) struct Opener {
    job: Arc<OpeningJob>,
    is_started: bool,
    /// Until the ring's descriptors take their place.
    reserved: Option<ReservedNumbers>,
}

/// What the program shares with the thread.
pub(crate) struct OpeningJob {
    state: Mutex<State>,
    released: Condvar,
    /// The descriptors that both tables have: those of the XDP attachment that the ring is to take over,
    /// and `receive_socket`.
    kept: Vec<RawFd>,
    receive_socket: Option<RawFd>,
    log: Arc<DeferredLog>,
}

struct State {
    /// The options and the reserved numbers, until the thread takes them.
    request: Option<(RingOptions, Vec<RawFd>)>,
    outcome: Option<Outcome>,
    is_released: bool,
}

impl Opener {
    /// Call on one of the program's threads. `socket` is for [`RingOptions::receive_socket`].
    pub(super) fn new(options: RingOptions, socket: Option<&PrivateFd>) -> std::io::Result<Self> {
        let mut reserved = ReservedNumbers::new(AnyRing::descriptors_to_open(&options))?;
        let receive_socket = socket.map(|it| reserved.lend(it.as_fd())).transpose()?;
        let kept = options
            .xdp_attachment
            .iter()
            .flat_map(|it| it.descriptors());
        let job = OpeningJob {
            kept: kept.chain(receive_socket).collect(),
            receive_socket,
            state: Mutex::new(State {
                request: Some((options, reserved.numbers())),
                outcome: None,
                is_released: false,
            }),
            released: Condvar::new(),
            log: DeferredLog::new(),
        };
        Ok(Self {
            job: Arc::new(job),
            is_started: false,
            reserved: Some(reserved),
        })
    }

    /// The job for a new thread, once.
    pub(super) fn start(&mut self) -> Option<Arc<OpeningJob>> {
        (!std::mem::replace(&mut self.is_started, true)).then(|| self.job.clone())
    }

    /// `None` while the thread is at work. Call on one of the program's threads.
    pub(super) fn take(&mut self) -> Option<Outcome> {
        // The thread may have been preempted with the lock.
        let mut state = self.job.state.try_lock().ok()?;
        let is_passed = match state.outcome.as_ref()? {
            Outcome::Opened(ring) => (self.reserved.take()?).receive(&self.job.passed(ring)),
            _ => Ok(()),
        };
        self.job.log.replay();
        match is_passed {
            Ok(()) => state.outcome.take(),
            Err(_) => Some(Outcome::Unavailable),
        }
    }

    /// In a new process, which has neither the thread nor the ring's memory.
    pub(super) fn disown(mut self) {
        self.reserved = None;
        std::mem::forget(self);
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        let mut state = lock(&self.job.state);
        (state.request, state.is_released) = (None, true);
        // The last to close a packet socket waits for milliseconds, and that is to be the thread.
        self.reserved = None;
        self.job.released.notify_one();
    }
}

/// Maps the pool's first blocks, which would otherwise hold up the call that adopts.
fn fill_pool(mut ring: AnyRing) -> AnyRing {
    let pool = ring.pool_mut();
    if let Some(mut buf) = pool.alloc(1) {
        pool.append(&mut buf, &[0]);
        pool.release(buf);
    }
    ring
}

impl OpeningJob {
    /// For a job that gets no thread.
    pub(crate) fn give_up(&self) {
        lock(&self.state).outcome = Some(Outcome::Unavailable);
    }

    /// # Safety
    /// The calling thread ends afterwards, and uses none of the process's descriptors before that.
    pub(crate) unsafe fn run(&self, caller: &Caller) {
        let mut state = lock(&self.state);
        let Some((mut options, reserved)) = state.request.take() else {
            return;
        };
        // SAFETY: the opener keeps the numbers reserved until it has taken the request under the lock.
        let table = unsafe { SeparateTable::enter(reserved, &self.kept) };
        drop(state);
        let Ok(table) = table else {
            return self.give_up();
        };
        options.min_fd = table.floor();
        // SAFETY: it is this table's copy, which nothing else owns.
        let socket = (self.receive_socket).map(|fd| Arc::new(unsafe { OwnedFd::from_raw_fd(fd) }));
        options.receive_socket.clone_from(&socket);
        let opened = self.between_forks(caller, || open_ring(options.clone()).map(fill_pool));
        drop(options);
        let (outcome, stranded) = match opened {
            Ok(ring) if self.send(&table, &ring) => (Outcome::Opened(Box::new(ring)), None),
            Ok(ring) => (Outcome::Unavailable, Some(ring)),
            Err(error) => (Outcome::Failed(error), None),
        };
        self.close(caller, stranded);
        lock(&self.state).outcome = Some(outcome);

        caller
            .outside(|| drop((self.released).wait_while(lock(&self.state), |it| !it.is_released)));
        let unwanted = lock(&self.state).outcome.take();
        self.close(caller, unwanted);
    }

    /// The descriptors that the process's table lacks.
    fn passed(&self, ring: &AnyRing) -> Vec<RawFd> {
        let mut all = ring.descriptors();
        all.retain(|fd| !self.kept.contains(fd));
        all
    }

    fn send(&self, table: &SeparateTable, ring: &AnyRing) -> bool {
        // SAFETY: the ring keeps them open.
        let borrow = |fd| unsafe { BorrowedFd::borrow_raw(fd) };
        (table.send(&Vec::from_iter(self.passed(ring).into_iter().map(borrow)))).is_ok()
    }

    fn close<T>(&self, caller: &Caller, mut holder: Option<T>) {
        if holder.is_some() {
            self.between_forks(caller, || holder = None);
        }
    }

    /// During a fork, an adapter's objects would be left for the forking thread to close, in its table.
    fn between_forks<T>(&self, caller: &Caller, mut task: impl FnMut() -> T) -> T {
        loop {
            match AnyRing::between_forks(|| self.log.collect(&mut task)) {
                Some(result) => return result,
                None => caller.outside(|| sleep(FORK_PAUSE)),
            }
        }
    }
}
