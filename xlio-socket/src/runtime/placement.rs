//! An engine for each busy thread, where there are no workers.
//!
//! Every socket starts on its interface's first engine. Housekeeping sees which threads are busy and
//! hands back their sockets, and a thread's next adoption opens its own engine. Same-host
//! streams are spread over poll sets by the same rules, and need no hand-back to move.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use xlio_engine::{Placement, Usage};
use xlio_host::Link;
use xlio_host::sync::lock;
use xlio_netstack::Instant;

use super::{Runtime, tell};
use crate::interface::Interface;
use crate::owner::Notice;
use crate::same_host::SameHost;
use crate::thread::{MAX_ENGINES, numbers_in};
use crate::{Reason, Thread, Watchers};

/// Where every socket starts.
const FIRST_ENGINES: u64 = 1 | 1 << SameHost::engine_number(0);

impl Runtime {
    /// The engines that have been opened and have no worker, and the poll sets, as a bit for each number.
    #[inline]
    pub(crate) fn opened_engines(&self) -> u64 {
        self.context.opened_engines.load(Relaxed) | self.same_host.opened()
    }

    /// Those that a thread is to drive.
    #[inline]
    pub(super) fn engines_for(&self, thread: &Thread, now: Instant) -> u64 {
        match self.opened_engines() {
            first if first & !FIRST_ENGINES == 0 => first,
            opened => opened & thread.used_engines.get(now),
        }
    }

    /// The interfaces of a set of engines.
    #[inline]
    pub(super) fn interfaces_in(&self, engines: u64) -> impl Iterator<Item = &Interface> {
        numbers_in(engines % (1 << MAX_ENGINES)).flat_map(|number| self.interfaces_of(number))
    }

    /// Which thread has which of an interface's engines, if it may have several.
    fn placement(&self, interface: &Interface) -> Option<MutexGuard<'_, Placement>> {
        let placement = self.placements.get(interface.name_index())?;
        interface.may_have_siblings().then(|| lock(placement))
    }

    /// Counts a socket on `interface` towards its thread's load, once in each round, and says whether it
    /// belongs on another engine. It has made `moves` so far.
    pub(crate) fn is_misplaced(
        &self,
        interface: &Interface,
        usage: &mut Usage,
        watchers: &Watchers,
        moves: u32,
    ) -> bool {
        let (waiters, engine) = (watchers.waiters(usage.thread()), interface.engine_number);
        self.placement(interface).is_some_and(|mut placement| {
            placement.observe(
                usage,
                waiters,
                engine,
                moves,
                self.options().migration_calls,
            )
        })
    }

    /// The thread's counterpart of the `first` engine, now open, if it has one.
    pub(crate) fn own_engine(
        &self,
        first: &Interface,
        link: &Link,
        thread: usize,
    ) -> Result<Option<&Interface>, Reason> {
        let number = self.placement(first).and_then(|it| it.engine_of(thread));
        let Some(number @ 1..) = number else {
            return Ok(None);
        };
        let own = &self.interfaces_of(number)[first.name_index()];
        match own.open_sibling(link) {
            Ok(()) => Ok(Some(own)),
            Err(reason @ (Reason::RingOpening | Reason::RingClosing)) => Err(reason),
            Err(reason) => {
                tracing::info!("{}: threads share a ring: {reason}", first.name.name);
                lock(&self.placements[first.name_index()]).refuse(number);
                Ok(None)
            }
        }
    }

    /// One round, which comes `time` after the last. It also closes the engines that nobody needs.
    pub(super) fn place_threads(&self, time: Duration) {
        tell(self.on_engines(), &Notice::Round);
        if self.same_host.take_activity() {
            tell(self.same_host.owners(), &Notice::Round);
        }
        lock(&self.same_host.placement).end_round(time, self.options().poll_sets(), |_| true);
        for (name, placement) in self.placements.iter().enumerate() {
            let engines = self.interfaces.len() / self.placements.len();
            let engine = |number| &self.interfaces_of(number)[name];
            lock(placement).end_round(time, engines, |number| engine(number).index() != 0);
            for number in (1..engines).filter(|&number| engine(number).has_ring()) {
                if lock(placement).threads_on(number) == 0 {
                    engine(number).close_if_unused();
                }
            }
        }
    }
}
