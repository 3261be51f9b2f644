//! Which worker gets a connection, and a worker's loop.

use std::sync::atomic::Ordering::Relaxed;

use super::{Runtime, Wait};
use crate::interface::Interface;
use crate::workers::{Limit, Worker};
use crate::{Caller, WorkerPolicy};

impl Runtime {
    /// The interfaces of a worker, or else of the engines with that number: one for each name.
    #[inline]
    pub(super) fn interfaces_of(&self, worker: usize) -> &[Interface] {
        let names = self.options().interfaces.len();
        &self.interfaces[worker * names..][..names]
    }

    /// The counterpart of one of worker 0's interfaces that is to have a new connection.
    ///
    /// Connections with the same `affinity` get the same worker.
    pub(crate) fn assign(&self, first: &Interface, affinity: Option<u32>) -> &Interface {
        let count = self.workers.len().max(1);
        let load = |&worker: &usize| -> usize {
            let engines = self
                .interfaces_of(worker)
                .iter()
                .filter_map(Interface::engine);
            self.workers[worker].claims() + engines.map(|engine| engine.owners.len()).sum::<usize>()
        };
        let worker = match (affinity, self.options().worker_policy) {
            _ if count == 1 => 0,
            (Some(affinity), _) => affinity as usize,
            (None, WorkerPolicy::RoundRobin) => self.next_worker.fetch_add(1, Relaxed),
            (None, WorkerPolicy::LeastLoaded) => (0..count).min_by_key(load).unwrap_or(0),
        };
        let mut siblings = self.interfaces_of(worker % count).iter();
        (siblings.find(|other| other.name == first.name)).unwrap_or(&self.interfaces[0])
    }

    pub(super) fn run_worker(&'static self, worker: &Worker) {
        let (caller, index) = (Caller::enter(), worker.index);
        let cpu = self
            .options()
            .worker_cpus
            .iter()
            .copied()
            .cycle()
            .nth(index);
        worker
            .service
            .start(&format!("xlio-worker-{index}"), cpu.as_slice());
        let engines = self.interfaces_of(index);
        loop {
            // Each frame and each job ends a wait, so the spin starts afresh while there is work.
            let mut wait = Wait::for_worker(self, &caller, engines);
            wait.next(&mut []);
            if self.is_stopping() {
                break;
            }
            for mut engine in engines.iter().filter_map(Interface::engine_in_turn) {
                engine.run_queued(Limit::Batch);
            }
            caller.give_way();
            wait.next(&mut []);
        }
        caller.thread().return_alarm();
    }
}
