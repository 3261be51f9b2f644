//! Decides what to send (RFC 9293 sections 3.7.4 and 3.8.6.2.1).

use xlio_ring::Ring;

use super::Connection;
use super::congestion::INITIAL_SEGMENTS;
use super::emit::Emitted;
use super::recovery::Phase;
use super::timers::Timer;
use crate::TcpState;
use crate::env::{Env, RingFull};
use crate::sack::scoreboard::Sent;
use crate::time::MILLISECOND;
use crate::wire::Seq;

/// How long a cork or a tiny window holds a partial segment, as in Linux.
const CORK_CEILING: u64 = 200 * MILLISECOND;

impl Connection {
    /// Sends all that may be sent. After an error the same call picks up where it stopped.
    #[inline(always)]
    pub fn transmit(&mut self, env: &mut Env<impl Ring>) -> Result<(), RingFull> {
        if self.transmit_message(env) {
            return Ok(());
        }
        self.transmit_all(env)
    }

    #[inline(never)]
    fn transmit_all(&mut self, env: &mut Env<impl Ring>) -> Result<(), RingFull> {
        match self.state {
            TcpState::Closed => return Ok(()),
            TcpState::SynSent | TcpState::SynReceived => return self.send_syn(env),
            _ => {}
        }
        if self.scoreboard.lost > 0 {
            self.resend_lost(env)?;
        }
        if self.probe.due {
            self.send_loss_probe(env)?;
        }
        if self.snd.has_unsent() {
            self.send_unsent(env)?;
        }
        self.note_limit(env.now);
        if self.acks.due {
            self.send_ack(env)?;
        }
        if self.acks.probe_due {
            self.send_probe(env)?;
        }
        Ok(())
    }

    /// What the peer's window leaves for new data.
    #[inline]
    pub(super) fn usable_window(&self) -> u32 {
        self.snd.wnd.saturating_sub(self.snd.outstanding())
    }

    /// How much of `len` the congestion window, pacing and the ring allow in the next frame.
    #[inline(always)]
    fn allowance(&mut self, env: &mut Env<impl Ring>, len: u32) -> u32 {
        // Even without congestion control, a timeout sends one segment until the peer answers.
        let silent = self.recovery.phase == Phase::Loss && self.retries > 0;
        let window = if silent {
            self.snd.mss
        } else {
            self.congestion.window()
        };
        let in_flight = self.in_flight();
        let room = window.saturating_sub(in_flight);
        let mut allowed = len.min(self.snd.max_frame);
        if allowed > self.snd.mss {
            allowed = self.size_frame(allowed, window);
        }
        if allowed > room {
            // A fraction of a segment waits for the next ACK, but PRR's shares are rounded up.
            allowed = if self.recovery.phase == Phase::Open && in_flight > 0 {
                room - room % self.snd.mss
            } else {
                allowed.min(room.next_multiple_of(self.snd.mss))
            };
        }
        match self.options.max_pacing_rate {
            Some(rate) if allowed > 0 => allowed.min(self.paced_burst(env, rate.get())),
            _ => allowed,
        }
    }

    #[inline(always)]
    fn send_unsent(&mut self, env: &mut Env<impl Ring>) -> Result<(), RingFull> {
        if self.congestion.cwnd > INITIAL_SEGMENTS * self.snd.mss
            && self.snd.outstanding() == 0
            && self.snd.wnd > 0
        {
            self.restart_after_idle(env.now);
        }
        loop {
            let (unsent, usable) = (self.snd.unsent(), self.usable_window());
            if usable == 0 {
                // Only a probe will find out if the update that opens the window is lost.
                if !self.timers.is_set(Timer::Retransmit) {
                    self.start_waiting(env);
                }
                break;
            }
            let record = self
                .rest_of_record(env, self.snd.nxt)
                .filter(|&rest| rest < unsent);
            let mut len = self.allowance(env, record.unwrap_or(unsent).min(usable));
            let partial = if len < self.snd.mss {
                len
            } else {
                len % self.snd.mss
            };
            // Nothing could be added to a record that has data behind it.
            if partial > 0 && record != Some(len) && !self.may_send_partial(env, len, unsent) {
                len -= partial;
            }
            if len == 0 && unsent > 0 {
                break;
            }
            self.send_fresh(env, len, self.snd.shutdown && len == unsent && len < usable)?;
            if !self.snd.has_unsent() {
                self.snd.push = false;
                self.timers.clear(Timer::Cork);
                break;
            }
        }
        if self.snd.wants_room {
            self.offer_room(env);
        }
        Ok(())
    }

