//! Everything behind a domain's lock.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use crate::engine::Engine;
use crate::engine::shared::{Limit, Shared};
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::options::Options;
use crate::provider::Transport;

/// How long a closing endpoint tries to send what it has promised. Where queues grow, it
/// waits beyond that for completed sends, until their peer takes them, closes or is lost.
const LINGER: Duration = Duration::from_secs(1);
/// How many reads in a row may hand out a waiting completion without making progress.
const READS_WITHOUT_PROGRESS: u8 = 16;

pub struct State {
    pub engines: Slab<Engine>,
    pub shared: Shared,
    /// `None` once the domain is closed.
    pub transport: Option<Box<dyn Transport>>,
    /// An eventfd for each sleeping thread.
    pub sleepers: Vec<Arc<OwnedFd>>,
    pub spare_eventfds: Vec<Arc<OwnedFd>>,
    /// Whether any queue or counter has ever had a wait object.
    pub has_wait_objects: bool,
    reads_without_progress: u8,
}

impl State {
    pub fn new(transport: Box<dyn Transport>, options: Options) -> Self {
        Self {
            engines: Slab::new(),
            shared: Shared::new(options),
            transport: Some(transport),
            sleepers: Vec::new(),
            spare_eventfds: Vec::new(),
            has_wait_objects: false,
            reads_without_progress: 0,
        }
    }

    /// Makes sleeping threads look again, since what they wait for or on may have changed.
    #[inline]
    pub fn wake(&mut self) {
        if !self.sleepers.is_empty() {
            self.wake_sleepers();
        }
    }

    #[cold]
    fn wake_sleepers(&mut self) {
        for eventfd in self.sleepers.drain(..) {
            let _ = rustix::io::write(&eventfd, &1u64.to_ne_bytes());
        }
    }

    #[cold]
    pub fn update_wait_objects(&mut self) {
        for (_, queue) in &mut self.shared.queues {
            queue.update_wait_object();
        }
        for (_, counter) in &mut self.shared.completion_counters {
            counter.update_wait_object();
        }
    }

    #[inline(always)]
    pub fn act<T>(
        &mut self,
        endpoint: usize,
        action: impl FnOnce(&mut Engine, &mut Shared) -> T,
    ) -> T {
        let result = action(&mut self.engines[endpoint], &mut self.shared);
        self.wake();
        result
    }

    /// Says whether anything moved.
    #[inline(never)]
    pub fn progress(&mut self) -> bool {
        self.shared.has_batches = false;
        let mut moved = false;
        for (_, engine) in &mut self.engines {
            moved |= engine.progress(&mut self.shared);
        }
        if moved {
            self.wake();
        }
        moved
    }

    #[inline]
    pub fn progress_for(&mut self, queue: usize) -> bool {
        if self.reads_without_progress < READS_WITHOUT_PROGRESS
            && !self.shared.has_batches
            && !self.shared.queues[queue].is_empty()
        {
            self.reads_without_progress += 1;
            return false;
        }
        self.reads_without_progress = 0;
        self.progress()
    }

    /// Ends a key. False if a peer may still be copying.
    pub fn withdraw(&mut self, key: u64, memory: &Arc<Memory>) -> bool {
        if !self
            .shared
            .regions
            .get(&key)
            .is_some_and(|region| Arc::ptr_eq(&region.memory, memory))
        {
            return true;
        }
        self.shared.regions.remove(&key);
        let mut is_quiet = true;
        for (_, engine) in &mut self.engines {
            is_quiet &= engine.withdraw(key, &mut self.shared);
        }
        self.wake();
        is_quiet
    }

    pub fn close_endpoint(&mut self, index: usize) {
        if !self.engines.contains(index) {
            return;
        }
        self.engines[index].begin_closing(&mut self.shared);
        let start = Instant::now();
        // This domain's own endpoints cannot post a receive while we hold its lock.
        let own: Vec<_> = self
            .engines
            .iter()
            .map(|(_, engine)| engine.nonce())
            .collect();
        while !self.engines[index].is_flushed() {
            if start.elapsed() >= LINGER {
                if !(self.shared.options.cq_overcommit
                    && self.engines[index].holds_completed_sends(&own))
                {
                    break;
                }
                self.shared.report(Limit::Linger, || {
                    "a closing endpoint waits for a peer to take messages that were sent to it"
                        .into()
                });
            }
            if !self.progress() {
                std::thread::sleep(Duration::from_micros(200));
            }
        }
        self.engines.remove(index).close(&mut self.shared);
        self.wake();
    }

    pub fn close(&mut self) -> Result<()> {
        let Shared {
            options,
            regions,
            queues,
            vectors,
            completion_counters,
            ..
        } = &self.shared;
        // An endpoint holds its queues, so it is counted with them.
        if !(options.domain_cleanup
            || (regions.is_empty()
                && queues.is_empty()
                && vectors.is_empty()
                && completion_counters.is_empty()))
        {
            return Err(Error::Busy);
        }
        for index in self
            .engines
            .iter()
            .map(|(index, _)| index)
            .collect::<Vec<_>>()
        {
            self.close_endpoint(index);
        }
        self.shared.regions.clear();
        self.transport = None;
        self.wake();
        Ok(())
    }
}
