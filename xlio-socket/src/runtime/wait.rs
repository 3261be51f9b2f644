//! Waiting: spin on the rings for a moment, then sleep on them.

use std::time::Duration;

use libc::pollfd;
use smallvec::{SmallVec, smallvec};
use xlio_engine::POLL_INTERVAL;
use xlio_host::clock::{self, NEVER};
use xlio_host::sync::{poll, readable};
use xlio_netstack::Instant;

use super::Runtime;
use crate::interface::Interface;
use crate::{Caller, Thread};

/// How often a spin spends a system call on the kernel's descriptors.
const KERNEL_POLL_INTERVAL: Duration = Duration::from_micros(4);
/// The same while they have long been idle.
const IDLE_KERNEL_POLL_INTERVAL: Duration = Duration::from_micros(50);

/// A peer or a worker that shares our processor answers while we yield, which is cheaper than sleeping.
pub(crate) const YIELDS: u32 = 2;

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
    /// A worker's own interfaces.
    own: Option<&'static [Interface]>,
    /// The engines that any other thread drives. It loses none while it waits.
    engines: u64,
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
    idle_kernel_interval: Duration,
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
        caller.thread().replies.expect(0, || now);
        let spinning = caller.thread().begin_spin(spin);
        Self {
            runtime,
            caller,
            own: None,
            engines: 0,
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
            idle_kernel_interval: IDLE_KERNEL_POLL_INTERVAL,
        }
    }

    /// The same for a wait on many descriptors, with the runtime's settings for that.
    pub fn multiplexed(
        runtime: &'static Runtime,
        caller: &'a Caller,
        timeout: Option<Duration>,
    ) -> Self {
        let options = runtime.options();
        let mut wait = Self::new(runtime, caller, timeout, options.multiplex_spin);
        wait.kernel_interval = options.multiplex_kernel_interval;
        wait.idle_kernel_interval = options.multiplex_kernel_pause.max(wait.kernel_interval);
        wait
    }

    /// Has the spin look less often at the kernel's descriptors, which have long been idle.
    pub fn expect_nothing_from_kernel(&mut self) {
        self.kernel_interval = self.idle_kernel_interval;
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
    fn drive(&mut self, now: Instant) -> bool {
        let Some(own) = self.own else {
            self.engines |= self.runtime.engines_for(self.caller.thread(), now);
            self.runtime.drive_engines(self.engines, now);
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
        let has_yielded =
            self.yields > 0 && (self.runtime).yield_to_peer(self.caller.thread(), self.caller, now);
        self.yields = if has_yielded { self.yields - 1 } else { 0 };
        has_yielded
    }

    fn sleep(&self, kernel: &mut [pollfd], now: Instant) -> Option<Woken> {
        let thread = self.caller.thread();
        let mut set: SmallVec<[pollfd; 8]> = SmallVec::from_slice(kernel);
        let mut armed = (self.runtime).arm(thread, self.own.unwrap_or(&[]), self.engines, now);
        set.push(readable(None));
        set.extend_from_slice(&armed.set);
        let until = armed.until.min(self.deadline);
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
        if self.own.is_none() {
            thread.return_alarm();
        }
        armed.set.copy_from_slice(&ours[1..]);
        self.runtime.disarm(thread, &armed);
        if thread.take_interrupts() || result == Err(libc::EINTR) {
            return Some(Woken::Interrupted);
        }
        (notified || kernel.iter().any(|entry| entry.revents != 0)).then_some(Woken::Retry)
    }

    fn record_spin(&mut self, paid: bool) {
        if std::mem::take(&mut self.spinning) {
            self.caller.thread().record_spin(paid);
        }
    }
}

/// What a sleeper must watch.
pub(crate) struct Armed {
    /// The same-host streams' doorbell, and then each interface's ring. Some may be absent.
    pub(crate) set: SmallVec<[pollfd; 6]>,
    pub(crate) until: Instant,
    own: &'static [Interface],
    engines: u64,
}

impl Runtime {
    /// Delivers every event that has already happened, for a call that would return none without waiting.
    ///
    /// Unlike [`drive`](Self::drive), it waits for other threads that are delivering. With `asks_kernel`
    /// it spends a system call on the events that same-host streams get through the kernel.
    pub fn deliver_pending_events(&self, caller: &Caller, asks_kernel: bool) {
        if asks_kernel && self.same_host.is_used() {
            self.same_host.deliver_kernel_events();
        }
        let engines = self.engines_for(caller.thread(), clock::now());
        self.same_host.drive_in_turn(engines);
        for mut engine in self.interfaces_in(engines).filter_map(Interface::engine) {
            engine.poll(clock::now());
        }
    }

    /// Yields the processor if a peer or a worker may be waiting for it, and says whether it did.
    pub(crate) fn yield_to_peer(&self, waiter: &Thread, caller: &Caller, now: Instant) -> bool {
        (self.same_host.is_used() || !self.workers.is_empty()) && waiter.try_yielding(caller, now)
    }

    /// Begins a sleep on a worker's `own` interfaces, or else on `engines`.
    pub(crate) fn arm(
        &self,
        sleeper: &'static Thread,
        own: &'static [Interface],
        engines: u64,
        now: Instant,
    ) -> Armed {
        let mut armed = Armed {
            set: smallvec![readable(self.same_host.begin_sleep(sleeper, engines))],
            until: NEVER,
            own,
            engines,
        };
        for interface in own.iter().chain(self.interfaces_in(engines)) {
            let sleep = interface.begin_sleep(sleeper, now);
            armed
                .set
                .push(readable(sleep.and_then(|sleep| sleep.descriptor)));
            armed.until = sleep.map_or(armed.until, |sleep| armed.until.min(sleep.until));
        }
        armed
    }

    /// Ends it. [`Armed::set`] has what happened to each entry.
    pub(crate) fn disarm(&self, sleeper: &'static Thread, armed: &Armed) {
        (self.same_host).end_sleep(sleeper, armed.engines, armed.set[0]);
        let interfaces = armed.own.iter().chain(self.interfaces_in(armed.engines));
        for (interface, ring) in interfaces.zip(&armed.set[1..]) {
            interface.end_sleep(sleeper, ring.revents);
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
