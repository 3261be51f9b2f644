//! The part of a group that other threads reach: what they give back, and the timer that wakes it.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::time::{Itimerspec, TimerfdTimerFlags, Timespec};
use xlio_engine::Exported;
use xlio_host::policy::Request;
use xlio_host::sync::lock;
use xlio_netstack::Instant;
use xlio_ring::{Buf, Flow, PoolMemory};

use crate::{Errno, SocketId};

/// Something that has come back to a group, perhaps from another thread.
pub(crate) enum Note {
    Released {
        port: usize,
        socket: SocketId,
        buf: Buf,
    },
    /// A connection that had left a listener's flow is over.
    Reclaimed { port: usize, flow: Flow },
    /// A detached connection was dropped, and its peer must hear of that.
    Abandoned(Box<Abandoned>),
}

#[derive(Default)]
struct Notes {
    list: Vec<Note>,
    /// The timer of a group that sleeps until there is a note.
    sleeper: Option<Arc<Timer>>,
}

/// The part of a group that outlives it for as long as anything is on loan.
#[derive(Default)]
pub(crate) struct Home {
    /// Only a hint: the lock orders the notes themselves.
    has_notes: AtomicBool,
    notes: Mutex<Notes>,
    pub(crate) pools: Mutex<Vec<PoolMemory>>,
}

impl Home {
    #[inline]
    pub(crate) fn post(&self, note: Note) {
        let mut notes = lock(&self.notes);
        notes.list.push(note);
        self.has_notes.store(true, Relaxed);
        if let Some(timer) = notes.sleeper.take() {
            let _ = timer.set(Instant::from_nanos(1));
        }
    }

    /// Has the next note ring `timer`. False if there is one already.
    pub(crate) fn await_note(&self, timer: &Arc<Timer>) -> bool {
        let mut notes = lock(&self.notes);
        notes.sleeper = notes.list.is_empty().then(|| timer.clone());
        notes.sleeper.is_some()
    }

    /// Swaps the notes for the empty `into`, so that neither list allocates again.
    #[inline]
    pub(crate) fn collect(&self, into: &mut Vec<Note>) {
        if self.has_notes.load(Relaxed) {
            let mut notes = lock(&self.notes);
            self.has_notes.store(false, Relaxed);
            std::mem::swap(&mut notes.list, into);
        }
    }
}

/// A connection that was dropped between groups.
pub(crate) struct Abandoned {
    pub(crate) port: usize,
    pub(crate) connection: Exported,
    pub(crate) shadow: OwnedFd,
    pub(crate) request: Request,
}

/// Keeps a listener's ring from taking the frames of a connection that has left it.
pub(crate) struct Exclusion {
    pub(crate) home: Arc<Home>,
    pub(crate) port: usize,
    pub(crate) flow: Flow,
}

impl Drop for Exclusion {
    fn drop(&mut self) {
        let (port, flow) = (self.port, self.flow);
        self.home.post(Note::Reclaimed { port, flow });
    }
}

/// A `timerfd`.
pub(crate) struct Timer(pub(crate) OwnedFd);

impl Timer {
    pub(crate) fn set(&self, due: Instant) -> Result<(), Errno> {
        let time =
            |nanos| Timespec::try_from(Duration::from_nanos(nanos)).map_err(|_| Errno::INVAL);
        let setting = Itimerspec {
            it_interval: time(0)?,
            it_value: time(due.as_nanos())?,
        };
        rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::ABSTIME, &setting).map(drop)
    }
}
