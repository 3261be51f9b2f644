//! A group's periodic work, which its polls do a little at a time: following the host's policy,
//! routes and neighbours, and the health of its rings.

use std::time::Duration;

use xlio_engine::REVIEW_PAUSE;
use xlio_host::{Monitor, clock};
use xlio_netstack::Instant;
use xlio_ring::Ring;

use crate::entry::{self, State};
use crate::{Errno, Group, SocketId};

const TICK: Duration = Duration::from_millis(250);
/// How often routes and next hops are looked up without a change, which also has the kernel confirm them.
const REFRESH: Duration = Duration::from_secs(10);
/// Sockets in one step of a refresh, each of which costs a few system calls.
const BATCH: usize = 16;

pub(crate) struct Timers {
    /// The earliest of the others.
    pub(crate) due: Instant,
    pub(crate) tick: Instant,
    /// When flows are next held against the host's policy.
    review: Instant,
    refresh: Instant,
    /// The slot that a refresh has reached, while one is under way.
    cursor: Option<usize>,
    monitor: Monitor,
}

impl Timers {
    pub(crate) fn new() -> std::io::Result<Self> {
        let now = clock::now();
        Ok(Self {
            due: now,
            tick: now,
            review: now,
            refresh: clock::after(now, REFRESH),
            cursor: None,
            monitor: Monitor::open()?,
        })
    }
}

impl Group {
    /// Begins a call that may transmit. The policy may have changed while the group was not polled.
    #[inline]
    pub(crate) fn read_clock(&mut self) {
        self.now = clock::now();
        if self.now >= self.timers.review {
            self.review();
        }
    }

    /// The same for a call that has no other need of the time.
    #[inline]
    pub(crate) fn review_if_due(&mut self) {
        if clock::coarse() >= self.timers.review {
            self.read_clock();
        }
    }

    #[cold]
    fn review(&mut self) {
        let mut is_unfinished = self.follow_policy();
        if clock::between(self.timers.review, self.now) > TICK {
            // Any verdict may be stale. The first pass may have begun before the pause.
            while is_unfinished && self.follow_policy() {}
            while self.follow_policy() {}
            is_unfinished = false;
        }
        self.now = clock::now();
        self.timers.review = match is_unfinished {
            true => clock::after(self.now, REVIEW_PAUSE),
            // An idle group wakes once for both.
            false if self.timers.tick > self.now => self.timers.tick,
            false => clock::after(self.now, TICK),
        };
        self.timers.due = self.timers.due.min(self.timers.review);
    }

    pub(crate) fn tick_at_next_poll(&mut self) {
        (self.timers.tick, self.timers.due) = (self.now, self.now);
    }

    #[cold]
    pub(crate) fn run_timers(&mut self) {
        if self.now >= self.timers.tick {
            self.timers.tick = clock::after(self.now, TICK);
            self.tick();
        }
        if let Some(first) = self.timers.cursor {
            let end = (first + BATCH).min(self.sockets.capacity());
            for index in first..end {
                if let Some(entry) = self.sockets.get(index) {
                    self.follow_network(entry.id);
                }
            }
            self.timers.cursor = Some(end).filter(|&end| end < self.sockets.capacity());
        }
        self.timers.due = match self.timers.cursor {
            Some(_) => clock::after(self.now, REVIEW_PAUSE),
            None => self.timers.review.min(self.timers.tick),
        };
    }

    fn tick(&mut self) {
        let (timers, mut has_changed) = (&mut self.timers, false);
        timers.monitor.drain(|change| {
            has_changed |= change == xlio_host::Change::Routing
                || self
                    .ports
                    .iter()
                    .any(|port| port.engine.is_affected_by(&change));
        });
        if has_changed {
            timers.refresh = self.now;
        }
        let refreshes = self.now >= timers.refresh && timers.cursor.is_none();
        if refreshes {
            (timers.refresh, timers.cursor) = (clock::after(self.now, REFRESH), Some(0));
        }
        for index in 0..self.ports.len() {
            let port = &mut self.ports[index];
            port.forget_freed_regions();
            if has_changed || refreshes {
                port.engine.forget_neighbours();
                port.engine.follow_link(&port.interface.name);
            }
            // The caller may have registered the pages that it has heard of with a device.
            if refreshes && port.announced == 0 {
                port.engine.ring_mut().pool_mut().trim();
            }
            // Connections wait for a link that is down, as the kernel's do.
            if let Some(error) = (!port.failed).then(|| port.engine.maintain()).flatten()
                && error.raw_os_error() != Some(libc::ENETDOWN)
            {
                tracing::warn!("{}: a group's ring failed: {error}", port.interface.name);
                self.abandon_port(index);
            }
        }
        self.tend_unused_ring();
        self.retry_adoptions();
        self.publish();
        let sockets = &mut self.sockets;
        for list in [&mut self.dirty, &mut self.throttled] {
            list.retain(|&socket| entry::find(sockets, socket).is_ok());
        }
    }

    /// Fails the connections on a ring that no longer works. Listeners get a new one at the next refresh.
    fn abandon_port(&mut self, index: usize) {
        let (port, mut lost) = (&mut self.ports[index], Vec::new());
        (port.failed, self.timers.refresh) = (true, self.now);
        for (_, entry) in &mut self.sockets {
            match &mut entry.state {
                State::Connected(connection) if connection.port == index => lost.push(entry.id),
                State::Listening(bindings) => (bindings
                    .extract_if(.., |binding| binding.port == index))
                .for_each(|binding| port.engine.unlisten(binding.listener)),
                _ => {}
            }
        }
        (lost.into_iter()).for_each(|socket| self.fail(socket, Errno::CONNABORTED));
    }

    /// Follows a connection's route and next hop, and a listener's addresses.
    pub(crate) fn follow_network(&mut self, socket: SocketId) {
        match self.sockets[socket.index as usize].state {
            // A route that has moved to another interface is for the next review to refuse.
            State::Connected(connection) => {
                drop(self.ports[connection.port].engine.reroute(connection.id))
            }
            State::Listening(_) => drop(self.rebind(socket)),
            _ => {}
        }
    }
}
