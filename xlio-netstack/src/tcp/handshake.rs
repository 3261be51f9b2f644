//! Active, passive and simultaneous open (RFC 9293 sections 3.5 and 3.10.7.3).

use xlio_ring::Ring;

use super::congestion::INITIAL_SEGMENTS;
use super::delayed_ack::OPENING_ARRIVALS;
use super::path::mss_for;
use super::timers::Timer;
use super::{Connection, Owner};
use crate::env::{Env, RingFull};
use crate::secret::Purpose;
use crate::wire::tcp::{ACK, CWR, ECE, Header, MAX_SCALE, RST, SYN, Segment, SynOptions};
use crate::wire::{Headers, Seq};
use crate::{Readiness, TcpState};

/// The shift that lets the window reach the receive buffer.
pub(super) fn scale_for(recv_buffer: u32) -> u8 {
    ((u32::BITS - (recv_buffer >> 16).leading_zeros()) as u8).min(MAX_SCALE)
}

/// The window of a SYN, which is never scaled.
pub(super) fn syn_window(recv_buffer: u32) -> u16 {
    recv_buffer.clamp(1, u16::MAX.into()) as u16
}

impl Connection {
    /// RFC 6528: a clock, offset by a secret function of the flow. Timestamps get the same.
    fn choose_iss(&mut self, env: &Env<impl Ring>) {
        let secret = env.secret.sign(Purpose::Sequence, self.flow);
        // Linux's 64 ns tick: the RFC's 4 µs is too slow for today's links.
        self.snd.una = Seq(secret as u32) + (env.now >> 6) as u32;
        self.snd.nxt = self.snd.una + 1;
        self.timestamps.offset = (secret >> 32) as u32;
    }

    pub fn connect(&mut self, env: &mut Env<impl Ring>, ecn: bool) {
        self.state = TcpState::SynSent;
        (self.sack, self.scaling, self.timestamps.enabled) = (true, true, true);
        self.ecn.enabled = ecn;
        self.window.scale = scale_for(self.options.recv_buffer);
        self.snd.peer_mss = self.default_mss();
        self.update_mss(env);
        self.choose_iss(env);
        self.start_waiting(env);
        self.ack_soon(env);
    }

    /// Answers a SYN that a listener heard.
    pub(super) fn answer(&mut self, env: &mut Env<impl Ring>, syn: &Segment) {
        self.state = TcpState::SynReceived;
        self.ecn.enabled = syn.flags & (ECE | CWR) == ECE | CWR;
        self.choose_iss(env);
        self.synchronize(env, syn, syn.seq, syn.syn);
        self.start_waiting(env);
        self.ack_soon(env);
    }

    /// Rebuilds the state that a SYN cookie stood for, from the segment that returned it.
    pub(super) fn accept_cookie(
        &mut self,
        env: &mut Env<impl Ring>,
        ack: &Segment,
        options: SynOptions,
    ) {
        self.state = TcpState::SynReceived;
        (self.snd.una, self.snd.nxt) = (ack.ack - 1, ack.ack);
        self.timestamps.offset = ack
            .timestamp
            .map_or(0, |timestamp| timestamp.echo.wrapping_sub(env.millis()));
        self.synchronize(env, ack, ack.seq - 1, options);
    }

    /// Takes the peer's initial sequence number and options.
    fn synchronize(
        &mut self,
        env: &mut Env<impl Ring>,
        segment: &Segment,
        irs: Seq,
        options: SynOptions,
    ) {
        self.rcv.nxt = irs + 1;
        self.window.acked = self.rcv.nxt;
        self.window.edge = self.rcv.nxt + u32::from(syn_window(self.options.recv_buffer));
        self.fit_low_water_mark();
        (self.sack, self.scaling) = (options.sack, options.scale.is_some());
        let ours = if self.state == TcpState::SynSent {
            self.window.scale
        } else {
            scale_for(self.options.recv_buffer)
        };
        (self.snd.scale, self.window.scale) = options.scale.map_or((0, 0), |theirs| (theirs, ours));
        self.timestamps.enabled = segment.timestamp.is_some();
        self.timestamps.record(segment.timestamp);
        self.snd.peer_mss = options.mss.unwrap_or(self.default_mss());
        self.update_mss(env);
    }

    /// RFC 9293 section 3.7.1.
    fn default_mss(&self) -> u16 {
        if self.flow.local.is_v4() { 536 } else { 1220 }
    }

