//! Takes a connection over from another stack, and hands it on.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use xlio_ring::Ring;

use super::Connection;
use super::MAX_BUFFER;
use super::congestion::INITIAL_SEGMENTS;
use super::delayed_ack::OPENING_ARRIVALS;
use super::rtt::MAX_RTO;
use super::timers::Timer;
use crate::TcpState::{
    CloseWait, Closed, Closing, Established, FinWait1, FinWait2, LastAck, TimeWait,
};
use crate::env::Env;
use crate::sack::scoreboard::Sent;
use crate::store::{ByteQueue, Need};
use crate::time::{MILLISECOND, nanos};
use crate::wire::Seq;
use crate::wire::tcp::MAX_SCALE;
use crate::{OpenError, TcpSnapshot};

fn is_consistent(snapshot: &TcpSnapshot) -> bool {
    let TcpSnapshot {
        state,
        sent,
        fin_sent,
        fin_received,
        ..
    } = *snapshot;
    let queued = snapshot.send_queue.len();
    let sending = match state {
        Established | CloseWait => !fin_sent,
        FinWait1 | Closing | LastAck => !fin_sent || sent == queued,
        FinWait2 | TimeWait => queued == 0,
        Closed => true,
        _ => false,
    };
    sending
        && (state == Closed
            || fin_received == matches!(state, CloseWait | Closing | LastAck | TimeWait))
        && (state == Closed || snapshot.error.is_none())
        && sent <= queued
        && queued.max(snapshot.recv_queue.len()) <= MAX_BUFFER as usize
        && snapshot
            .window_scale
            .is_none_or(|(theirs, ours)| theirs.max(ours) <= MAX_SCALE)
}

impl Connection {
    /// Fills a new connection. After an error it must be removed.
    pub fn import(
        &mut self,
        env: &mut Env<impl Ring>,
        snapshot: &TcpSnapshot,
    ) -> Result<(), OpenError> {
        if !is_consistent(snapshot) {
            return Err(OpenError::Invalid);
        }
        self.imported = true;
        (self.state, self.error) = (snapshot.state, snapshot.error);
        self.zones = [snapshot.local, snapshot.remote].map(zone);
        (self.sack, self.ecn.enabled) = (snapshot.sack, snapshot.ecn);
        self.scaling = snapshot.window_scale.is_some();
        (self.snd.scale, self.window.scale) = snapshot.window_scale.unwrap_or_default();
        if let Some(clock) = snapshot.timestamp {
            (self.timestamps.enabled, self.timestamps.offset) =
                (true, clock.wrapping_sub(env.millis()));
        }
        if let Some((smoothed, variation)) = snapshot.rtt {
            self.rtt.smoothed = nanos(smoothed).clamp(1, MAX_RTO);
            self.rtt.variation = nanos(variation).min(MAX_RTO);
        }
        self.snd.peer_mss = snapshot.mss;
        self.update_mss(env);
        self.congestion.cwnd = match snapshot.cwnd {
            0 => INITIAL_SEGMENTS * self.snd.mss,
            cwnd => cwnd.clamp(self.snd.mss, MAX_BUFFER),
        };
        self.import_receiver(env, snapshot)?;
        self.import_sender(env, snapshot)?;
        self.resume(env);
        Ok(())
    }

    fn import_receiver(
        &mut self,
        env: &mut Env<impl Ring>,
        snapshot: &TcpSnapshot,
    ) -> Result<(), OpenError> {
        fill(&mut self.rcv.queue, env, &snapshot.recv_queue)?;
        self.acks.opening =
            u32::from(OPENING_ARRIVALS).saturating_sub(snapshot.data_segments_in) as u8;
        self.rcv.fin_received = snapshot.fin_received;
        self.rcv.stopped = snapshot.read_shutdown;
        self.rcv.shutdown = snapshot.read_shutdown || snapshot.fin_received || self.state == Closed;
        self.rcv.nxt =
            Seq(snapshot.recv_seq) + self.rcv.queue.len() + u32::from(snapshot.fin_received);
        self.window.acked = Seq(snapshot.rcv_wup);
        if self.rcv.nxt - self.window.acked > MAX_BUFFER && self.state != Closed {
            return Err(OpenError::Invalid);
        }
        self.window.edge = self.window.acked + snapshot.rcv_wnd.min(MAX_BUFFER);
        let promised = self.rcv.queue.len() + self.open_window();
        self.window.space = self.window.space.max(promised.min(MAX_BUFFER));
        self.fit_low_water_mark();
        Ok(())
    }

    fn import_sender(
        &mut self,
        env: &mut Env<impl Ring>,
        snapshot: &TcpSnapshot,
    ) -> Result<(), OpenError> {
        let snd = &mut self.snd;
        snd.shutdown = !matches!(self.state, Established | CloseWait);
        snd.wl1 = Seq(snapshot.snd_wl1);
        snd.wnd = snapshot.snd_wnd.min(MAX_BUFFER);
        snd.max_wnd = snapshot.max_window.clamp(snd.wnd, MAX_BUFFER);
        if matches!(self.state, FinWait2 | TimeWait | Closed) {
            snd.fin_sent = self.state != Closed || snapshot.fin_sent;
            snd.una = Seq(snapshot.send_seq) + u32::from(snd.fin_sent);
            snd.nxt = snd.una;
            return Ok(());
        }
        fill(&mut snd.queue, env, &snapshot.send_queue)?;
        self.inherited = snd.queue.len() + u32::from(snd.shutdown);
        snd.fin_sent = snapshot.fin_sent;
        snd.una = Seq(snapshot.send_seq);
        snd.nxt = snd.una + snapshot.sent as u32 + u32::from(snd.fin_sent);
        if snd.nxt != snd.una {
            let record = Sent::new(snd.una, snd.nxt, env.now, true);
            self.scoreboard.push(&mut env.sent, record, snd.mss);
        }
        if !snd.queue.is_empty() {
            self.chrono.start(env.now);
        }
        Ok(())
    }

