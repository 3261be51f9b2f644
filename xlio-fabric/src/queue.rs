//! Completion queues, and waiting on them.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use crate::completion::{Completion, Envelope, Kind};
use crate::engine::queue::{Queue, WaitObject};
use crate::error::{Doing, Error, Fault, Result};
use crate::progress::Inner;

/// Where operations end. Reading it, or waiting on it, drives every endpoint of its domain.
#[derive(Clone, Debug)]
pub struct CompletionQueue(pub(crate) Arc<Handle>);

#[derive(Debug)]
pub(crate) struct Handle {
    pub domain: Arc<Inner>,
    pub index: usize,
}

#[inline(always)]
fn pop(queue: &mut Queue) -> Option<Completion> {
    let mut first = None;
    queue.pop_while(|&completion| first.is_none() && first.replace(completion).is_none());
    first
}

impl CompletionQueue {
    /// Makes progress, and takes the oldest completion if there is one. Never blocks.
    #[inline(always)]
    pub fn read(&self) -> Result<Option<Completion>> {
        let mut state = self.0.domain.open_for_progress()?;
        state.progress_for(self.0.index);
        Ok(pop(&mut state.shared.queues[self.0.index]))
    }

    /// Makes progress, and takes completions for as long as `take` accepts them. The first that it
    /// refuses stays in the queue. It runs under the domain's lock, so it must not use the domain.
    ///
    /// Programs read until there is nothing, before they act on what they got. So a call that
    /// directly follows one that emptied the queue makes no progress.
    #[inline(always)]
    pub fn read_while(&self, take: impl FnMut(&Completion) -> bool) -> Result<()> {
        if self.0.domain.take_emptied(self.0.index) {
            return Ok(());
        }
        let mut state = self.0.domain.open_for_progress()?;
        state.progress_for(self.0.index);
        let queue = &mut state.shared.queues[self.0.index];
        if !queue.is_empty() {
            queue.pop_while(take);
            if queue.is_empty() {
                self.0.domain.note_emptied(self.0.index);
            }
        }
        // A program that sleeps on the descriptor has had its signal by now.
        queue.signalled &= queue.wait_object.is_none();
        Ok(())
    }

    /// Makes progress, and says whether there is a completion without taking it.
    pub fn peek(&self) -> Result<bool> {
        let mut state = self.0.domain.open_for_progress()?;
        state.progress();
        Ok(!state.shared.queues[self.0.index].is_empty())
    }

    /// Sleeps until there is a completion. Gives `None` when `timeout` has passed, after
    /// [`signal`](Self::signal), and when a signal handler has run.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Completion>> {
        let mut first = None;
        self.wait_and_read_while(timeout, |&completion| {
            first.is_none() && first.replace(completion).is_none()
        })?;
        Ok(first)
    }

    /// Sleeps as [`wait`](Self::wait) does, and reads as [`read_while`](Self::read_while) does.
    pub fn wait_and_read_while(
        &self,
        timeout: Option<Duration>,
        mut take: impl FnMut(&Completion) -> bool,
    ) -> Result<()> {
        self.0.domain.wait_until(timeout, |state| {
            let queue = &mut state.shared.queues[self.0.index];
            let has_entries = !queue.is_empty();
            queue.pop_while(&mut take);
            has_entries || std::mem::take(&mut queue.signalled)
        })?;
        Ok(())
    }

    /// Ends one [`wait`](Self::wait): the current one, or else the next.
    pub fn signal(&self) -> Result<()> {
        let mut state = self.0.domain.open()?;
        state.shared.queues[self.0.index].signalled = true;
        state.wake();
        Ok(())
    }

    /// A descriptor for `poll` or `epoll`, which is readable while the queue has a completion or a
    /// signal. Do not read it. This starts the domain's progress thread, which does the work while
    /// the program sleeps; see [`Domain::prepare_to_sleep`](crate::Domain::prepare_to_sleep).
    pub fn descriptor(&self) -> Result<Arc<OwnedFd>> {
        let descriptor = {
            let mut state = self.0.domain.open()?;
            state.has_wait_objects = true;
            WaitObject::descriptor_of(&mut state.shared.queues[self.0.index].wait_object)
                .doing("make an eventfd")?
        };
        self.0.domain.start_progress_thread()?;
        Ok(descriptor)
    }

    /// Adds the completion of a receive that only looked at a message, as `FI_PEEK` has one.
    /// Without a message it has the fault [`NoMessage`](Fault::NoMessage).
    pub fn report_peek(&self, context: u64, tag: u64, found: Option<Envelope>) -> Result<()> {
        let mut state = self.0.domain.open()?;
        let queue = &mut state.shared.queues[self.0.index];
        if !queue.has_room(true) {
            return Err(Error::Again);
        }
        let completion = Completion {
            fault: found.is_none().then_some(Fault::NoMessage),
            len: found.map_or(0, |envelope| envelope.len),
            tag: found.map_or(Some(tag), |envelope| envelope.tag),
            data: found.and_then(|envelope| envelope.data),
            peer: found.and_then(|envelope| envelope.peer),
            ..Completion::new(Kind::Receive, context)
        };
        queue.push(completion, None);
        state.wake();
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.domain.lock().shared.queues.try_remove(self.index);
    }
}
