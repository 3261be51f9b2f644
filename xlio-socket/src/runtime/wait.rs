//! Waiting: spin on the rings for a moment, then sleep on them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::pollfd;
use smallvec::SmallVec;
use xlio_engine::POLL_INTERVAL;
use xlio_host::clock::{self, NEVER};
use xlio_host::sync::{poll, readable};
use xlio_netstack::Instant;

use super::Runtime;
use crate::Caller;
use crate::interface::Interface;

/// How often a spin spends a system call on the kernel's descriptors.
const KERNEL_POLL_INTERVAL: Duration = Duration::from_micros(4);
/// The same while they have long been idle.
const IDLE_KERNEL_POLL_INTERVAL: Duration = Duration::from_micros(50);
/// Futile spins that are put down to chance.
const TOLERATED_FUTILE_SPINS: u32 = 3;
/// At worst one wait in two to this power spins.
const MAX_BACKOFF_SHIFT: u32 = 9;

/// A peer or a worker that shares our processor answers while we yield, which is cheaper than sleeping.
const YIELDS: u32 = 2;
/// After a yield this long, the processor went to something else. A sleeper would have got it back.
const SLOW_YIELD: Duration = Duration::from_millis(1);
/// Waits that do not yield after that, at first and at most.
const YIELD_BACKOFF: (u32, u32) = (16, 1 << 16);

/// Why [`Wait::next`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Woken {
    /// Something may have changed: look again.
    Retry,
    /// The time is up.
    TimedOut,
    /// The frontend has [interrupted](crate::Thread::interrupt) the thread.
    Interrupted,
}

/// One blocking call's wait. The caller subscribes to its [`Watchers`](crate::Watchers) first.
pub struct Wait<'a> {
    runtime: &'static Runtime,
    caller: &'a Caller,
    /// A worker's own interfaces. Any other thread drives all that has no worker.
    own: Option<&'static [Interface]>,
    deadline: Instant,
    start: Instant,
    spin_end: Instant,
    /// Whether the spin is still to be recorded as useful or futile.
    spinning: bool,
    /// When the spin last looked at the clock.
    seen: Instant,
    fresh: bool,
    /// Left before it sleeps.
    yields: u32,
    /// How often a spin polls the kernel's descriptors.
    kernel_interval: Duration,
}

impl<'a> Wait<'a> {
    /// Starts the clock.
    ///
    /// Spinning pays only when the answer comes soon and from another core. A thread whose spins
    /// keep ending with nothing, because traffic is sparse or cores are scarce, seldom spins.
    pub fn new(
        runtime: &'static Runtime,
        caller: &'a Caller,
        timeout: Option<Duration>,
        spin: Duration,
    ) -> Self {
        let now = clock::now();
        caller.thread().replies.expect(0);
        let backoff = &caller.thread().spin_backoff;
        let left = if spin.is_zero() {
            0
        } else {
            backoff.load(Relaxed)
        };
        let spinning = !spin.is_zero() && left == 0;
        if left > 0 {
            backoff.store(left - 1, Relaxed);
        }
        Self {
            runtime,
            caller,
            own: None,
            deadline: timeout.map_or(NEVER, |timeout| clock::after(now, timeout)),
            spin_end: if spinning {
                clock::after(now, spin)
            } else {
                now
            },
            start: now,
            spinning,
            seen: now,
            fresh: true,
            yields: if spin.is_zero() { 0 } else { YIELDS },
            kernel_interval: KERNEL_POLL_INTERVAL,
        }
    }

    /// Has the spin look less often at the kernel's descriptors, which have long been idle.
    pub fn expect_nothing_from_kernel(&mut self) {
        self.kernel_interval = IDLE_KERNEL_POLL_INTERVAL;
    }

    /// A wait that also ends with each frame that comes.
    pub(super) fn for_worker(
        runtime: &'static Runtime,
        caller: &'a Caller,
        own: &'static [Interface],
    ) -> Self {
        let mut wait = Self::new(runtime, caller, None, runtime.options().multiplex_spin);
        wait.own = Some(own);
        wait
    }

    /// Says whether a worker has had frames.
    #[inline]
    fn drive(&self, now: Instant) -> bool {
        let Some(own) = self.own else {
            self.runtime.drive_at(now);
            return false;
        };
        let engines = own.iter().filter_map(Interface::try_engine);
        engines.map(|mut engine| engine.poll(now)).sum::<usize>() > 0
    }

