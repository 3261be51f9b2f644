//! When to acknowledge (RFC 9293 section 3.8.6.3, RFC 5681 section 4.2).
//!
//! In request-reply traffic the acknowledgment waits for the reply. Otherwise it leaves when the program has
//! read everything, because the sender's Nagle may be waiting for it, and at once while the sender
//! is starting.

use xlio_ring::Ring;

use super::Connection;
use super::ack_coalescing::MAX_HELD_SEGMENTS;
use super::timers::Timer;
use crate::env::Env;
use crate::time::MILLISECOND;

pub(super) const DELAY: u64 = 40 * MILLISECOND;
/// Linux counts its congestion window in packets, and starts with ten.
const MAX_UNACKED_SEGMENTS: u8 = 8;
/// Arrivals that are acknowledged without delay after a loss, while the peer's window is small.
const QUICK_ACKS: u8 = 8;

/// As in Linux, so that a slow reader does not hold up the peer's slow start.
pub(super) const OPENING_ARRIVALS: u8 = 16;

#[derive(Default)]
pub(super) struct DelayedAck {
    /// The next flush sends an acknowledgment, or during the handshake a SYN.
    pub due: bool,
    /// The next flush sends a window or keepalive probe.
    pub probe_due: bool,
    /// The program answers what it receives.
    dialogue: bool,
    hurried: u8,
    /// How many of the opening arrivals are still to come.
    pub opening: u8,
    unacked_segments: u8,
}

impl DelayedAck {
    /// Whether a small segment that comes alone may wait for its acknowledgment.
    pub fn is_predictable(&self) -> bool {
        self.hurried == 0 && !self.probe_due && (self.dialogue || self.opening == 0)
    }

    /// Whether every arrival has been acknowledged.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.unacked_segments == 0
    }

    /// Notes the first arrival since then.
    #[inline(always)]
    pub fn count_message(&mut self) {
        self.unacked_segments = 1;
        if self.opening > 0 {
            self.opening -= 1;
        }
    }

    pub fn hurry(&mut self) {
        self.hurried = QUICK_ACKS;
    }
}

impl Connection {
    /// Data has arrived in order.
    #[inline(always)]
    pub(super) fn schedule_ack(&mut self, env: &mut Env<impl Ring>, segments: u32) {
        self.acks.unacked_segments = self
            .acks
            .unacked_segments
            .saturating_add(segments.min(255) as u8);
        let opening = self.acks.opening > 0;
        self.acks.opening -= u8::from(opening);
        if self.acks.hurried > 0
            || (opening && !self.acks.dialogue)
            || self.options.quickack
            || self.open_window() < self.snd.mss
        {
            self.acks.hurried = self.acks.hurried.saturating_sub(1);
            self.ack_soon(env);
        } else if self.rcv.nxt - self.window.acked > self.snd.mss
            || self.acks.unacked_segments >= MAX_UNACKED_SEGMENTS
        {
            self.ack_unless_flooded(env);
        } else if !self.timers.is_set(Timer::Ack) {
            self.delay_ack(env);
        }
    }

    #[inline]
    pub(super) fn delay_ack(&mut self, env: &mut Env<impl Ring>) {
        self.arm(env, Timer::Ack, env.now + DELAY);
    }

    /// Acknowledges at the next flush, so once for a whole batch.
    #[inline]
    pub(super) fn ack_soon(&mut self, env: &mut Env<impl Ring>) {
        self.acks.due = true;
        self.schedule(env);
    }

    fn ack_unless_flooded(&mut self, env: &mut Env<impl Ring>) {
        let may_hold = env.coalesces_acks
            && !(self.acks.dialogue || self.acks.due)
            && self.rcv.nxt - self.window.acked < MAX_HELD_SEGMENTS * self.snd.mss;
        match may_hold.then(|| self.coalescing.hold(env.now)).flatten() {
            Some(deadline) => self.arm(env, Timer::Ack, deadline),
            None => self.ack_soon(env),
        }
    }

    /// Acknowledges this very segment, because the peer counts such acknowledgments.
    pub(super) fn ack_at_once(&mut self, env: &mut Env<impl Ring>) {
        if self.send_ack(env).is_err() {
            self.ack_soon(env);
        }
    }

    #[inline(always)]
    pub(super) fn ack_after_read(&mut self, env: &mut Env<impl Ring>) {
        if !self.acks.dialogue && self.rcv.queue.is_empty() && self.timers.is_set(Timer::Ack) {
            self.ack_unless_flooded(env);
        }
    }

    pub(super) fn on_ack_timeout(&mut self, env: &mut Env<impl Ring>) {
        self.acks.dialogue = false;
        self.coalescing.on_timeout();
        self.ack_soon(env);
    }

    /// New data has left.
    #[inline(always)]
    pub(super) fn note_reply(&mut self, now: u64) {
        // Before the first arrival there is nothing to reply to.
        if !self.acks.dialogue {
            self.acks.dialogue =
                now - self.rcv.last_data < DELAY && self.acks.opening < OPENING_ARRIVALS;
        }
    }

    /// A segment has left with the current acknowledgment number.
    #[inline(always)]
    pub(super) fn on_ack_sent(&mut self) {
        (self.acks.due, self.acks.unacked_segments) = (false, 0);
        self.timers.clear(Timer::Ack);
    }
}
