//! The housekeeping thread's rounds: rings and timers while the program is elsewhere, changes to
//! the network, final closes, and requests from children.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use xlio_host::{Agent, Change};
use xlio_netstack::{Instant, Stack};
use xlio_ring::{Ring, SteeringUpdates};

use super::Runtime;
use crate::admission::{REVIEW_INTERVAL, REVIEW_PAUSE};
use crate::clock::{self, NEVER};
use crate::interface::Interface;
use crate::wait::{BLIND_SLEEP, readable};
use crate::{Caller, Reason, lock};

/// How often connections are checked for signs that they need the kernel.
const SWEEP: Duration = Duration::from_millis(500);
/// About 300 times what a check costs. Timing the sweep would also count being preempted.
const SWEEP_PER_SOCKET: Duration = Duration::from_micros(500);
/// The longest that the end of a flood of writes waits for a program that has gone elsewhere.
const UNFLUSHED: Duration = Duration::from_micros(500);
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

struct Rounds {
    runtime: &'static Runtime,
    caller: Caller,
    sweep: Instant,
    refresh: Instant,
    /// Of the flows that have left the kernel, against the host's policy.
    review: Instant,
    confirm: Instant,
    /// Of same-host streams.
    examine: Instant,
    confirmations: u32,
    serve: Instant,
    /// Until when a reader is likely to ask again.
    watched: Instant,
}

pub(super) fn run(runtime: &'static Runtime) {
    let _ = rustix::thread::set_name(c"xlio");
    let caller = Caller::enter();
    Agent::work_in_background();
    caller
        .thread()
        .set_alarm(lock(&runtime.housekeeper.alarm).take());
    crate::thread::pin(
        "the housekeeping thread",
        &runtime.options.housekeeping_cpus,
    );
    *lock(&runtime.housekeeper.thread) = Some(caller.thread());
    let now = clock::now();
    let confirm = clock::after(now, runtime.options.neighbour_interval);
    let mut rounds = Rounds {
        runtime,
        caller,
        sweep: clock::after(now, SWEEP),
        refresh: NEVER,
        review: clock::after(now, REVIEW_INTERVAL),
        examine: NEVER,
        confirm,
        confirmations: 0,
        serve: clock::after(now, READER_PAUSE),
        watched: now,
    };
    runtime.set_answering(true);
    while !runtime.is_stopping() {
        rounds.work();
        rounds.sleep();
    }
    runtime.set_answering(false);
    drop(lock(&runtime.housekeeper.chores).take());
    rounds.caller.thread().return_alarm();
}

