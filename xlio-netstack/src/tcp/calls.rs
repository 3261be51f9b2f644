//! The program's side of a connection, with Linux's answers.

use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

use xlio_ring::{Buf, Ring, Span};

use super::Connection;
use super::chrono::Limit;
use super::settings::Settings;
use super::timers::Timer;
use crate::env::Env;
use crate::store::Need;
use crate::time::MILLISECOND;
use crate::{Readiness, RecvMode, TcpError, TcpInfo, TcpOptions, TcpState};

/// A connection that lacks pool memory looks again this soon, and less often the longer it is idle.
const MIN_STARVED_RETRY: u64 = MILLISECOND;
const MAX_STARVED_RETRY: u64 = 200 * MILLISECOND;
/// Below `TCP_NOTSENT_LOWAT`, a write may cross the mark by this or by half the peer's window.
const NOTSENT_QUANTUM: u32 = 64 << 10;
/// Behind a shorter send queue, a write does not spend time on asking the pool about the next.
const LONG_QUEUE: u32 = 64 << 10;

impl Connection {
    #[inline(always)]
    pub fn send(
        &mut self,
        env: &mut Env<impl Ring>,
        data: &[IoSlice<'_>],
        more: bool,
    ) -> Result<usize, TcpError> {
        match data {
            [one] if self.send_message(env, one, more) => Ok(one.len()),
            _ => self.send_slices(env, data, more),
        }
    }

    #[inline(never)]
    fn send_slices(
        &mut self,
        env: &mut Env<impl Ring>,
        data: &[IoSlice<'_>],
        more: bool,
    ) -> Result<usize, TcpError> {
        let offered = data
            .iter()
            .fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
        let allowed = offered.min(self.send_room()?);
        let mut left = allowed;
        for slice in data {
            let part = &slice[..slice.len().min(left)];
            let written = self
                .snd
                .queue
                .write(&mut env.memory(), part, left, Need::Optional);
            left -= written;
            if written < part.len() {
                self.snd.starved = true;
                self.arm_starved(env);
                break;
            }
        }
        // If this write has made the pool low, the socket must stop reporting that it is writable.
        if self.snd.queue.len() >= LONG_QUEUE && !env.memory().can_take(Need::Optional) {
            self.snd.starved = true;
            self.arm_starved(env);
        }
        self.finish_send(env, offered, allowed - left, more)
    }

    pub fn send_span(
        &mut self,
        env: &mut Env<impl Ring>,
        data: Span,
        more: bool,
    ) -> Result<usize, TcpError> {
        let part = data.slice(0, self.send_room()?);
        // A span that nobody holds reads as empty.
        let part = part.slice(0, env.pool().bytes(part).len());
        if !part.is_empty() {
            let buf = env.ring.pool_mut().retain(part);
            self.snd.queue.push(&mut env.memory(), buf);
        }
        self.snd.borrows = true;
        self.finish_send(env, data.len(), part.len(), more)
    }

    #[inline(always)]
    fn send_room(&mut self) -> Result<usize, TcpError> {
        if !matches!(self.state, TcpState::Established | TcpState::CloseWait) {
            let otherwise = if self.is_opening() {
                TcpError::WouldBlock
            } else {
                TcpError::BrokenPipe
            };
            return Err(self.error.take().unwrap_or(otherwise));
        }
        let room = self
            .options
            .send_buffer
            .saturating_sub(self.snd.queue.len());
        let below_mark = self.options.notsent_lowat.saturating_sub(self.snd.unsent());
        Ok(match below_mark {
            0 => 0,
            _ if room <= below_mark => room,
            _ => room.min(self.past_mark(below_mark)),
        } as usize)
    }

    /// How much a write may take that starts this far below `TCP_NOTSENT_LOWAT`.
    #[cold]
    fn past_mark(&self, below_mark: u32) -> u32 {
        let congestion = self.congestion.window().saturating_sub(self.in_flight());
        // Bytes that the next flush can send do not count as unsent.
        let leaving = congestion
            .min(self.usable_window())
            .saturating_sub(self.snd.unsent());
        let quantum = NOTSENT_QUANTUM.min(self.snd.max_wnd / 2);
        let whole_segments = quantum - quantum % self.snd.mss;
        leaving + below_mark.max(whole_segments.max(quantum.min(self.snd.mss)))
    }

    #[inline(always)]
    fn finish_send(
        &mut self,
        env: &mut Env<impl Ring>,
        offered: usize,
        taken: usize,
        more: bool,
    ) -> Result<usize, TcpError> {
        if taken > 0 && taken == self.snd.queue.len() as usize {
            self.chrono.start(env.now);
        }
        // A writer that has to wait cannot complete the segment that it announced.
        self.snd.more = more && taken == offered;
        self.snd.unpushed = self.snd.more;
        if taken < offered || !self.is_writable() {
            self.snd.wants_room = true;
            self.clear_prediction();
        }
        self.schedule(env);
        if taken == 0 && offered > 0 {
            Err(TcpError::WouldBlock)
        } else {
            Ok(taken)
        }
    }

    /// Linux's threshold: a third of the buffer is free, and half of the unsent allowance.
    #[inline(always)]
    pub(super) fn is_writable(&self) -> bool {
        let queued = self.snd.queue.len();
        queued + queued / 2 <= self.options.send_buffer
            && queued < self.options.send_buffer
            && 2 * self.snd.unsent() < self.options.notsent_lowat
            && !self.snd.starved
    }

    /// Tells a waiting writer if there is room now.
    pub(super) fn offer_room(&mut self, env: &mut Env<impl Ring>) {
        if self.snd.starved {
            let need = if self.snd.queue.is_empty() {
                Need::Promised
            } else {
                Need::Optional
            };
            self.snd.starved = !env.memory().can_take(need);
        }
        if self.is_writable() {
            self.snd.wants_room = false;
            if self.snd.limit == Some(Limit::SendBuffer) {
                self.set_limit(None, env.now);
            }
            self.raise(env, Readiness::WRITABLE);
        }
    }

    #[cold]
    pub(super) fn arm_starved(&mut self, env: &mut Env<impl Ring>) {
        if !self.timers.is_set(Timer::Starved) {
            let wait =
                ((env.now - self.last_heard) / 4).clamp(MIN_STARVED_RETRY, MAX_STARVED_RETRY);
            self.arm(env, Timer::Starved, env.now + wait);
        }
    }

    pub(super) fn retry_starved(&mut self, env: &mut Env<impl Ring>) {
        if self.snd.starved {
            self.offer_room(env);
        }
        let need = if self.rcv.queue.len() < self.options.recv_lowat {
            Need::Essential
        } else {
            Need::Optional
        };
        if self.window.starved && env.memory().can_take(need) {
            self.window.starved = false;
            self.ack_soon(env);
        }
        if self.snd.starved || self.window.starved {
            self.arm_starved(env);
        }
    }

    #[inline(always)]
    pub fn recv(
        &mut self,
        env: &mut Env<impl Ring>,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> Result<usize, TcpError> {
        if self.rcv.queue.is_empty() {
            return self.end_of_stream().map(|()| 0);
        }
        match (&mut *into, mode) {
            ([one], RecvMode::Consume)
                if self.rcv.queue.is_whole() && one.len() >= self.rcv.queue.len() as usize =>
            {
                let (buf, pool) = (self.rcv.queue.take_whole(), env.ring.pool_mut());
                let (bytes, len) = (pool.bytes(buf.span()), buf.len());
                one[..bytes.len()].copy_from_slice(bytes);
                pool.release(buf);
                self.on_read(env, len as u32);
                Ok(len)
            }
            _ => Ok(self.recv_slices(env, into, mode)),
        }
    }

    #[inline(never)]
    fn recv_slices(
        &mut self,
        env: &mut Env<impl Ring>,
        into: &mut [IoSliceMut<'_>],
        mode: RecvMode,
    ) -> usize {
        let len = if mode == RecvMode::Discard {
            let room = into
                .iter()
                .fold(0, |sum: usize, slice| sum.saturating_add(slice.len()));
            room.min(self.rcv.queue.len() as usize) as u32
        } else {
            self.rcv.queue.read(&env.memory(), into)
        };
        if mode != RecvMode::Peek {
            self.rcv.queue.advance(&mut env.memory(), len);
            self.on_read(env, len);
        }
        len as usize
    }

    pub fn recv_buf(&mut self, env: &mut Env<impl Ring>) -> Result<Option<Buf>, TcpError> {
        let Some(buf) = self.rcv.queue.pop(&mut env.chunks) else {
            return self.end_of_stream().map(|()| None);
        };
        self.on_read(env, buf.len() as u32);
        Ok(Some(buf))
    }

    #[inline]
    pub fn peek_span(&mut self, env: &Env<impl Ring>, offset: u32) -> Span {
        let left = self.rcv.queue.len().saturating_sub(offset);
        (self.rcv.queue.seek(&env.chunks, offset, left).next()).unwrap_or_default()
    }

    #[inline]
    pub fn discard(&mut self, env: &mut Env<impl Ring>, len: u32) {
        let len = len.min(self.rcv.queue.len());
        if len > 0 {
            self.rcv.queue.advance(&mut env.memory(), len);
            self.on_read(env, len);
        }
    }

    /// What a read of an empty queue finds. A FIN outranks a later error.
    #[inline]
    fn end_of_stream(&mut self) -> Result<(), TcpError> {
        if !self.rcv.shutdown {
            return Err(TcpError::WouldBlock);
        }
        self.error
            .take_if(|_| !self.rcv.fin_received)
            .map_or(Ok(()), Err)
    }

    pub fn take_error(&mut self) -> Option<TcpError> {
        self.error.take().or_else(|| self.soft_error.take())
    }

    #[inline]
    pub fn readiness(&self) -> Readiness {
        let mut ready = Readiness::empty();
        if self.is_opening() {
            return ready;
        }
        ready.set(Readiness::READABLE, self.rcv.shutdown || self.is_readable());
        ready.set(Readiness::WRITABLE, self.snd.shutdown || self.is_writable());
        ready.set(Readiness::READ_HANG_UP, self.rcv.shutdown);
        ready.set(Readiness::HANG_UP, self.rcv.shutdown && self.snd.shutdown);
        ready.set(Readiness::ERROR, self.error.is_some());
        ready.set(Readiness::FINISHED, self.is_finished());
        ready.set(Readiness::URGENT, self.rcv.urgent);
        ready
    }

    pub fn set_options(&mut self, env: &mut Env<impl Ring>, options: &TcpOptions) {
        self.clear_prediction();
        let (was_readable, old) = (
            self.is_readable(),
            std::mem::replace(&mut self.options, Settings::new(options)),
        );
        let new = self.options;
        self.congestion.algorithm = options.congestion;
        self.fit_low_water_mark();
        if new.keepalive != old.keepalive {
            self.arm_keepalive(env);
        }
        if self.is_opening() || self.is_finished() {
            return;
        }
        if new.max_pacing_rate != old.max_pacing_rate {
            self.release_at = 0;
        }
        if (new.nodelay && !old.nodelay) || (old.cork && !new.cork) {
            self.push(env);
        }
        if new.quickack && self.timers.is_set(Timer::Ack) {
            self.ack_soon(env);
        }
        if !was_readable && self.is_readable() {
            self.raise(env, Readiness::READABLE);
        }
        self.snd.wants_room |= !self.is_writable();
        if self.snd.wants_room {
            self.offer_room(env);
        }
        if new.recv_buffer > old.recv_buffer || new.recv_lowat > old.recv_lowat {
            self.announce_window(env);
        }
        self.schedule(env);
    }

    #[inline(always)]
    pub fn info(&self, env: &Env<impl Ring>, now: u64) -> TcpInfo {
        let time = Duration::from_nanos;
        TcpInfo {
            state: self.state,
            unread: self.rcv.queue.len(),
            unacked: self.snd.queue.len(),
            unsent: self.snd.unsent(),
            mss: self.snd.mss,
            pmtu: self.path_mtu,
            cwnd: self.congestion.window(),
            ssthresh: self.congestion.ssthresh,
            congestion: self.congestion_state(),
            sacked: self.scoreboard.sacked + self.recovery.duplicates * self.snd.mss,
            lost: self.scoreboard.lost,
            resent: if self.is_loss_free() {
                0
            } else {
                self.scoreboard.resent(&env.sent)
            },
            reordering: self.rack.extent.into(),
            snd_wnd: self.snd.wnd,
            rcv_wnd: self.open_window(),
            srtt: time(self.rtt.smoothed),
            rttvar: time(self.rtt.variation),
            min_rtt: time(self.rtt.min),
            rto: time(self.rtt.rto()),
            backoff: self.rtt.backoff.into(),
            last_data_sent: time(now - self.snd.last_sent),
            last_data_received: time(now - self.rcv.last_data),
            busy: self.busy_time(now),
            window_limited: self.limited_time(Limit::PeerWindow, now),
            buffer_limited: self.limited_time(Limit::SendBuffer, now),
            segments_in: self.totals.segments_in,
            segments_out: self.totals.segments_out,
            retransmitted: self.retransmitted,
            bytes_acked: self.totals.bytes_acked,
            bytes_received: self.totals.bytes_received,
        }
    }
}
