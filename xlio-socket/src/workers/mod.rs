//! Worker-threads mode: threads of ours drive the engines, and the program's only copy data.
//!
//! A connection's [`Proxy`] passes data to and from its worker without a lock. The stack stays the
//! only record of the connection, so every rarer call takes the engine's lock, brings the stack up
//! to date and goes on as in the other mode.

mod bounded;
mod dispatcher;
mod proxy;

use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*, fence};
use std::sync::{Arc, Mutex};

use xlio_host::PrivateFd;

pub(crate) use dispatcher::Dispatcher;
pub(crate) use proxy::Proxy;

use crate::interface::Interface;
use crate::{Caller, Runtime, Thread, Wait, WorkerPolicy, lock};

/// One worker's place in the runtime, whether or not its thread is running.
#[derive(Default)]
pub(crate) struct Worker {
    thread: AtomicPtr<Thread>,
    /// Made beforehand, since the thread itself must not take the lowest free descriptor.
    pub(crate) alarm: Mutex<Option<PrivateFd>>,
    claims: Arc<()>,
}

/// Counts a connection towards a worker's load before the worker has it.
#[derive(Clone)]
pub(crate) struct Claim {
    pub(crate) worker: u32,
    _count: Arc<()>,
}

impl Worker {
    /// Call after queueing a job.
    #[inline]
    pub(crate) fn wake(&self) {
        let mut thread = self.thread.load(Acquire);
        if thread.is_null() {
            // Either a starting worker sees the job, or we see the worker.
            fence(SeqCst);
            thread = self.thread.load(Acquire);
        }
        // SAFETY: it is null or a record, and records are never freed.
        unsafe { thread.as_ref() }.map(Thread::wake);
    }

    pub(crate) fn forget(&self) {
        self.thread.store(std::ptr::null_mut(), Release);
        *lock(&self.alarm) = None;
    }
}

/// The workers, and whose turn it is.
pub(crate) struct Workers {
    pub(crate) all: Vec<Worker>,
    turn: AtomicUsize,
}

impl Workers {
    pub(crate) fn new(count: usize) -> Self {
        Self {
            all: (0..count).map(|_| Worker::default()).collect(),
            turn: AtomicUsize::new(0),
        }
    }

    pub(crate) fn claim(&self, worker: usize) -> Claim {
        Claim {
            worker: worker as u32,
            _count: self.all[worker].claims.clone(),
        }
    }
}

impl Runtime {
    /// A worker's interfaces, one for each name. Those of worker 0 also serve without workers.
    pub(crate) fn interfaces_of(&self, worker: usize) -> &[Interface] {
        let names = self.interfaces.len() / self.workers.all.len().max(1);
        &self.interfaces[worker * names..][..names]
    }

    /// The counterpart of one of worker 0's interfaces that is to have a new connection.
    ///
    /// Connections with the same `affinity` get the same worker.
    pub(crate) fn assign(&self, first: &Interface, affinity: Option<u32>) -> &Interface {
        let count = self.workers.all.len().max(1);
        let load = |&worker: &usize| -> usize {
            let engines = self
                .interfaces_of(worker)
                .iter()
                .filter_map(Interface::engine);
            let claims = Arc::strong_count(&self.workers.all[worker].claims);
            claims + engines.map(|engine| engine.owners.len()).sum::<usize>()
        };
        let worker = match (affinity, self.options.worker_policy) {
            _ if count == 1 => 0,
            (Some(affinity), _) => affinity as usize,
            (None, WorkerPolicy::RoundRobin) => self.workers.turn.fetch_add(1, Relaxed),
            (None, WorkerPolicy::LeastLoaded) => (0..count).min_by_key(load).unwrap_or(0),
        };
        let mut siblings = self.interfaces_of(worker % count).iter();
        (siblings.find(|other| other.name == first.name)).unwrap_or(&self.interfaces[0])
    }
}

/// A worker's life.
pub(crate) fn run(runtime: &'static Runtime, index: usize) {
    let caller = Caller::enter();
    let (worker, thread) = (&runtime.workers.all[index], caller.thread());
    if let Ok(name) = std::ffi::CString::new(format!("xlio-worker-{index}")) {
        let _ = rustix::thread::set_name(&name);
    }
    let cpus = &runtime.options.worker_cpus;
    if !cpus.is_empty() {
        crate::thread::pin("a worker", &[cpus[index % cpus.len()]]);
    }
    thread.set_alarm(lock(&worker.alarm).take());
    worker
        .thread
        .store(std::ptr::from_ref(thread).cast_mut(), Release);
    fence(SeqCst);
    let engines = runtime.interfaces_of(index);
    loop {
        // Each frame and each job ends a wait, so the spin starts afresh while there is work.
        let mut wait = Wait::for_worker(runtime, &caller, engines);
        wait.next(&mut []);
        if runtime.is_stopping() {
            break;
        }
        for mut engine in engines.iter().filter_map(Interface::engine_in_turn) {
            engine.run_jobs();
        }
        caller.give_way();
        wait.next(&mut []);
    }
    thread.return_alarm();
}
