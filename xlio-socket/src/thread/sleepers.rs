//! The threads that sleep on one source of events.

use super::Thread;

/// Only a few threads watch the source's descriptor. They pass the news on, so the others sleep through it.
///
/// An asynchronous task always watches for itself, and nobody relies on it: its executor may not be running.
#[derive(Default)]
pub(crate) struct Sleepers(Vec<(&'static Thread, bool)>);

impl Sleepers {
    /// Says whether the thread is to watch, which at most `watchers` do.
    pub(crate) fn join(&mut self, thread: &'static Thread, watchers: usize) -> bool {
        let others = self.threads().filter(|(_, watches)| *watches).count();
        let watches = others < watchers || (thread.task.is_some() && watchers > 0);
        self.0.push((thread, watches));
        watches
    }

    /// With `relieve`, has another thread take over if nobody is left to watch.
    pub(crate) fn leave(&mut self, thread: &'static Thread, relieve: bool) {
        self.0.retain(|&(other, _)| !std::ptr::eq(other, thread));
        if relieve
            && !self.threads().any(|(_, watches)| *watches)
            && let Some((heir, _)) = self.threads().next()
        {
            heir.wake();
        }
    }

    fn threads(&self) -> impl Iterator<Item = &(&'static Thread, bool)> {
        self.0.iter().filter(|(thread, _)| thread.task.is_none())
    }

    pub(crate) fn wake_all(&self) {
        self.0.iter().for_each(|(thread, _)| thread.wake());
    }
}
