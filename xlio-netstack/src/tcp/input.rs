//! Decides whether a segment counts (RFC 9293 section 3.10.7.4, RFC 5961), and passes it on.

use xlio_ring::{Ring, Span};

use super::Connection;
use crate::TcpState;
use crate::env::Env;
use crate::time::MILLISECOND;
use crate::wire::Seq;
use crate::wire::tcp::{ACK, FIN, Header, RST, SYN, Segment};

const REPLY_PERIOD: u64 = 500 * MILLISECOND;
const REPLIES_PER_PERIOD: u8 = 16;

/// Limits answers to unacceptable segments (RFC 5961 section 7). It is kept for each connection,
/// because a shared budget would tell an attacker about the others.
#[derive(Default)]
pub(super) struct ReplyLimit {
    period: u16,
    used: u8,
}

impl ReplyLimit {
    pub fn allow(&mut self, now: u64) -> bool {
        let period = (now / REPLY_PERIOD) as u16;
        if period != self.period {
            (self.period, self.used) = (period, 0);
        }
        self.used = self.used.saturating_add(1);
        self.used <= REPLIES_PER_PERIOD
    }
}

impl Connection {
    /// Whether the segment continues the stream. Others are not coalesced, since the peer counts
    /// their acknowledgments.
    pub fn expects(&self, segment: &Segment) -> bool {
        segment.seq == self.rcv.nxt && self.reassembly.is_empty()
    }

    /// Header prediction: handles the next segment of a flow in good order, whose payload is `data`.
    /// Returns false, having done nothing, for any other.
    #[inline(never)]
    pub fn on_predicted(&mut self, env: &mut Env<impl Ring>, header: Header, data: Span) -> bool {
        let segment = &Segment::plain(header, data.len() as u32);
        let predicted = self.state == TcpState::Established
            && segment.seq == self.rcv.nxt
            && segment.ack.within(self.snd.una, self.snd.nxt)
            && (segment.len > 0 || segment.ack != self.snd.una)
            && segment.len <= self.open_window()
            && !self.reassembly.has_blocks()
            && self.is_loss_free()
            && !self.timestamps.is_stale(segment, env.now - self.last_heard);
        if predicted {
            self.totals.segments_in += u64::from(segment.count);
            self.hear(env, segment);
            self.on_plain_ack(env, segment);
            if segment.len > 0 {
                self.receive_in_order(env, segment, std::iter::once(data));
            }
            if segment.len < self.snd.mss {
                self.update_prediction();
            }
        }
        predicted
    }

    /// Handles any segment, whose payload is `data`.
    #[inline(never)]
    pub fn on_segment(&mut self, env: &mut Env<impl Ring>, segment: &Segment, data: &[Span]) {
        self.clear_prediction();
        self.totals.segments_in += u64::from(segment.count);
        if self.is_opening() && !self.on_handshake(env, segment) {
            return;
        }
        if !self.admit(env, segment) {
            // A reset that took effect was not rejected.
            env.counters.tcp_rejected += u64::from(self.state != TcpState::Closed);
            return;
        }
        self.hear(env, segment);
        let una = self.snd.una;
        if self.state != TcpState::TimeWait {
            self.on_ack(env, segment);
        }
        if self.snd.una != una && self.snd.shutdown {
            self.on_closing_progress(env);
        }
        if self.state != TcpState::Closed && (segment.len > 0 || segment.has(FIN)) {
            self.receive(env, segment, data);
        } else if self.state != TcpState::Closed && !self.rcv.fin_received {
            // Through a closed window, urgent data is announced without text.
            self.leaves_urgent(env, segment, data);
        }
        if segment.len < self.snd.mss {
            self.update_prediction();
        }
    }

    /// Notes an acceptable segment.
    #[inline(always)]
    fn hear(&mut self, env: &Env<impl Ring>, segment: &Segment) {
        (self.last_heard, self.keepalives) = (env.now, 0);
        // RFC 7323 section 4.3.
        if segment.seq <= self.window.acked {
            self.timestamps.record(segment.timestamp);
        }
    }

    /// The first five checks. Answers a segment that fails them.
    fn admit(&mut self, env: &mut Env<impl Ring>, segment: &Segment) -> bool {
        let right_edge = self.rcv.nxt + self.open_window();
        // As in Linux, the edges count as inside, so that a closed window still lets ACKs in.
        let in_window = segment.end() >= self.window.acked && segment.seq <= right_edge;
        if segment.has(RST) {
            // RFC 5961 section 3.2. A peer that resets right after its FIN may use the FIN's
            // number, and one that answers our ACK uses that ACK's.
            let exact = segment.seq == self.rcv.nxt
                || segment.seq == self.window.acked
                || (self.rcv.fin_received && segment.seq + 1 == self.rcv.nxt);
            // RFC 1337: a reset must not cut TIME-WAIT short.
            if self.state != TcpState::TimeWait {
                if exact {
                    self.on_reset(env);
                } else if segment.seq.within(self.rcv.nxt, right_edge) {
                    self.challenge(env);
                }
            }
            return false;
        }
        if segment.has(SYN) {
            // RFC 5961 section 4.2.
            self.challenge(env);
            return false;
        }
        if self.timestamps.is_stale(segment, env.now - self.last_heard) {
            // A bare ACK that was overtaken needs no answer.
            if segment.end() != segment.seq || segment.seq != self.rcv.nxt {
                self.reject(env, segment);
            }
            return false;
        }
        if !in_window {
            self.reject(env, segment);
            return false;
        }
        if !segment.has(ACK) {
            return false;
        }
        // RFC 5961 section 5.2.
        let oldest = self.snd.una - self.snd.max_wnd;
        if segment.ack.within(oldest, self.snd.nxt) || self.was_sent_before_import(env, segment.ack)
        {
            return true;
        }
        self.challenge(env);
        false
    }

    /// Answers a segment outside the window: at once if it takes sequence space, since then its
    /// sender is waiting and no loop of ACKs can form.
    fn reject(&mut self, env: &mut Env<impl Ring>, segment: &Segment) {
        if segment.end() == segment.seq {
            return self.challenge(env);
        }
        self.refuse_text(env, segment);
    }

    /// Answers text or a FIN of which we take nothing.
    pub(super) fn refuse_text(&mut self, env: &mut Env<impl Ring>, segment: &Segment) {
        self.note_duplicate(segment.seq, segment.end());
        if self.state == TcpState::TimeWait && segment.has(FIN) && segment.end() == self.rcv.nxt {
            self.arm_time_wait(env);
        }
        self.ack_at_once(env);
    }

    pub(super) fn challenge(&mut self, env: &mut Env<impl Ring>) {
        if self.replies.allow(env.now) {
            self.ack_soon(env);
        }
    }

    /// Has the next acknowledgment report the part of a range that we already had.
    pub(super) fn note_duplicate(&mut self, start: Seq, end: Seq) {
        if start < self.rcv.nxt {
            self.reassembly.duplicate = Some((start, end.min(self.rcv.nxt)));
        }
    }
}