    /// Drives the engines until the thread is woken or one of `kernel` is ready.
    pub fn next(&mut self, kernel: &mut [pollfd]) -> Woken {
        // Whatever happened before the subscription woke nobody.
        if std::mem::take(&mut self.fresh) {
            self.caller.thread().wake_state.take();
            return Woken::Retry;
        }
        let thread = self.caller.thread();
        let mut kernel_poll = clock::after(self.seen, self.kernel_interval);
        let mut polls = 0u32;
        loop {
            self.caller.give_way();
            let now = clock::now();
            self.seen = now;
            let notified = self.drive(now) | thread.wake_state.take();
            if thread.take_interrupts() {
                return Woken::Interrupted;
            }
            if notified {
                return Woken::Retry;
            }
            if now >= self.deadline {
                self.spinning = false;
                return Woken::TimedOut;
            }
            if now >= self.spin_end {
                self.record_spin(false);
                if self.try_yielding(now) {
                    continue;
                }
                match self.sleep(kernel, now) {
                    Some(woken) => return woken,
                    None => continue,
                }
            }
            if now >= kernel_poll && !kernel.is_empty() {
                if poll(kernel, Some(Duration::ZERO)).is_ok_and(|ready| ready > 0) {
                    return Woken::Retry;
                }
                kernel_poll = clock::after(now, self.kernel_interval);
            }
            polls = polls.wrapping_add(1);
            if polls == self.runtime.options().yield_interval {
                polls = 0;
                rustix::thread::sched_yield();
            }
            std::hint::spin_loop();
        }
    }

    fn try_yielding(&mut self, now: Instant) -> bool {
        let thread = self.caller.thread();
        let peer_is_here = self.runtime.same_host.is_used() || !self.runtime.workers.is_empty();
        if self.yields == 0 || !peer_is_here {
            return false;
        }
        if let Some(left) = thread.yield_backoff.load(Relaxed).checked_sub(1) {
            thread.yield_backoff.store(left, Relaxed);
            self.yields = 0;
            return false;
        }
        self.yields -= 1;
        self.caller.outside(rustix::thread::sched_yield);
        let (least, most) = YIELD_BACKOFF;
        let penalty = thread.yield_penalty.load(Relaxed);
        let penalty = if clock::between(now, clock::now()) < SLOW_YIELD {
            penalty.saturating_sub(1)
        } else {
            thread.yield_backoff.store(penalty.max(least), Relaxed);
            (penalty * 4).clamp(least, most)
        };
        thread.yield_penalty.store(penalty, Relaxed);
        true
    }

    fn sleep(&self, kernel: &mut [pollfd], now: Instant) -> Option<Woken> {
        let thread = self.caller.thread();
        let mut set: SmallVec<[pollfd; 8]> = SmallVec::from_slice(kernel);
        let same_host = Some(&self.runtime.same_host).filter(|_| self.own.is_none());
        let interfaces = self.own.unwrap_or(self.runtime.without_worker());
        let doorbell = same_host.and_then(|same_host| same_host.begin_sleep(thread));
        set.extend([None, doorbell].map(readable));
        let mut until = self.deadline;
        for interface in interfaces {
            let sleep = interface.begin_sleep(thread, now);
            set.push(readable(sleep.and_then(|sleep| sleep.descriptor)));
            until = sleep.map_or(until, |sleep| until.min(sleep.until));
        }
        let timeout = (until != NEVER).then(|| clock::between(now, until));
        // A worker keeps its alarm, so that is how it is woken.
        let watches = self.own.is_some() || set.iter().any(|entry| entry.fd >= 0);
        let result = match watches.then(|| thread.alarm()) {
            None => self.caller.park(timeout),
            Some(None) => self.caller.sleep(
                &mut set,
                Some(timeout.unwrap_or(POLL_INTERVAL).min(POLL_INTERVAL)),
            ),
            Some(Some(alarm)) => {
                set[kernel.len()].fd = alarm;
                self.caller.sleep(&mut set, timeout)
            }
        };

        // From here on nobody needs the alarm to wake us, not even ourselves.
        let notified = thread.wake_state.take();
        let (theirs, ours) = set.split_at(kernel.len());
        kernel.copy_from_slice(theirs);
        if ours[0].revents != 0 {
            thread.silence_alarm();
        }
        if let Some(same_host) = same_host {
            thread.return_alarm();
            same_host.end_sleep(thread, doorbell.is_some(), ours[1].revents != 0);
        }
        for (interface, ring) in interfaces.iter().zip(&ours[2..]) {
            interface.end_sleep(thread, ring.revents);
        }
        if thread.take_interrupts() || result == Err(libc::EINTR) {
            return Some(Woken::Interrupted);
        }
        (notified || kernel.iter().any(|entry| entry.revents != 0)).then_some(Woken::Retry)
    }

    fn record_spin(&mut self, paid: bool) {
        if !std::mem::take(&mut self.spinning) {
            return;
        }
        let thread = self.caller.thread();
        let futile = thread.futile_spins.load(Relaxed);
        let futile = if paid {
            futile / 2
        } else {
            (futile + 1).min(TOLERATED_FUTILE_SPINS + MAX_BACKOFF_SHIFT)
        };
        thread.futile_spins.store(futile, Relaxed);
        if !paid && futile > TOLERATED_FUTILE_SPINS {
            thread
                .spin_backoff
                .store(1 << (futile - TOLERATED_FUTILE_SPINS), Relaxed);
        }
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if self.runtime.options().monitoring.count_spinning {
            let spun = clock::between(self.start, self.seen.min(self.spin_end));
            self.runtime.statistics.count_spin(spun);
        }
        // An answer that came after the spin's end came because we lost the core.
        self.record_spin(self.seen < self.spin_end);
    }
}
