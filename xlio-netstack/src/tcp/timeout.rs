//! The retransmission timer (RFC 6298 section 5), zero-window probes (RFC 9293 section 3.8.6.1)
//! and giving up (section 3.8.3).

use xlio_ring::Ring;

use super::Connection;
use super::recovery::Phase;
use super::timers::Timer;
use crate::TcpError;
use crate::env::Env;
use crate::sack::scoreboard::SackState;
use crate::time::NEVER;

/// Linux's `tcp_retries2`: about 15 minutes on a fast path.
const MAX_RETRIES: u8 = 15;

impl Connection {
    #[inline(always)]
    pub(super) fn arm_retransmit(&mut self, env: &mut Env<impl Ring>) {
        let deadline = (env.now + self.rtt.rto()).min(self.user_deadline());
        self.arm(env, Timer::Retransmit, deadline);
    }

    /// Begins to wait for the peer: for an acknowledgment, or for its window to open.
    #[inline(always)]
    pub(super) fn start_waiting(&mut self, env: &mut Env<impl Ring>) {
        (self.timers.waiting_since, self.retries) = (env.now, 0);
        self.arm_retransmit(env);
    }

    #[inline]
    fn user_deadline(&self) -> u64 {
        self.options
            .user_timeout
            .map_or(NEVER, |timeout| self.timers.waiting_since + timeout.get())
    }

    pub(super) fn give_up(&mut self, env: &mut Env<impl Ring>) {
        self.terminate(env, Some(self.soft_error.unwrap_or(TcpError::TimedOut)));
    }

    pub(super) fn on_timeout(&mut self, env: &mut Env<impl Ring>) {
        if self.snd.outstanding() == 0 && !(self.snd.has_unsent() && self.snd.wnd == 0) {
            return;
        }
        let limit = if self.is_opening() {
            self.handshake_retries()
        } else {
            MAX_RETRIES
        };
        let exhausted = self.options.user_timeout.is_none() && self.retries >= limit;
        if exhausted || env.now >= self.user_deadline() {
            return self.give_up(env);
        }
        if self.is_opening() {
            self.acks.due = true;
        } else if self.snd.outstanding() == 0 {
            self.acks.probe_due = true;
        } else {
            self.presume_all_lost(env);
        }
        self.retries = self.retries.saturating_add(1);
        self.rtt.back_off();
        self.arm_retransmit(env);
        self.schedule(env);
    }

    /// RFC 5681 section 3.1.
    fn presume_all_lost(&mut self, env: &mut Env<impl Ring>) {
        env.counters.tcp_timeouts += 1;
        if self.recovery.phase == Phase::Open {
            self.prepare_undo();
        }
        if self.recovery.phase == Phase::Open
            || (self.recovery.phase == Phase::Loss && self.retries == 0)
        {
            self.reduce_threshold();
        }
        // RFC 2018 section 8: the receiver may have thrown away what it had SACKed.
        let reneged = self
            .scoreboard
            .first(&env.sent)
            .is_some_and(|first| first.state == SackState::Sacked);
        if reneged {
            self.scoreboard
                .replace(&mut env.sent, SackState::Sacked, SackState::Lost);
        }
        self.scoreboard
            .replace(&mut env.sent, SackState::InFlight, SackState::Lost);
        self.congestion.cwnd = self.snd.mss;
        // RFC 9438 section 4.8.
        self.growth.cubic.w_max = 0;
        self.recovery.duplicates = 0;
        self.timers.clear(Timer::Reorder);
        self.enter(Phase::Loss);
    }

    /// The peer's window has changed to or from zero, or stays there.
    #[cold]
    pub(super) fn on_closed_window(&mut self, env: &mut Env<impl Ring>) {
        // RFC 9293 section 3.8.6.1: a peer that answers may keep its window closed for ever.
        self.retries = 0;
        if self.snd.wnd == 0 {
            return;
        }
        let timed_out = std::mem::take(&mut self.rtt.backoff) > 0;
        if self.snd.outstanding() == 0 {
            self.timers.clear(Timer::Retransmit);
        } else if timed_out {
            // The window had shrunk, so what lay beyond it was thrown away. Without a timeout, the
            // zero may only have been an old acknowledgment.
            self.start_waiting(env);
            self.resend_all(env);
        }
    }

    /// Sends everything in flight again, without taking its loss for congestion.
    pub(super) fn resend_all(&mut self, env: &mut Env<impl Ring>) {
        self.scoreboard
            .replace(&mut env.sent, SackState::InFlight, SackState::Lost);
        if self.recovery.phase == Phase::Open {
            self.undo.forget();
            self.enter(Phase::Loss);
        }
        self.schedule(env);
    }
}