    /// Linux's `tcp_syn_retries` and `tcp_synack_retries`.
    pub(super) fn handshake_retries(&self) -> u8 {
        if self.owner == Owner::Caller { 6 } else { 5 }
    }

    /// Sends the SYN or the SYN-ACK, if it is due.
    #[cold]
    pub(super) fn send_syn(&mut self, env: &mut Env<impl Ring>) -> Result<(), RingFull> {
        if !self.acks.due {
            return Ok(());
        }
        let flags = match (self.state, self.ecn.enabled) {
            // RFC 3168 section 6.1.1.1: a firewall may be dropping SYNs that ask for ECN.
            (TcpState::SynSent, true) if self.retries == 0 => SYN | ECE | CWR,
            (TcpState::SynSent, _) => SYN,
            (_, true) => SYN | ACK | ECE,
            (_, false) => SYN | ACK,
        };
        let header = Header {
            seq: self.snd.una,
            ack: self.rcv.nxt,
            flags,
            window: syn_window(self.options.recv_buffer),
            timestamp: self.timestamps.option(env.now),
        };
        let options = SynOptions {
            mss: Some(mss_for(self.link_mtu, self.flow.ip_header_len())),
            scale: self.scaling.then_some(self.window.scale),
            sack: self.sack,
        };
        env.transmit(&self.template.tcp_with_options(
            &header,
            &options.encode(),
            &mut Headers::new(),
        ))?;
        self.acks.due = false;
        self.snd.last_sent = env.now;
        self.totals.segments_out += 1;
        Ok(())
    }

    /// Returns whether the segment goes on to the checks of a synchronized connection.
    pub(super) fn on_handshake(&mut self, env: &mut Env<impl Ring>, segment: &Segment) -> bool {
        let acked = segment.has(ACK) && segment.ack == self.snd.nxt;
        let sent = self.state == TcpState::SynSent;
        let repeated_syn = !sent && segment.has(SYN) && segment.seq + 1 == self.rcv.nxt;
        let in_window = sent || repeated_syn || segment.seq.within(self.rcv.nxt, self.window.edge);
        if segment.has(RST) {
            if if sent {
                acked
            } else {
                segment.seq == self.rcv.nxt
            } {
                self.on_reset(env);
            }
        } else if !in_window
            || (!sent && self.timestamps.is_stale(segment, env.now - self.last_heard))
        {
            self.challenge(env);
        } else if segment.has(ACK) && !acked {
            // The peer remembers an earlier connection.
            if self.replies.allow(env.now) {
                self.send_reset_at(env, segment.ack, 0);
            }
        } else if !segment.has(SYN) {
            if acked && !sent {
                self.establish(env, segment, u32::from(segment.window) << self.snd.scale);
                return true;
            }
        } else if sent || (repeated_syn && acked) {
            if sent {
                self.ecn.enabled &=
                    segment.flags & (ECE | CWR) == if acked { ECE } else { ECE | CWR };
                self.synchronize(env, segment, segment.seq, segment.syn);
                self.state = TcpState::SynReceived;
            }
            if acked {
                self.establish(env, segment, segment.window.into());
            }
            self.ack_soon(env);
        } else {
            self.challenge(env);
        }
        false
    }

    fn establish(&mut self, env: &mut Env<impl Ring>, segment: &Segment, window: u32) {
        self.state = TcpState::Established;
        self.acks.opening = OPENING_ARRIVALS;
        self.snd.una = self.snd.nxt;
        (self.snd.wnd, self.snd.max_wnd, self.snd.wl1) = (window, window, segment.seq);
        // RFC 6928 section 2: start with one segment if the handshake needed several tries.
        let segments = if self.retries > 1 {
            1
        } else {
            INITIAL_SEGMENTS
        };
        self.congestion.cwnd = segments * self.snd.mss;
        if self.totals.segments_out == 1 {
            self.rtt.sample(env.now - self.snd.last_sent, env.now);
        } else if self.totals.segments_out > 1
            && let Some(rtt) = self.timestamps.echo_age(segment, env.now)
        {
            self.rtt.smooth(rtt);
        }
        (self.acks.due, self.retries, self.last_heard) = (false, 0, env.now);
        self.rtt.backoff = self.rtt.backoff.min(1);
        self.timers.clear(Timer::Retransmit);
        self.arm_keepalive(env);
        self.raise(env, Readiness::WRITABLE);
    }
}
