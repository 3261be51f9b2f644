//! Times how long the sender had data, and what held it up, for `TCP_INFO`.
//!
//! Each duration is kept as one number: starting subtracts the time, and stopping adds it.

use std::time::Duration;

use super::Connection;
use crate::time::MILLISECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Limit {
    PeerWindow,
    SendBuffer,
}

#[derive(Default)]
pub(super) struct Chrono {
    /// Runs while the send queue is not empty.
    busy: u64,
    /// In ticks of a millisecond, like Linux's.
    limited: [u32; 2],
}

impl Chrono {
    #[inline(always)]
    pub fn start(&mut self, now: u64) {
        self.busy = self.busy.wrapping_sub(now);
    }

    #[inline(always)]
    pub fn stop(&mut self, now: u64) {
        self.busy = self.busy.wrapping_add(now);
    }
}

fn ticks(now: u64) -> u32 {
    (now / MILLISECOND) as u32
}

impl Connection {
    /// After sending all that could be sent: notes why it was not more.
    #[inline(always)]
    pub(super) fn note_limit(&mut self, now: u64) {
        let limit = match self.snd.unsent() {
            0 if self.snd.wants_room && !self.snd.queue.is_empty() => Some(Limit::SendBuffer),
            unsent if self.usable_window() < unsent.min(self.snd.mss) => Some(Limit::PeerWindow),
            _ => None,
        };
        self.set_limit(
            limit.filter(|_| self.in_flight() < self.congestion.window()),
            now,
        );
    }

    #[inline(always)]
    pub(super) fn set_limit(&mut self, limit: Option<Limit>, now: u64) {
        if limit == self.snd.limit {
            return;
        }
        self.clear_prediction();
        if let Some(old) = std::mem::replace(&mut self.snd.limit, limit) {
            let watch = &mut self.chrono.limited[old as usize];
            *watch = watch.wrapping_add(ticks(now));
        }
        if let Some(new) = limit {
            let watch = &mut self.chrono.limited[new as usize];
            *watch = watch.wrapping_sub(ticks(now));
        }
    }

    /// The send queue has become empty.
    #[inline(always)]
    pub(super) fn on_drained(&mut self, now: u64) {
        self.chrono.stop(now);
        self.set_limit(None, now);
    }

    #[inline]
    pub(super) fn busy_time(&self, now: u64) -> Duration {
        let running = if self.snd.queue.is_empty() { 0 } else { now };
        Duration::from_nanos(self.chrono.busy.wrapping_add(running))
    }

    #[inline]
    pub(super) fn limited_time(&self, limit: Limit, now: u64) -> Duration {
        let running = if self.snd.limit == Some(limit) {
            ticks(now)
        } else {
            0
        };
        let ticks = self.chrono.limited[limit as usize].wrapping_add(running);
        Duration::from_millis(ticks.into()).min(self.busy_time(now))
    }
}
