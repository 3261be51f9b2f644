//! Counters of operations that have ended.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::engine::queue::{Count, WaitObject};
use crate::error::{Doing, Result};
use crate::progress::Inner;

/// Counts operations as they end, for programs that need no more than that. Reading it, or waiting
/// on it, drives every endpoint of its domain.
#[derive(Clone, Debug)]
pub struct Counter(pub(crate) Arc<Handle>);

#[derive(Debug)]
pub(crate) struct Handle {
    pub domain: Arc<Inner>,
    pub index: usize,
}

impl Counter {
    /// Makes progress, and gives the count.
    pub fn read(&self) -> Result<Count> {
        let mut state = self.0.domain.open_for_progress()?;
        state.progress();
        let counter = &mut state.shared.completion_counters[self.0.index];
        counter.seen = counter.count;
        Ok(counter.count)
    }

    /// Makes progress, and says whether the count has changed since it was last read or since this
    /// was last asked.
    pub fn has_changed(&self) -> Result<bool> {
        let mut state = self.0.domain.open_for_progress()?;
        state.progress();
        let counter = &mut state.shared.completion_counters[self.0.index];
        Ok(std::mem::replace(&mut counter.seen, counter.count) != counter.count)
    }

    /// Sets the count. `change` runs under the domain's lock, so it must not use the domain.
    pub fn update(&self, change: impl FnOnce(&mut Count)) -> Result<()> {
        let mut state = self.0.domain.open()?;
        change(&mut state.shared.completion_counters[self.0.index].count);
        state.wake();
        Ok(())
    }

    /// Sleeps until there have been `successes`, or there is an error that has not been read, and
    /// gives the count. Gives `None` when `timeout` has passed, and when a signal handler has run.
    pub fn wait(&self, successes: u64, timeout: Option<Duration>) -> Result<Option<Count>> {
        let (mut result, mut known_errors) = (None, None);
        self.0.domain.wait_until(timeout, |state| {
            let counter = &mut state.shared.completion_counters[self.0.index];
            let (count, errors) = (
                counter.count,
                *known_errors.get_or_insert(counter.seen.errors),
            );
            counter.seen = count;
            result = (count.successes >= successes || count.errors != errors).then_some(count);
            result.is_some()
        })?;
        Ok(result)
    }

    /// A descriptor for `poll` or `epoll`, which is readable while the count differs from what was
    /// last read. It works as [a queue's](crate::CompletionQueue::descriptor) does.
    pub fn descriptor(&self) -> Result<Arc<OwnedFd>> {
        let descriptor = {
            let mut state = self.0.domain.open()?;
            state.has_wait_objects = true;
            WaitObject::descriptor_of(
                &mut state.shared.completion_counters[self.0.index].wait_object,
            )
            .doing("make an eventfd")?
        };
        self.0.domain.start_progress_thread()?;
        Ok(descriptor)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.domain
            .lock()
            .shared
            .completion_counters
            .try_remove(self.index);
    }
}