impl Rounds {
    fn work(&mut self) {
        let runtime = self.runtime;
        let jobs = std::mem::take(&mut *lock(&runtime.jobs));
        for (endpoint, hand_back) in jobs {
            match hand_back {
                Some(reason) => endpoint.lock(&self.caller).hand_back(reason),
                None => endpoint.attend(),
            }
        }
        let chores = lock(&runtime.housekeeper.chores).take();
        chores.into_iter().for_each(SteeringUpdates::run);
        if runtime
            .interfaces
            .iter()
            .filter(|interface| interface.do_chores())
            .count()
            > 0
        {
            // More may be due.
            runtime.kick();
        }
        let now = clock::now();
        let is_proven = |interface: &&Interface| {
            interface.index() != 0
                && interface
                    .engine()
                    .is_some_and(|mut engine| engine.takes_proof())
        };
        if runtime.interfaces.iter().filter(is_proven).count() > 0 {
            self.refresh = now;
        }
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
        let review = lock(&self.runtime.agent).review();
        if !review.refused.is_empty() {
            (self.runtime.adopted().iter()).for_each(|endpoint| endpoint.follow_policy(&review));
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
        let alarm = thread.alarm();
        let monitor = lock(&runtime.housekeeper.monitor)
            .as_ref()
            .map(|monitor| monitor.as_fd().as_raw_fd());
        let recall = lock(&runtime.housekeeper.recall)
            .as_ref()
            .map(|line| line.ours.as_fd().as_raw_fd());
        let hub = runtime.same_host.lock().hub.alarm();
        let mut set = Vec::from([alarm, monitor, recall, hub].map(|fd| readable(fd.unwrap_or(-1))));
        let mut until = self
            .sweep
            .min(self.refresh)
            .min(self.review)
            .min(self.confirm)
            .min(self.serve)
            .min(self.examine);
        for interface in &runtime.interfaces {
            let (fd, due) = self.visit(interface, until);
            set.push(readable(fd.unwrap_or(-1)));
            until = until.min(due);
        }
        let timeout = clock::between(clock::now(), until);
        let _ = self.caller.sleep(
            &mut set,
            Some(if alarm.is_some() {
                timeout
            } else {
                timeout.min(BLIND_SLEEP)
            }),
        );
        thread.bell.take();
        if set[0].revents != 0 {
            thread.silence_alarm();
        }
        if set[1].revents != 0 {
            self.read_changes();
        }
        if set[2].revents != 0 {
            lock(&runtime.housekeeper.recall)
                .iter()
                .for_each(|line| _ = rustix::io::read(&line.ours, &mut [0; 256]));
            runtime
                .adopted()
                .iter()
                .for_each(|endpoint| endpoint.answer_recall());
        }
        if set[3].revents != 0 {
            let mut due = Vec::new();
            runtime
                .same_host
                .lock()
                .hub
                .housekeeping(|endpoint| due.push(endpoint.clone()));
            due.iter().for_each(|endpoint| endpoint.attend_local());
        }
        for (interface, _) in runtime
            .interfaces
            .iter()
            .zip(&set[4..])
            .filter(|(_, ring)| ring.revents & !libc::POLLIN != 0)
        {
            interface
                .engine()
                .iter_mut()
                .for_each(|engine| engine.check_ring());
        }
    }

    /// Serves an engine unless the program does. Says what to watch, and when to come back.
    fn visit(&self, interface: &Interface, latest: Instant) -> (Option<RawFd>, Instant) {
        let now = clock::now();
        let soon = clock::after(now, self.runtime.options.drain_interval);
        let Some(mut engine) = interface.engine() else {
            return (None, NEVER);
        };
        if let Some(reason) = engine.retiring.clone() {
            engine.drain(now);
            engine.next_visit = Instant::default();
            drop(engine);
            let reason = reason.for_now();
            interface
                .owners()
                .iter()
                .for_each(|endpoint| endpoint.try_hand_back(&reason));
            interface.close_if_unused();
            return (None, clock::after(now, SWEEP));
        }
        if interface.worker.is_some() {
            engine.driven = false;
            return (None, NEVER);
        }
        if engine.unflushed.take() == Some(true) {
            engine.unflushed = Some(false);
            engine.next_visit = Instant::default();
            engine.drain(now);
            return (None, clock::after(now, UNFLUSHED));
        }
        // Watching a ring that the program polls would cost every packet a wake-up.
        if std::mem::take(&mut engine.driven) {
            engine.next_visit = Instant::default();
            return (None, soon);
        }
        engine.next_visit = Instant::default();
        engine.drain(now);
        let due = engine.stack.next_deadline().unwrap_or(NEVER).min(latest);
        let (fd, due) = match engine.stack.ring_mut().arm() {
            Some(fd) => (Some(fd), due),
            None if engine.stack.poll(now) > 0 => (None, now),
            None => (None, due.min(clock::after(now, BLIND_SLEEP))),
        };
        engine.settle();
        engine.next_visit = due;
        (fd, due)
    }

    fn read_changes(&mut self) {
        let mut changes = Vec::new();
        lock(&self.runtime.housekeeper.monitor)
            .iter()
            .for_each(|monitor| monitor.drain(|change| changes.push(change)));
        let network = lock(&self.runtime.network);
        let matters = changes.iter().any(|change| match *change {
            Change::Neighbour {
                interface,
                ip,
                address,
                ..
            } => {
                let used = network
                    .as_ref()
                    .and_then(|network| network.neighbours.get(&(interface, ip)));
                used.is_some_and(|&used| Some(used) != address)
            }
            _ => true,
        });
        if matters {
            self.refresh = self.refresh.min(clock::after(clock::now(), REFRESH_PAUSE));
        }
    }

    fn follow_network(&self) {
        let runtime = self.runtime;
        let _ = runtime.network(|network| {
            network.neighbours.clear();
            for interface in &runtime.interfaces {
                let Some(mut engine) = interface.engine() else {
                    continue;
                };
                match network.routes.link(&interface.name.name) {
                    Ok(link)
                        if link.index == engine.link.index
                            && (link.running || engine.outlasts_link_down()) =>
                    {
                        // A ring's buffers are sized by the MTU that it found.
                        if link.mtu > engine.link.mtu {
                            engine.retire(Reason::passing("its interface's MTU grew"));
                        }
                        engine.link = link;
                        engine.stack.ring_mut().maintain();
                    }
                    _ => engine.retire(Reason::passing("its interface went down or away")),
                }
            }
            Ok(())
        });
        runtime
            .on_engines()
            .iter()
            .for_each(|endpoint| endpoint.follow_network());
    }

    /// The kernel no longer sees the traffic, so it would let these entries lapse.
    fn confirm_neighbours(&mut self, now: Instant) {
        let runtime = self.runtime;
        self.confirm = clock::after(now, runtime.options.neighbour_interval);
        self.confirmations += 1;
        if lock(&runtime.network).is_some()
            && self.confirmations.is_multiple_of(CONFIRMATIONS_PER_REFRESH)
        {
            self.refresh = now;
        }
        if let Some(network) = &*lock(&runtime.network) {
            for &(interface, ip) in network.neighbours.keys() {
                lock(&runtime.agent).solicit(&network.routes, interface, ip);
            }
        }
    }

    fn sweep(&mut self, now: Instant) {
        let runtime = self.runtime;
        for mut engine in runtime.interfaces.iter().filter_map(Interface::engine) {
            engine.check_ring();
            engine.stack.ring_mut().maintain();
            if !engine.driven {
                engine.stack.ring_mut().pool_mut().trim();
            }
        }
        let endpoints = runtime.on_engines();
        endpoints.iter().for_each(|endpoint| endpoint.examine());
        runtime.same_host.lock().hub.prune();
        // With very many sockets, keep the sweeps to a small share of one core.
        let pause = SWEEP_PER_SOCKET * endpoints.len() as u32;
        self.sweep = clock::after(now, pause.clamp(SWEEP, SWEEP * 20));
        if is_last_thread(runtime.workers.all.len()) {
            self.caller
                .outside(|| runtime.frontend.last_thread_exited());
        }
    }
}

/// After `pthread_exit` in `main`, a process lives until its last thread ends.
///
/// This opens nothing: the lowest free descriptor is the program's to count on.
fn is_last_thread(workers: usize) -> bool {
    // The directory has a link for each thread, and two more. A dead first thread has no program.
    std::fs::metadata("/proc/self/task")
        .is_ok_and(|tasks| std::os::unix::fs::MetadataExt::nlink(&tasks) == 4 + workers as u64)
        && std::fs::read_link("/proc/self/exe")
            .is_err_and(|error| error.kind() == std::io::ErrorKind::NotFound)
}
