//! The housekeeping thread's rounds: rings and timers while the program is elsewhere, changes to
//! the network and its policy, final closes, and statistics.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use xlio_engine::{POLL_INTERVAL, REVIEW_PAUSE, Sleep};
use xlio_host::clock::{self, NEVER};
use xlio_host::sync::{lock, readable};
use xlio_host::{Agent, Change, Host};
use xlio_netstack::Instant;
use xlio_ring::{Ring, SteeringUpdates};

use super::openers::Openers;
use super::{Runtime, tell};
use crate::Caller;
use crate::interface::{FlushTimer, Interface};
use crate::owner::{IfRefused, Notice};

/// How often flows are held against the policy again. A change takes effect within this time and
/// that of the hand-backs.
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);
/// How often connections are checked for signs that they need the kernel.
const SWEEP: Duration = Duration::from_millis(500);
/// About 300 times what a check costs. Timing the sweep would also count being preempted.
const SWEEP_PER_SOCKET: Duration = Duration::from_micros(500);
/// The longest that the end of a flood of writes waits for a program that has gone elsewhere.
const FLUSH_DELAY: Duration = Duration::from_micros(500);
/// How often same-host streams that were written to are checked for a stall.
const EXAMINE: Duration = Duration::from_millis(40);
/// Changes come in bursts, and each one means looking up every socket's route.
const REFRESH_PAUSE: Duration = Duration::from_millis(20);
/// Next hops that nobody uses any more are forgotten after this many confirmations.
const CONFIRMATIONS_PER_REFRESH: u32 = 6;
/// How often to look for a reader's request: at first, and for a while after one.
const READER_PAUSE: Duration = Duration::from_millis(500);
const WATCHED_PAUSE: Duration = Duration::from_millis(25);
const WATCHED_FOR: Duration = Duration::from_secs(3);

/// When each of the periodic jobs is next due.
struct Rounds {
    runtime: &'static Runtime,
    caller: Caller,
    sweep: Instant,
    last_sweep: Instant,
    refresh: Instant,
    /// Of the flows that have left the kernel, against the host's policy.
    review: Instant,
    /// When the review that is unfinished began.
    review_start: Option<Instant>,
    confirm: Instant,
    /// Of same-host streams.
    examine: Instant,
    confirmations: u32,
    serve: Instant,
    /// Until when a reader is likely to ask again.
    watched: Instant,
}

impl Runtime {
    pub(super) fn run_housekeeping(&'static self) {
        let caller = Caller::enter();
        Agent::work_in_background();
        self.context
            .housekeeper
            .start("xlio", &self.options().housekeeping_cpus);
        let now = clock::now();
        let mut rounds = Rounds {
            runtime: self,
            caller,
            sweep: clock::after(now, SWEEP),
            last_sweep: now,
            refresh: NEVER,
            review: clock::after(now, REVIEW_INTERVAL),
            review_start: None,
            examine: NEVER,
            confirm: clock::after(now, self.options().neighbour_interval),
            confirmations: 0,
            serve: clock::after(now, READER_PAUSE),
            watched: now,
        };
        self.set_answering(true);
        let mut openers = Openers::default();
        while !self.is_stopping() {
            if self.context.is_keeper_wanted() {
                openers.prepare_socket(self, &rounds.caller);
                self.context.settle_keeper();
            }
            openers.tend(self, &rounds.caller);
            rounds.work();
            rounds.sleep();
        }
        openers.stop(self, &rounds.caller);
        self.set_answering(false);
        drop(lock(&self.threads.steering_updates).take());
        rounds.caller.thread().return_alarm();
    }
}

