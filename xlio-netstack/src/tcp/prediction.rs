//! The fast path for request-reply traffic: one *message*, which is less than a segment, at a time,
//! on a connection without loss, gaps, cork, pacing or ECN.
//!
//! Each function does exactly what the general code would. It is shorter because the conditions that
//! rarely change are tested beforehand, as in Linux's `pred_flags`. Whatever could change one calls
//! [`Connection::clear_prediction`], and [`Connection::update_prediction`] tests them again.

use xlio_ring::{Buf, Ring};

use super::delayed_ack::DELAY;
use super::rtt::MIN_RTO;
use super::timers::Timer;
use super::{Connection, Owner};
use crate::env::{Env, Source};
use crate::store::PACKED;
use crate::wire::Body;
use crate::wire::tcp::{ACK, Header, PSH};
use crate::{Readiness, TcpState};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Prediction {
    /// The longest message, which is less than a segment. 0 while the connection is not predictable.
    limit: u16,
    /// The window field while nothing is unread.
    field: u16,
    /// There is a user timeout. Knowing it here keeps the options out of the cache.
    pub has_user_timeout: bool,
}

impl Connection {
    #[inline(always)]
    pub fn clear_prediction(&mut self) {
        self.prediction.limit = 0;
    }

    fn predict(&self) -> Prediction {
        let (snd, options, timers) = (&self.snd, &self.options, &self.timers);
        let prediction = self.state == TcpState::Established
            && self.owner == Owner::Caller
            && self.is_loss_free()
            && !self.reassembly.has_blocks()
            && self.soft_error.is_none()
            && snd.record_ends.is_empty()
            && snd.limit.is_none()
            && self.acks.is_predictable()
            && self.rtt.smoothed != 0
            && self.rtt.backoff | self.retries | self.keepalives == 0
            && !timers.is_set(Timer::Cork)
            && !(snd.push | snd.wants_room | snd.starved | self.window.starved | self.probe.due)
            && !(options.cork | options.quickack | self.ecn.enabled)
            && options.recv_lowat == 1
            && options.max_pacing_rate.is_none();
        if !prediction {
            return Prediction::default();
        }
        // Such a message leaves the socket writable.
        let room = options.send_buffer.min(options.notsent_lowat - 1) / 2;
        Prediction {
            limit: room.min(snd.mss - 1).min(PACKED as u32) as u16,
            field: self.widest_window(),
            has_user_timeout: options.user_timeout.is_some(),
        }
    }

    /// Call after the general code has run. Skipped while more than a message is queued.
    #[inline]
    pub(super) fn update_prediction(&mut self) {
        if self.prediction.limit == 0 && self.snd.queue.len() < self.snd.mss {
            self.prediction = self.predict();
        }
    }

    /// Whether it is predictable, and `len` bytes are a message.
    #[inline(always)]
    fn is_message(&self, env: &Env<impl Ring>, len: usize) -> bool {
        debug_assert!(self.prediction.limit == 0 || self.prediction == self.predict());
        env.uses_fast_paths() && len.wrapping_sub(1) < self.prediction.limit.into()
    }

    /// Queues all of `data`, or does nothing.
    #[inline(always)]
    pub(super) fn send_message(
        &mut self,
        env: &mut Env<impl Ring>,
        data: &[u8],
        more: bool,
    ) -> bool {
        if !self.snd.queue.is_empty() || !self.is_message(env, data.len()) {
            return false;
        }
        let Some(buf) = env.ring.pool_mut().store_if_plenty(data) else {
            return false;
        };
        self.snd.queue.start(buf);
        self.chrono.start(env.now);
        (self.snd.more, self.snd.unpushed) = (more, more);
        self.schedule(env);
        true
    }

