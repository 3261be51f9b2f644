//! A connection's deadlines. The wheel holds only the earliest, and is told only when that moves
//! closer: pushing a deadline back or clearing it is one store.

use xlio_ring::Ring;

use super::Connection;
use crate::env::Env;
use crate::time::NEVER;

#[derive(Clone, Copy)]
pub(super) enum Timer {
    LossProbe,
    /// Retransmission, or with nothing outstanding a window probe.
    Retransmit,
    Ack,
    /// The end of TIME-WAIT, or of an orphan's timeout.
    Expire,
    Reorder,
    Pace,
    Cork,
    Keepalive,
    Starved,
    PathMtu,
}

/// In the order in which they run.
const TIMERS: [Timer; 10] = [
    Timer::Expire,
    Timer::Reorder,
    Timer::LossProbe,
    Timer::Retransmit,
    Timer::Ack,
    Timer::Pace,
    Timer::Cork,
    Timer::Keepalive,
    Timer::Starved,
    Timer::PathMtu,
];

#[repr(C)]
pub(super) struct Timers {
    in_wheel: u64,
    /// Since when the peer has made no progress, while we wait for some.
    pub waiting_since: u64,
    deadlines: [u64; TIMERS.len()],
}

impl Default for Timers {
    fn default() -> Self {
        Self {
            deadlines: [NEVER; TIMERS.len()],
            in_wheel: NEVER,
            waiting_since: 0,
        }
    }
}

impl Timers {
    /// How many of its first bytes header prediction touches.
    pub const HOT: usize = std::mem::offset_of!(Self, deadlines) + 8 * (Timer::Ack as usize + 1);

    #[inline]
    pub fn clear(&mut self, timer: Timer) {
        self.deadlines[timer as usize] = NEVER;
    }

    /// For a deadline that is no earlier than one that is being armed.
    #[inline]
    pub fn set_behind_another(&mut self, timer: Timer, deadline: u64) {
        self.deadlines[timer as usize] = deadline;
    }

    #[inline]
    pub fn deadline(&self, timer: Timer) -> u64 {
        self.deadlines[timer as usize]
    }

    #[inline]
    pub fn is_set(&self, timer: Timer) -> bool {
        self.deadline(timer) != NEVER
    }
}

impl Connection {
    #[inline(always)]
    pub(super) fn arm(&mut self, env: &mut Env<impl Ring>, timer: Timer, deadline: u64) {
        self.timers.deadlines[timer as usize] = deadline;
        if deadline < self.timers.in_wheel {
            self.timers.in_wheel = deadline;
            env.wheel.schedule(self.key.index, deadline);
        }
    }

    /// Runs the timers that are due. The wheel has removed this connection's entry.
    pub fn on_deadline(&mut self, env: &mut Env<impl Ring>) {
        self.clear_prediction();
        // Keeps `arm` away from the wheel until all timers have run.
        self.timers.in_wheel = 0;
        for timer in TIMERS {
            if self.timers.deadlines[timer as usize] > env.now {
                continue;
            }
            self.timers.clear(timer);
            match timer {
                Timer::Expire => self.on_expiry(env),
                Timer::Reorder => self.on_reorder_timeout(env),
                Timer::LossProbe => self.on_probe_timeout(env),
                Timer::Retransmit => self.on_timeout(env),
                Timer::Ack => self.on_ack_timeout(env),
                Timer::Pace => self.schedule(env),
                Timer::Cork => self.on_cork_timeout(env),
                Timer::Keepalive => self.on_keepalive_timeout(env),
                Timer::Starved => self.retry_starved(env),
                Timer::PathMtu => self.set_path_mtu(env, self.link_mtu),
            }
        }
        self.update_prediction();
        let earliest = self.timers.deadlines.into_iter().fold(NEVER, u64::min);
        self.timers.in_wheel = earliest;
        if earliest != NEVER {
            env.wheel
                .schedule(self.key.index, earliest.max(env.now + 1));
        }
    }
}