impl Rounds {
    fn work(&mut self) {
        let runtime = self.runtime;
        for mut engine in runtime.interfaces.iter().filter_map(Interface::engine) {
            if engine.is_paused(clock::now()) {
                self.review = Instant::default();
            }
        }
        let deferred = std::mem::take(&mut *lock(&runtime.context.deferred));
        for (owner, notice) in deferred {
            owner.handle(&notice);
        }
        let updates = lock(&runtime.threads.steering_updates).take();
        updates.into_iter().for_each(SteeringUpdates::run);
        for interface in &runtime.interfaces {
            if interface.run_steering_updates() {
                // More may be due.
                runtime.wake_housekeeping();
            }
            if interface
                .engine()
                .is_some_and(|mut engine| engine.take_udp_retry())
            {
                self.refresh = Instant::default();
            }
        }
        let now = clock::now();
        if now >= self.confirm {
            self.confirm_neighbours(now);
        }
        if now >= self.refresh {
            self.refresh = NEVER;
            self.follow_network();
            self.review = now;
        }
        if now >= self.review {
            self.review(now);
        }
        if now >= self.sweep {
            self.sweep(now);
        }
        if now >= self.serve {
            self.serve_reader(now);
        }
        if now >= self.examine {
            self.examine = NEVER;
            runtime.same_host.examine();
        }
        if self.examine == NEVER && runtime.same_host.needs_examining() {
            let end = clock::now();
            self.examine = clock::after(end, EXAMINE.max(clock::between(now, end) * 20).min(SWEEP));
        }
    }

    fn review(&mut self, now: Instant) {
        self.runtime.same_host.follow_daemon();
        let review = self.runtime.host().review();
        if !review.refused.is_empty() {
            tell(self.runtime.adopted(), &Notice::Review(&review));
        }
        let start = *self.review_start.get_or_insert(now);
        if !review.is_unfinished {
            self.review_start = None;
            for interface in &self.runtime.interfaces {
                if let Some(mut engine) = interface.engine()
                    && engine.is_paused(clock::now())
                {
                    engine.end_pause(start);
                    engine.drain();
                }
            }
        }
        self.review = match review.is_unfinished {
            true => clock::after(clock::now(), REVIEW_PAUSE),
            false => clock::after(now, REVIEW_INTERVAL),
        };
    }

    fn serve_reader(&mut self, now: Instant) {
        if self.runtime.serve_reader() {
            self.watched = clock::after(now, WATCHED_FOR);
        }
        let pause = if now < self.watched {
            WATCHED_PAUSE
        } else {
            READER_PAUSE
        };
        // However fast a reader asks, answers take a small share of one core.
        let end = clock::now();
        self.serve = clock::after(now, pause.max(clock::between(now, end) * 4));
    }

    fn sleep(&mut self) {
        let (runtime, thread) = (self.runtime, self.caller.thread());
        let frontend = runtime.context.frontend.housekeeping(&self.caller);
        let alarm = thread.alarm();
        let monitor = lock(&runtime.threads.monitor)
            .as_ref()
            .map(|it| it.as_fd().as_raw_fd());
        let same_host = runtime.same_host.lock().streams.housekeeping_fd();
        let keeper = runtime.host().agent().review_requests();
        let mut set = Vec::from([alarm, monitor, frontend, same_host, keeper].map(readable));
        let timers = [
            self.refresh,
            self.review,
            self.confirm,
            self.serve,
            self.examine,
        ];
        let mut until = timers.into_iter().fold(self.sweep, Instant::min);
        for interface in &runtime.interfaces {
            let sleep = self.visit(interface, until);
            set.push(readable(sleep.descriptor));
            until = until.min(sleep.until);
        }
        let longest = if alarm.is_some() {
            Duration::MAX
        } else {
            POLL_INTERVAL
        };
        let timeout = clock::between(clock::now(), until).min(longest);
        let _ = self.caller.sleep(&mut set, Some(timeout));
        thread.wake_state.take();

        let [alarm, monitor, _, same_host, keeper, rings @ ..] = &set[..] else {
            return;
        };
        if alarm.revents != 0 {
            thread.silence_alarm();
        }
        if keeper.revents != 0 {
            self.review = Instant::default();
        }
        if monitor.revents != 0 {
            self.read_changes();
        }
        if same_host.revents != 0 {
            runtime.same_host.deliver_kernel_events();
        }
        for (interface, ring) in runtime.interfaces.iter().zip(rings) {
            if ring.revents & !libc::POLLIN != 0 {
                interface.engine().map(|mut engine| engine.check_ring());
            }
        }
    }

