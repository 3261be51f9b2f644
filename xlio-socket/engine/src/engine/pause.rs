//! Holding all traffic after the process has been stopped, until its flows have been reviewed.
//!
//! The host's policy may have changed meanwhile. And where the kernel has stood in for a connection,
//! the stack's timers would judge it by what is no longer so.

use std::time::Duration;

use xlio_host::{Host, clock};
use xlio_netstack::Instant;
use xlio_ring::Ring;

use super::Engine;

const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// An engine that nobody has looked at for this long was stopped.
const STOP: Duration = Duration::from_secs(1);
/// The reviewing thread may never run, as below a spinning thread of real-time priority.
const MAX_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Pause {
    next_check: Instant,
    last_check: Option<Instant>,
    since: Option<Instant>,
}

impl Pause {
    pub(super) fn is_on(&self) -> bool {
        self.since.is_some()
    }
}

impl<R: Ring, H: Host> Engine<R, H> {
    /// Whether the stack must not be polled or flushed now. Ask before each poll, and at least twice
    /// a second: a longer gap begins a pause, and wakes the [waker](super::EngineOptions::waker).
    #[inline]
    pub fn is_paused(&mut self, now: Instant) -> bool {
        now >= self.pause.next_check && self.check_pause(now)
    }

    #[cold]
    fn check_pause(&mut self, now: Instant) -> bool {
        let pause = &mut self.pause;
        if (pause.last_check.replace(now)).is_some_and(|last| clock::between(last, now) > STOP) {
            pause.since = Some(now);
            self.waker.wake_by_ref();
        }
        (pause.since).take_if(|since| clock::between(*since, now) > MAX_PAUSE);
        if !pause.is_on() {
            pause.next_check = clock::after(now, CHECK_INTERVAL);
        }
        pause.is_on()
    }

    /// Ends a pause that was on when a [review](Host::review) began at `start`, which is now complete.
    pub fn end_pause(&mut self, start: Instant) {
        self.pause.since.take_if(|since| *since <= start);
    }
}
