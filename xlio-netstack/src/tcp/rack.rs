//! Finds losses by time: data is lost once later data has arrived (RFC 8985 section 6).

use xlio_ring::Ring;

use super::Connection;
use super::recovery::Phase;
use super::timers::Timer;
use crate::env::Env;
use crate::sack::scoreboard::Sent;
use crate::wire::Seq;

/// Recoveries that a widened reordering window outlasts.
const PERSIST: u8 = 16;

#[derive(Default)]
pub(super) struct Rack {
    /// When the most recently sent of the delivered data left, and where it ends.
    sent_at: u64,
    end: Seq,
    /// The round trip of the last delivery, or 0.
    rtt: u64,
    pub reordering_seen: bool,
    /// The most segments by which one was overtaken. It is only reported.
    pub extent: u8,
    /// Quarters of the minimum round trip that D-SACKs have added to the reordering window.
    widened: u8,
    persist: u8,
    /// The window widens once a round trip.
    widened_until: Option<Seq>,
}

impl Rack {
    /// Steps 2 and 3. `highest_sacked` is from before this acknowledgment.
    pub fn on_delivered(
        &mut self,
        record: &Sent,
        now: u64,
        min_rtt: u64,
        highest_sacked: Option<Seq>,
        mss: u32,
    ) {
        let rtt = now - record.at;
        if record.repeated && rtt < min_rtt {
            return;
        }
        if let Some(highest) =
            highest_sacked.filter(|&highest| !record.repeated && record.end < highest)
        {
            let segments = (highest - record.start).div_ceil(mss).min(u8::MAX.into());
            (self.reordering_seen, self.extent) = (true, self.extent.max(segments as u8));
        }
        if !self.is_after(record) {
            (self.sent_at, self.end) = (record.at, record.end);
        }
        // A segment that arrived out of order shows how long others may take too.
        self.rtt = rtt.max(1);
    }

    /// Step 4.
    pub fn on_duplicate(&mut self, una: Seq, nxt: Seq) {
        self.reordering_seen = true;
        if self
            .widened_until
            .is_none_or(|until| !(until - 1).within(una, nxt))
        {
            self.widened_until = Some(nxt);
            (self.widened, self.persist) = (self.widened.saturating_add(1), PERSIST);
        }
    }

    pub fn on_recovered(&mut self) {
        self.persist = self.persist.saturating_sub(1);
        if self.persist == 0 {
            self.widened = 0;
        }
    }

    /// Whether delivered data left after `record`.
    fn is_after(&self, record: &Sent) -> bool {
        self.sent_at > record.at
            || (self.sent_at == record.at && self.rtt != 0 && self.end > record.end)
    }
}

impl Connection {
    /// Step 5.
    pub(super) fn detect_losses(&mut self, env: &mut Env<impl Ring>) {
        let rack = &self.rack;
        let recovering = matches!(self.recovery.phase, Phase::Recovery | Phase::Loss);
        let window = if !rack.reordering_seen
            && (recovering || self.scoreboard.sacked >= 3 * self.snd.mss)
        {
            0
        } else {
            (self.rtt.min / 4 * (u64::from(rack.widened) + 1)).min(self.rtt.smoothed)
        };
        let (now, mut wait_until) = (env.now, None);
        self.scoreboard.mark_lost(&mut env.sent, |record| {
            if !rack.is_after(record) {
                // First transmissions are in time order, so nothing further on is older.
                return record.repeated.then_some(false);
            }
            let deadline = record.at + rack.rtt - 1 + window;
            if deadline > now {
                wait_until = wait_until.max(Some(deadline));
            }
            Some(deadline <= now)
        });
        match wait_until {
            Some(deadline) => self.arm(env, Timer::Reorder, deadline),
            None => self.timers.clear(Timer::Reorder),
        }
    }

    pub(super) fn on_reorder_timeout(&mut self, env: &mut Env<impl Ring>) {
        self.detect_losses(env);
        self.respond_to_losses(env);
        if self.recovery.phase == Phase::Recovery {
            self.reduce_proportionally(0, false);
        }
        self.schedule(env);
    }
}
