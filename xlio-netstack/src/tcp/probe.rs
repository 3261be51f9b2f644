//! Tail loss probes (RFC 8985 section 7).
//!
//! Unlike the RFC, this also probes during recovery. With TSO and one acknowledgment for a batch, a
//! single frame is often all that is in flight there, and losing it would cost a timeout.

use xlio_ring::Ring;

use super::Connection;
use super::recovery::Phase;
use super::rtt::MIN_RTO;
use super::timers::Timer;
use crate::env::{Env, RingFull};
use crate::sack::scoreboard::SackState;
use crate::time::MILLISECOND;
use crate::wire::Seq;

const MARGIN: u64 = 2 * MILLISECOND;
/// Outlasts the 40 ms for which Linux and this stack delay the acknowledgment of a lone segment.
/// On a longer path Linux may take a round trip.
const DELAYED_ACK_MARGIN: u64 = 50 * MILLISECOND;

#[derive(Default)]
pub(super) struct LossProbe {
    /// The timer has fired, and the probe has yet to leave.
    pub due: bool,
    /// The acknowledgment that answers the probe, while there is one.
    pub end: Option<Seq>,
    retransmitted: bool,
}

impl Connection {
    /// Section 7.2.
    #[inline(always)]
    pub(super) fn arm_loss_probe(&mut self, env: &mut Env<impl Ring>) {
        if self.sack && self.rtt.smoothed != 0 && self.probe.end.is_none() && self.retries == 0 {
            // A receiver with a gap does not delay.
            let margin = if self.snd.outstanding() > self.snd.mss || self.scoreboard.sacked > 0 {
                MARGIN
            } else {
                DELAYED_ACK_MARGIN.max(self.rtt.smoothed)
            };
            let deadline = (env.now + 2 * self.rtt.smoothed + margin)
                .min(self.timers.deadline(Timer::Retransmit));
            self.arm(env, Timer::LossProbe, deadline);
        } else {
            self.timers.clear(Timer::LossProbe);
        }
    }

    /// `start_waiting` and `arm_loss_probe` for a lone message on a predictable connection.
    #[inline(always)]
    pub(super) fn await_message(&mut self, env: &mut Env<impl Ring>, now: u64) {
        let (smoothed, variation) = (self.rtt.smoothed, self.rtt.variation);
        // On a short path each timeout is at its floor, and the probe's is the earlier.
        let is_short = smoothed <= DELAYED_ACK_MARGIN && variation <= MIN_RTO / 4;
        if !(is_short && self.sack) || self.prediction.has_user_timeout {
            return self.await_any_message(env);
        }
        self.timers.waiting_since = now;
        // The wheel needs to hear only of the earlier one.
        (self.timers).set_behind_another(Timer::Retransmit, now + smoothed + MIN_RTO);
        self.arm(
            env,
            Timer::LossProbe,
            now + 2 * smoothed + DELAYED_ACK_MARGIN,
        );
    }

    #[inline(never)]
    fn await_any_message(&mut self, env: &mut Env<impl Ring>) {
        self.start_waiting(env);
        self.arm_loss_probe(env);
    }

    pub(super) fn on_probe_timeout(&mut self, env: &mut Env<impl Ring>) {
        if self.snd.outstanding() > 0 {
            self.probe.due = true;
            self.arm_retransmit(env);
            self.schedule(env);
        }
    }

    /// Section 7.3: new data if the peer has room, or else the last segment again.
    #[cold]
    pub(super) fn send_loss_probe(&mut self, env: &mut Env<impl Ring>) -> Result<(), RingFull> {
        if self.recovery.phase > Phase::Reduced {
            self.probe_in_recovery(env)?;
        } else if let Some(last) = self.scoreboard.last(&env.sent) {
            let len = self.snd.unsent().min(self.snd.mss);
            let fresh = len > 0 && len <= self.usable_window();
            if fresh {
                self.send_fresh(env, len, false)?;
            } else {
                let len = last.len().min(self.snd.mss + u32::from(self.snd.fin_sent));
                self.resend(env, last.end - len, last.end)?;
            }
            self.on_probe_sent(env, self.snd.nxt, !fresh);
        }
        self.probe.due = false;
        Ok(())
    }

    /// Repeats the first segment. The window has been reduced already, so its acknowledgment
    /// calls for no further response.
    fn probe_in_recovery(&mut self, env: &mut Env<impl Ring>) -> Result<(), RingFull> {
        if let Some(first) = self
            .scoreboard
            .first(&env.sent)
            .filter(|first| first.state != SackState::Sacked)
        {
            self.resend(
                env,
                first.start,
                first.start + first.len().min(self.snd.mss),
            )?;
            self.on_probe_sent(env, first.start + 1, false);
        }
        Ok(())
    }

    fn on_probe_sent(&mut self, env: &mut Env<impl Ring>, end: Seq, retransmitted: bool) {
        env.counters.tcp_loss_probes += 1;
        (self.probe.end, self.probe.retransmitted) = (Some(end), retransmitted);
        self.timers.clear(Timer::LossProbe);
    }

    /// Section 7.4: a probe that repaired a loss calls for a congestion response.
    pub(super) fn settle_loss_probe(&mut self, duplicate_reported: bool, repeated_ack: bool) {
        let Some(end) = self.probe.end.filter(|&end| self.snd.una >= end) else {
            return;
        };
        if self.probe.retransmitted && !duplicate_reported {
            if self.snd.una > end && self.recovery.phase == Phase::Open {
                self.reduce_threshold();
                self.congestion.cwnd = self.congestion.ssthresh;
            } else if self.snd.una == end && !repeated_ack {
                return;
            }
        }
        self.probe.end = None;
    }
}