    /// Sends a message that is all there is, or does nothing.
    #[inline(always)]
    pub(super) fn transmit_message(&mut self, env: &mut Env<impl Ring>) -> bool {
        let (start, len, now) = (self.snd.nxt, self.snd.queue.len(), env.now);
        if start != self.snd.una || !self.is_message(env, len as usize) {
            return false;
        }
        let edge = self.rcv.nxt + (u32::from(self.prediction.field) << self.window.scale);
        if len > self.snd.wnd
            || !self.snd.queue.is_whole()
            || self.snd.unpushed
            || now - self.snd.last_sent >= MIN_RTO
            || !self.rcv.queue.is_empty()
            || self.window.edge > edge
            || env.pool().is_low()
        {
            return false;
        }
        // The same call twice, so that the usual headers have constant lengths and offsets.
        let sent = if self.template.is_untagged_v4() && self.timestamps.enabled {
            self.emit_message(env, len)
        } else {
            self.emit_any_message(env, len)
        };
        if !sent {
            // The general code tries again, and deals with a full ring.
            self.template.id = self.template.id.wrapping_sub(1);
            return false;
        }
        let (start, len, now) = (self.snd.nxt, self.snd.queue.len(), env.now);
        env.counters.frames_out += 1;
        self.totals.segments_out += 1;
        (self.window.acked, self.window.edge) = (self.rcv.nxt, edge);
        self.on_ack_sent();

        let end = start + len;
        (self.snd.nxt, self.snd.small_end, self.snd.last_sent) = (end, Some(end), now);
        self.scoreboard.start(start, end, now);
        self.congestion.on_sent(len, start, end, self.snd.mss);
        self.note_reply(now);
        self.await_message(env, now);
        true
    }

    #[inline(always)]
    fn emit_message(&mut self, env: &mut Env<impl Ring>, len: u32) -> bool {
        let header = Header {
            seq: self.snd.nxt,
            ack: self.rcv.nxt,
            flags: ACK | PSH,
            window: self.prediction.field,
            timestamp: self.timestamps.option(env.now),
        };
        let body = Body {
            spans: &[self.snd.queue.front()],
            len,
            ..Body::EMPTY
        };
        env.ring.transmit(&self.template.tcp(&header, body)).is_ok()
    }

    #[inline(never)]
    fn emit_any_message(&mut self, env: &mut Env<impl Ring>, len: u32) -> bool {
        self.emit_message(env, len)
    }

    /// Whether a segment is the next message, and acknowledges all of ours.
    #[inline(always)]
    pub fn awaits_message(&self, env: &Env<impl Ring>, header: &Header, len: usize) -> bool {
        self.is_message(env, len)
            && header.seq == self.rcv.nxt
            && header.seq == self.window.acked
            && header.ack == self.snd.nxt
            && self.snd.outstanding() == self.snd.queue.len()
            && self.snd.queue.is_whole()
            && self.rcv.queue.is_empty()
            && header.seq + len as u32 + self.snd.mss <= self.window.edge
            && !self.timestamps.is_behind(header.timestamp)
            && self.acks.is_settled()
            && header.window != 0
            && self.snd.wnd != 0
    }

    /// Takes a message that it [awaits](Self::awaits_message), with the reference to its block, or does nothing.
    #[inline(always)]
    pub fn receive_message(
        &mut self,
        env: &mut Env<impl Ring>,
        header: &Header,
        frame: &mut Buf,
        offset: usize,
        len: usize,
    ) -> bool {
        if env.pool().footprint(frame) > PACKED || env.pool().is_low() {
            return false;
        }
        let (now, end) = (env.now, header.seq + len as u32);
        match (self.snd.queue.len(), self.scoreboard.only()) {
            (0, _) => _ = self.take_window(header.seq, header.window, 0),
            (acked, Some(sent_at)) => {
                self.take_window(header.seq, header.window, acked);
                self.on_message_acked(env, acked, now - sent_at);
            }
            _ => return false,
        }
        self.timestamps.record(header.timestamp);
        (self.rcv.queue).start(std::mem::take(frame).slice(offset, len));
        self.rcv.advance_to(end);
        (self.rcv.last_data, self.last_heard) = (now, now);
        self.totals.segments_in += 1;
        self.totals.bytes_received += len as u64;
        self.acks.count_message();
        if !self.timers.is_set(Timer::Ack) {
            self.arm(env, Timer::Ack, env.now + DELAY);
        }
        if self.events.is_empty() {
            self.events = Readiness::READABLE;
            env.events.push_back(Source::Connection(self.key));
        } else {
            self.events |= Readiness::READABLE;
        }
        true
    }

