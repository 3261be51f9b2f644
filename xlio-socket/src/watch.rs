//! Telling threads and epoll sets that something happened to a socket.

use std::any::Any;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;
use xlio_engine::Waiters;
use xlio_host::sync::lock;
use xlio_netstack::Readiness;

use crate::thread::numbers_in;
use crate::{Thread, WatchedEngines};

/// Where a socket's readiness is to be found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// In the shadow alone.
    Kernel,
    /// In user space alone. The shadow must not be polled.
    User,
    /// In both: a UDP socket also hears the kernel's interfaces.
    Both,
}

/// A lasting interest in an endpoint, such as its entry in an epoll set.
///
/// Its methods run under the endpoint's or an engine's lock, and must not call back into either.
pub trait Watcher: Any + Send + Sync {
    /// The descriptor through which it watches.
    fn descriptor(&self) -> RawFd;

    /// Something happened in user space.
    fn notify(&self, what: Readiness);

    /// Whether it can follow the socket out of the kernel now. [`moved`](Self::moved) follows a yes.
    fn prepare(&self) -> bool;

    /// The socket is now in this place, which may be where it was.
    fn moved(&self, place: Place);

    /// The endpoint has dropped this watcher.
    fn dropped(&self);

    /// What those who wait through it [attend](WatchedEngines::attend) to, always the same. Without
    /// that they must drive every engine, and the socket does not follow its thread to another.
    fn engines(&self) -> Option<&WatchedEngines> {
        None
    }

    /// Whether it is only kept in case the program wants it again, and may be dropped.
    fn is_dormant(&self) -> bool {
        false
    }
}

/// Those who wait for one thing.
#[derive(Default)]
pub struct Watchers(Mutex<Lists>);

#[derive(Default)]
struct Lists {
    threads: SmallVec<[(&'static Thread, Readiness); 1]>,
    lasting: SmallVec<[Arc<dyn Watcher>; 1]>,
    /// The engines that the socket is on, as a bit for each number.
    engines: u64,
}

fn count(watcher: &dyn Watcher, engines: u64, change: i32) {
    if let Some(watched) = watcher.engines() {
        numbers_in(engines).for_each(|engine| watched.count(engine, change));
    }
}

impl Watchers {
    /// Wakes `thread` for these events, and for errors, hang-ups and urgent data.
    pub fn subscribe(&self, thread: &'static Thread, interest: Readiness) {
        lock(&self.0).threads.push((
            thread,
            interest | Readiness::ERROR | Readiness::HANG_UP | Readiness::URGENT,
        ));
    }

    /// Undoes one [`subscribe`](Self::subscribe).
    pub fn unsubscribe(&self, thread: &'static Thread) {
        let threads = &mut lock(&self.0).threads;
        if let Some(index) = threads
            .iter()
            .position(|&(other, _)| std::ptr::eq(other, thread))
        {
            threads.swap_remove(index);
        }
    }

    /// Tells everyone who cares.
    #[inline]
    pub fn notify(&self, what: Readiness) {
        let lists = lock(&self.0);
        lists
            .lasting
            .iter()
            .for_each(|watcher| watcher.notify(what));
        for (thread, _) in lists
            .threads
            .iter()
            .filter(|(_, interest)| interest.intersects(what))
        {
            thread.wake();
        }
    }

    pub(crate) fn wake_threads(&self) {
        (lock(&self.0).threads.iter()).for_each(|(thread, _)| thread.wake());
    }

    /// In a new process, where no thread is waiting.
    pub fn forget_threads(&self) {
        lock(&self.0).threads.clear();
    }

    pub(crate) fn add(&self, watcher: Arc<dyn Watcher>) {
        let mut lists = lock(&self.0);
        count(&*watcher, lists.engines, 1);
        lists.lasting.push(watcher);
    }

    /// Offers each lasting watcher to `test`, until that takes one.
    #[inline]
    pub fn any(&self, test: impl Fn(&dyn Watcher) -> bool) -> bool {
        lock(&self.0).lasting.iter().any(|watcher| test(&**watcher))
    }

    pub(crate) fn remove(&self, test: impl Fn(&dyn Watcher) -> bool) {
        let Lists {
            lasting, engines, ..
        } = &mut *lock(&self.0);
        lasting.retain(|watcher| {
            let leaves = test(&**watcher);
            if leaves {
                count(&**watcher, *engines, -1);
                watcher.dropped();
            }
            !leaves
        });
    }

    /// Comes before [`moved`](Self::moved), which wakes those who now have another engine to drive.
    /// Says whether the set has changed.
    pub(crate) fn set_engines(&self, new: u64) -> bool {
        let Lists {
            lasting, engines, ..
        } = &mut *lock(&self.0);
        let before = std::mem::replace(engines, new);
        for watcher in lasting {
            count(&**watcher, before, -1);
            count(&**watcher, *engines, 1);
        }
        before != new
    }

    /// Who waits for it through lasting watchers. A thread other than its `user` that is blocked on it
    /// counts as several.
    pub(crate) fn waiters(&self, user: usize) -> Waiters {
        let lists = lock(&self.0);
        if lists.threads.iter().any(|(thread, _)| thread.id() != user) {
            return Waiters::Several;
        }
        let active = lists.lasting.iter().filter(|watcher| !watcher.is_dormant());
        let each = active.map(|it| it.engines().and_then(WatchedEngines::only_waiter));
        match each.reduce(|one, other| one.filter(|_| one == other)) {
            None => Waiters::None,
            Some(Some(thread)) => Waiters::One(thread),
            Some(None) => Waiters::Several,
        }
    }

    pub(crate) fn moved(&self, place: Place) {
        let lists = lock(&self.0);
        lists
            .lasting
            .iter()
            .for_each(|watcher| watcher.moved(place));
        lists.threads.iter().for_each(|(thread, _)| thread.wake());
    }
}
