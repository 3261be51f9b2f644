//! What the endpoints of a domain share.

use std::collections::HashMap;
use std::time::Duration;

use slab::Slab;

use super::peers::Table;
use super::queue::{CounterState, Queue};
use crate::buffer::Buffer;
use crate::error::Fault;
use crate::memory::{Access, Exposed, check};
use crate::options::Options;
use crate::statistics::Counters;

/// A bound that an endpoint can reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Limit {
    Transmits,
    Receives,
    Completions,
    InjectedBytes,
    UnexpectedBytes,
    Links,
    Linger,
}

pub struct Shared {
    pub options: Options,
    pub regions: HashMap<u64, Exposed>,
    pub queues: Slab<Queue>,
    pub completion_counters: Slab<CounterState>,
    pub vectors: Slab<Table>,
    pub counters: Counters,
    /// Sends have completed whose frames leave with the next round of progress.
    pub has_batches: bool,
    reported: Vec<Limit>,
}

impl Shared {
    pub fn new(options: Options) -> Self {
        Self {
            options,
            regions: HashMap::new(),
            queues: Slab::new(),
            completion_counters: Slab::new(),
            vectors: Slab::new(),
            counters: Counters::default(),
            has_batches: false,
            reported: Vec::new(),
        }
    }

    /// The only place where a peer's key, offset and length become memory.
    pub fn resolve(
        &self,
        key: u64,
        offset: u64,
        len: u64,
        wanted: Access,
    ) -> Result<Buffer, Fault> {
        let region = self.regions.get(&key).ok_or(Fault::BadKey)?;
        check(region.memory.len as u64, region.access, offset, len, wanted)?;
        Ok(Buffer::whole(&region.memory).part(offset as usize, len as usize))
    }

    #[inline]
    pub fn count(&mut self, counter: Option<usize>, succeeded: bool) {
        if let Some(counter) = counter {
            self.completion_counters[counter].record(succeeded);
        }
    }

    /// Warns the first time that `limit` is reached.
    #[cold]
    pub fn report(&mut self, limit: Limit, describe: impl FnOnce() -> String) {
        if !self.reported.contains(&limit) {
            self.reported.push(limit);
            tracing::warn!("{}", describe());
        }
    }
}

/// A clock that costs almost nothing, and steps every few milliseconds.
#[inline]
pub fn coarse_now() -> Duration {
    let mut now = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: it stores one `timespec`. (rustix's own way to the vDSO crashes under Valgrind.)
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now) };
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}