    /// Serves an engine unless the program does. Says what to watch, and when to come back.
    fn visit(&self, interface: &Interface, latest: Instant) -> Sleep {
        let now = clock::now();
        let after = |delay| Sleep {
            descriptor: None,
            until: clock::after(now, delay),
        };
        let Some(mut engine) = interface.engine() else {
            return after(Duration::MAX);
        };
        let retirement = engine.retirement().cloned();
        if interface.worker.is_some() && retirement.is_none() {
            engine.was_polled = false;
            return after(Duration::MAX);
        }
        engine.next_visit = Instant::default();
        if let Some(reason) = retirement {
            engine.drain();
            drop(engine);
            tell(
                interface.owners(),
                &Notice::HandBack(reason.into_transient(), IfRefused::Stay),
            );
            interface.close_if_unused();
            return after(SWEEP);
        }
        if engine.flush == FlushTimer::Pending {
            engine.flush = FlushTimer::Idle;
            engine.drain();
            return after(FLUSH_DELAY);
        }
        engine.flush = FlushTimer::Off;
        // Watching a ring that the program polls would cost every packet a wake-up.
        if std::mem::take(&mut engine.was_polled) {
            return after(self.runtime.options().drain_interval);
        }
        engine.drain();
        let sleep = engine.arm(now);
        engine.dispatch_events();
        engine.next_visit = sleep.until.min(latest);
        sleep
    }

    fn read_changes(&mut self) {
        let mut changes = Vec::new();
        if let Some(monitor) = &*lock(&self.runtime.threads.monitor) {
            monitor.drain(|change| changes.push(change));
        }
        let mut engines = self.runtime.interfaces.iter().filter_map(Interface::engine);
        if changes.contains(&Change::Routing)
            || engines.any(|engine| changes.iter().any(|change| engine.is_affected_by(change)))
        {
            self.refresh = self.refresh.min(clock::after(clock::now(), REFRESH_PAUSE));
        }
    }

    fn follow_network(&self) {
        for interface in &self.runtime.interfaces {
            if let Some(mut engine) = interface.engine() {
                engine.forget_neighbours();
                engine.follow_link(&interface.name.name);
            }
        }
        tell(self.runtime.on_engines(), &Notice::NetworkChanged);
    }

    /// The kernel no longer sees the traffic, so it would let these entries lapse.
    fn confirm_neighbours(&mut self, now: Instant) {
        let runtime = self.runtime;
        self.confirm = clock::after(now, runtime.options().neighbour_interval);
        self.confirmations += 1;
        if self.confirmations.is_multiple_of(CONFIRMATIONS_PER_REFRESH) {
            self.refresh = now;
        }
        for interface in &runtime.interfaces {
            let next_hops = interface
                .engine()
                .map(|engine| Vec::from_iter(engine.neighbours()));
            for (ip, _) in next_hops.unwrap_or_default() {
                runtime.host().solicit(interface.index(), ip);
            }
        }
    }

    fn sweep(&mut self, now: Instant) {
        let runtime = self.runtime;
        for mut engine in runtime.interfaces.iter().filter_map(Interface::engine) {
            engine.maintain();
            if !engine.was_polled {
                engine.ring_mut().pool_mut().trim();
            }
        }
        (runtime.interfaces.iter()).for_each(|interface| interface.close_if_idle(now));
        let owners = runtime.on_engines();
        // With very many sockets, keep the sweeps to a small share of one core.
        let pause = SWEEP_PER_SOCKET * owners.len() as u32;
        self.sweep = clock::after(now, pause.clamp(SWEEP, SWEEP * 20));
        tell(owners, &Notice::Check);
        (runtime.context).end_announcement(runtime.interfaces.iter().any(Interface::has_ring), now);
        runtime.context.first_adoption.release_admission();
        runtime.place_threads(clock::between(
            std::mem::replace(&mut self.last_sweep, now),
            now,
        ));
        runtime.same_host.lock().streams.prune();
        runtime.trim_board();
    }
}