    /// All that is queued has been acknowledged. It was one message, sent once.
    #[inline(always)]
    fn on_message_acked(&mut self, env: &mut Env<impl Ring>, acked: u32, rtt: u64) {
        self.scoreboard.drop_only();
        self.rtt.sample_again(rtt, env.now);
        (self.snd.una, self.snd.small_end, self.snd.more) = (self.snd.nxt, None, false);
        self.chrono.stop(env.now);
        self.totals.bytes_acked += u64::from(acked);
        env.ring.pool_mut().release(self.snd.queue.take_whole());
        self.timers.clear(Timer::Retransmit);
        self.timers.clear(Timer::LossProbe);
        self.grow(env, acked, Some(rtt));
        if self.snd.borrows {
            std::hint::cold_path();
            self.raise(env, Readiness::ACKNOWLEDGED);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{IoSlice, IoSliceMut};
    use std::net::SocketAddr;
    use std::time::Duration;

    use xlio_ring::memory::{MemoryOptions, MemoryRing};

    use crate::*;

    /// All that two stacks send and say in request-reply traffic with pauses, losses and changes of options.
    fn transcript(seed: u64, fast_paths: bool) -> Vec<String> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut now, mut options, mut ring) = (
            Instant::from_nanos(0),
            TcpOptions::default(),
            MemoryOptions::default(),
        );
        ring.queue_depth = if rng.bool() { 1 } else { 64 };
        let ends = [
            ["198.18.0.1:1", "198.18.0.2:2"],
            ["[fd00::1]:1", "[fd00::2]:2"],
        ][rng.usize(..2)]
        .map(|end| end.parse::<SocketAddr>().unwrap());
        let (sack, timestamp, scale) = (rng.bool(), rng.bool().then_some(1), rng.u8(..10));
        let mut sides = [0, 1].map(|side| {
            let mut stack = NetStack::new(MemoryRing::new(&ring), StackOptions::new([7; 16]), now);
            stack.set_fast_paths(fast_paths);
            let mut snapshot =
                TcpSnapshot::new(ends[side], ends[1 - side], u32::MAX - 999, u32::MAX - 999);
            (snapshot.sack, snapshot.timestamp, snapshot.window_scale) =
                (sack, timestamp, Some((scale, scale)));
            let id = stack
                .tcp_import(now, &snapshot, Path::new([2; 6], [4; 6], 1500), &options, 0)
                .unwrap();
            (stack, id)
        });
        let (mut log, mut bytes) = (Vec::new(), [0; 4000]);
        for _ in 0..300 {
            sides.swap(0, 1);
            let [(stack, id), (peer, _)] = &mut sides;
            now = now
                + Duration::from_micros(if rng.u8(..20) == 0 {
                    rng.u64(..500_000)
                } else {
                    rng.u64(..900)
                });
            match rng.u8(..200) {
                0 => options = TcpOptions::default(),
                1 => options.user_timeout = Some(Duration::from_millis(rng.u64(20..2000))),
                2 => options.recv_buffer = rng.u32(1..9000),
                3 => options.send_buffer = rng.u32(1..900),
                4 => options.notsent_lowat = rng.u32(1..900),
                5..10 => options.nodelay ^= true,
                _ => {}
            }
            if rng.u8(..20) == 0 {
                stack.tcp(*id).set_options(now, &options);
            }
            stack.poll(now);
            let events: Vec<_> = std::iter::from_fn(|| stack.next_event()).collect();
            let mut len = || {
                if rng.u8(..16) == 0 {
                    rng.usize(..4000)
                } else {
                    rng.usize(1..200)
                }
            };
            let (room, offered) = (len().max(len() * 20 % 4000), len());
            let read = stack.tcp_recv(
                now,
                *id,
                &mut [IoSliceMut::new(&mut bytes[..room])],
                RecvMode::Consume,
            );
            let sent = (rng.u8(..10) > 0).then(|| {
                stack.tcp_send(
                    now,
                    *id,
                    &[IoSlice::new(&bytes[..offered])],
                    rng.u8(..30) == 0,
                )
            });
            if rng.u8(..40) == 0 {
                stack.tcp(*id).end_record();
            }
            stack.flush(now);
            let state = (
                stack.tcp_info(now, *id),
                stack.tcp_readiness(*id),
                stack.counters(),
            );
            log.push(format!("{events:?} {read:?} {sent:?} {state:?}"));
            while rng.u8(..30) > 0
                && let Some(frame) = stack.ring_mut().take_sent()
            {
                log.push(format!(
                    "{} {:?}",
                    frame.len(),
                    &frame[..frame.len().min(90)]
                ));
                if rng.u8(..60) > 0 {
                    peer.ring_mut().inject(&frame);
                }
            }
        }
        log
    }

    #[test]
    fn the_short_ways_do_what_the_general_ones_do() {
        for seed in 0..300 {
            for (short, general) in transcript(seed, true).iter().zip(transcript(seed, false)) {
                assert_eq!(*short, general, "seed {seed}");
            }
        }
    }
}