    /// Starts the timers. Segments may have been lost while neither stack was listening.
    fn resume(&mut self, env: &mut Env<impl Ring>) {
        match self.state {
            Closed => return,
            TimeWait => self.arm_time_wait(env),
            _ => self.arm_keepalive(env),
        }
        self.snd.wants_room = !self.is_writable();
        if self.snd.outstanding() > 0 {
            self.start_waiting(env);
            self.arm_loss_probe(env);
        } else if self.snd.has_unsent() && self.snd.wnd == 0 {
            self.start_waiting(env);
            self.arm(
                env,
                Timer::Retransmit,
                env.now + 2 * self.rtt.smoothed + 2 * MILLISECOND,
            );
        }
        if self.snd.has_unsent() {
            self.schedule(env);
        }
        let window_closed = self.open_window() < self.snd.mss && !self.rcv.fin_received;
        if self.window.acked != self.rcv.nxt || window_closed {
            self.arm(env, Timer::Ack, env.now + MILLISECOND);
        }
    }

    pub fn publish_rcv_nxt(&mut self, word: &'static AtomicU32) {
        self.rcv.published = Some(word);
        self.rcv.advance_to(self.rcv.nxt);
    }

    /// How many bytes from SND.UNA on were imported.
    pub(super) fn unacked_inheritance(&self) -> u32 {
        u64::from(self.inherited).saturating_sub(self.totals.bytes_acked) as u32
    }

    /// Believes an acknowledgment beyond SND.NXT if it covers only what was imported: the other
    /// stack may have sent more while its state was being read.
    pub(super) fn was_sent_before_import(&mut self, env: &mut Env<impl Ring>, ack: Seq) -> bool {
        let (inherited, snd) = (self.unacked_inheritance(), &mut self.snd);
        if !snd.has_unsent() || ack - snd.una > inherited {
            return false;
        }
        let record = Sent::new(snd.nxt, ack, env.now, true);
        self.scoreboard.push(&mut env.sent, record, snd.mss);
        (snd.nxt, snd.fin_sent) = (ack, ack - snd.una > snd.queue.len());
        true
    }

    pub fn export(&self, env: &Env<impl Ring>, now: u64) -> Option<TcpSnapshot> {
        if self.is_opening() {
            return None;
        }
        let (snd, rcv) = (&self.snd, &self.rcv);
        let rtt = [self.rtt.smoothed, self.rtt.variation].map(Duration::from_nanos);
        Some(TcpSnapshot {
            local: with_zone(self.flow.local(), self.zones[0]),
            remote: with_zone(self.flow.remote(), self.zones[1]),
            state: self.state,
            error: self.error,
            send_seq: (snd.una - u32::from(snd.fin_acked())).0,
            send_queue: snd.queue.to_vec(env.pool(), &env.chunks),
            sent: snd.outstanding().min(snd.queue.len()) as usize,
            fin_sent: snd.fin_sent,
            recv_seq: (rcv.nxt - rcv.queue.len() - u32::from(rcv.fin_received)).0,
            recv_queue: rcv.queue.to_vec(env.pool(), &env.chunks),
            urgent: self.export_urgent(),
            fin_received: rcv.fin_received,
            read_shutdown: rcv.stopped,
            snd_wl1: snd.wl1.0,
            snd_wnd: snd.wnd,
            max_window: snd.max_wnd,
            rcv_wnd: self.window.edge - self.window.acked,
            rcv_wup: self.window.acked.0,
            mss: snd.peer_mss,
            window_scale: self.scaling.then_some((snd.scale, self.window.scale)),
            sack: self.sack,
            ecn: self.ecn.enabled,
            timestamp: self.timestamps.enabled.then(|| self.timestamps.clock(now)),
            rtt: (self.rtt.smoothed != 0).then_some(rtt.into()),
            cwnd: self.congestion.cwnd.max(snd.mss),
            data_segments_in: (OPENING_ARRIVALS - self.acks.opening).into(),
        })
    }
}

fn fill(queue: &mut ByteQueue, env: &mut Env<impl Ring>, bytes: &[u8]) -> Result<(), OpenError> {
    let written = queue.write(&mut env.memory(), bytes, bytes.len(), Need::Promised);
    if written == bytes.len() {
        Ok(())
    } else {
        Err(OpenError::NoMemory)
    }
}

fn zone(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V4(_) => 0,
        SocketAddr::V6(address) => address.scope_id(),
    }
}

fn with_zone(mut address: SocketAddr, zone: u32) -> SocketAddr {
    if let SocketAddr::V6(address) = &mut address {
        address.set_scope_id(zone);
    }
    address
}
