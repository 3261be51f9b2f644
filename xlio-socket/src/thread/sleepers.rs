//! The threads that sleep on one source of events.

use super::Thread;

/// Only a few watch the source's descriptor. They pass the news on, so the others sleep through it.
#[derive(Default)]
pub(crate) struct Sleepers(Vec<(&'static Thread, bool)>);

impl Sleepers {
    /// Says whether the thread is to watch, which at most `watchers` do.
    pub(crate) fn join(&mut self, thread: &'static Thread, watchers: usize) -> bool {
        let watches = self.0.iter().filter(|(_, watches)| *watches).count() < watchers;
        self.0.push((thread, watches));
        watches
    }

    /// With `relieve`, has another thread take over if nobody is left to watch.
    pub(crate) fn leave(&mut self, thread: &'static Thread, relieve: bool) {
        self.0.retain(|&(other, _)| !std::ptr::eq(other, thread));
        if let Some((heir, _)) = self
            .0
            .first()
            .filter(|_| relieve && !self.0.iter().any(|(_, watches)| *watches))
        {
            heir.wake();
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn wake_all(&self) {
        self.0.iter().for_each(|(thread, _)| thread.wake());
    }
}