    /// Whether a frame of `len` bytes may end with less than a full segment.
    #[inline(always)]
    fn may_send_partial(&mut self, env: &mut Env<impl Ring>, len: u32, unsent: u32) -> bool {
        if len < unsent {
            // The peer's window is the limit. A sliver waits for it to widen: for the ACK that is
            // still to come, or else for the override timeout.
            let (idle, partial) = (self.snd.outstanding() == 0, len < self.snd.mss);
            let worthwhile = len >= self.snd.max_wnd / 2 || (idle && self.snd.push);
            if partial && idle && !worthwhile {
                self.hold(env);
            }
            return partial && worthwhile;
        }
        if self.snd.push || self.snd.shutdown {
            return true;
        }
        if self.options.cork || self.snd.more {
            self.hold(env);
            return false;
        }
        // Nagle with Minshall's change: only an earlier partial segment holds this one back.
        (self.options.nodelay && len >= env.nodelay_threshold) || self.snd.small_end.is_none()
    }

    /// Bounds the wait of a partial segment.
    fn hold(&mut self, env: &mut Env<impl Ring>) {
        if !self.timers.is_set(Timer::Cork) {
            self.clear_prediction();
            self.arm(env, Timer::Cork, env.now + CORK_CEILING);
        }
    }

    pub(super) fn on_cork_timeout(&mut self, env: &mut Env<impl Ring>) {
        (self.snd.more, self.snd.unpushed) = (false, false);
        self.push(env);
    }

    /// Sends what Nagle or the cork hold back.
    pub(super) fn push(&mut self, env: &mut Env<impl Ring>) {
        if self.snd.unsent() > 0 {
            self.snd.push = true;
            self.schedule(env);
        }
    }

    fn restart_after_idle(&mut self, now: u64) {
        let (idle, rto) = (now - self.snd.last_sent, self.rtt.rto());
        if idle > rto && self.options.slow_start_after_idle {
            self.congestion
                .on_idle(&mut self.growth, idle / rto, self.snd.mss);
            self.snd.last_sent = now;
        }
    }

    /// Sends up to `len` bytes at SND.NXT, and the FIN if all of them leave.
    pub(super) fn send_fresh(
        &mut self,
        env: &mut Env<impl Ring>,
        len: u32,
        fin: bool,
    ) -> Result<(), RingFull> {
        let start = self.snd.nxt;
        let sent = self.send_data(env, start, len, fin, true)?;
        self.on_fresh_sent(env, start, &sent);
        Ok(())
    }

    #[inline(always)]
    fn on_fresh_sent(&mut self, env: &mut Env<impl Ring>, start: Seq, sent: &Emitted) {
        if self.snd.outstanding() == 0 {
            self.start_waiting(env);
        }
        self.snd.nxt = sent.end;
        self.snd.fin_sent = sent.fin;
        if sent.len < sent.segments * self.snd.mss {
            self.snd.small_end = Some(sent.end);
        }
        let record = Sent::new(start, sent.end, env.now, false);
        self.scoreboard.push(&mut env.sent, record, self.snd.mss);
        self.account(env, sent.len);
        if sent.len > 0 {
            self.note_reply(env.now);
        }
        self.arm_loss_probe(env);
    }

    #[cold]
    fn resend_lost(&mut self, env: &mut Env<impl Ring>) -> Result<(), RingFull> {
        while let Some((start, end)) = self.scoreboard.next_lost(&env.sent) {
            // If the window has shrunk to nothing, the first segment serves as its probe.
            let window = if self.snd.wnd == 0 {
                self.snd.mss
            } else {
                self.snd.wnd
            };
            let len = self.allowance(env, end.min(self.snd.una + window).beyond(start));
            if len == 0 {
                break;
            }
            // The FIN takes no room in a segment.
            let with_fin =
                self.snd.fin_sent && start + len + 1 == self.snd.nxt && end == self.snd.nxt;
            self.resend(env, start, start + len + u32::from(with_fin))?;
            if start == self.snd.una {
                self.arm_retransmit(env);
            }
            self.arm_loss_probe(env);
        }
        Ok(())
    }

    /// Sends the front of an outstanding range again, as much as one frame holds.
    pub(super) fn resend(
        &mut self,
        env: &mut Env<impl Ring>,
        start: Seq,
        end: Seq,
    ) -> Result<(), RingFull> {
        let fin = self.snd.fin_sent && end == self.snd.nxt;
        let sent = self.send_data(env, start, end - start - u32::from(fin), fin, false)?;
        self.scoreboard
            .resend(&mut env.sent, start, sent.end, env.now);
        self.undo
            .on_resent(sent.end - start, self.timestamps.clock(env.now));
        self.retransmitted += u64::from(sent.segments);
        env.counters.tcp_retransmitted += u64::from(sent.segments);
        self.account(env, sent.len);
        Ok(())
    }

    #[inline(always)]
    fn account(&mut self, env: &Env<impl Ring>, len: u32) {
        self.snd.last_sent = env.now;
        self.congestion
            .on_sent(self.in_flight(), self.snd.una, self.snd.nxt, self.snd.mss);
        if self.recovery.phase != Phase::Open {
            self.recovery.sent = self.recovery.sent.saturating_add(len);
        }
        if let Some(rate) = self.options.max_pacing_rate {
            self.pace(env.now, rate.get(), len);
        }
    }
}
