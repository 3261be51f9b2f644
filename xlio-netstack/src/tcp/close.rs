//! Closing, in good order or not (RFC 9293 section 3.6).

use std::net::Shutdown;

use xlio_ring::Ring;

use super::Connection;
use super::timers::{Timer, Timers};
use crate::env::Env;
use crate::store::Memory;
use crate::time::SECOND;
use crate::wire::tcp::{ACK, FIN, RST, SYN, Segment};
use crate::{TcpError, TcpState};

/// Twice the maximum segment lifetime, as Linux counts it. Also its `tcp_fin_timeout`.
const TIME_WAIT: u64 = 60 * SECOND;
/// How long a closed socket waits for the peer to take any more of its data.
const ORPHAN_TIMEOUT: u64 = 120 * SECOND;

impl Connection {
    pub fn shutdown(&mut self, env: &mut Env<impl Ring>, how: Shutdown) -> Result<(), TcpError> {
        self.clear_prediction();
        if self.is_finished() {
            return Err(TcpError::NotConnected);
        }
        if self.is_opening() {
            self.abort(env, Some(TcpError::Reset));
            return Ok(());
        }
        self.rcv.stopped |= how != Shutdown::Write;
        self.rcv.shutdown |= self.rcv.stopped;
        if how != Shutdown::Read {
            self.queue_fin(env);
        }
        self.raise_state(env);
        Ok(())
    }

    pub fn close(&mut self, env: &mut Env<impl Ring>, abort: bool) {
        self.clear_prediction();
        // RFC 2525 section 2.17: the peer must learn that its data was not read.
        let abort = abort || !self.rcv.queue.is_empty() || self.is_opening();
        self.rcv.queue.clear(&mut env.memory());
        (self.orphan, self.rcv.stopped, self.rcv.shutdown) = (true, true, true);
        if self.is_finished() {
            self.raise_state(env);
        } else if abort {
            self.abort(env, None);
        } else {
            self.queue_fin(env);
            self.arm_orphan(env);
        }
    }

    pub(super) fn abort(&mut self, env: &mut Env<impl Ring>, error: Option<TcpError>) {
        if !self.is_finished() && self.state != TcpState::SynSent {
            self.send_reset(env);
        }
        self.terminate(env, error);
    }

    fn queue_fin(&mut self, env: &mut Env<impl Ring>) {
        self.state = match self.state {
            TcpState::Established => TcpState::FinWait1,
            TcpState::CloseWait => TcpState::LastAck,
            _ => return,
        };
        self.snd.shutdown = true;
        self.schedule(env);
    }

    fn arm_orphan(&mut self, env: &mut Env<impl Ring>) {
        let timeout = if self.state == TcpState::FinWait2 {
            TIME_WAIT
        } else {
            ORPHAN_TIMEOUT
        };
        self.arm(env, Timer::Expire, env.now + timeout);
    }

    /// The peer has acknowledged something since the program ended its direction.
    pub(super) fn on_closing_progress(&mut self, env: &mut Env<impl Ring>) {
        if self.snd.fin_acked() {
            match self.state {
                TcpState::Closing => return self.enter_time_wait(env),
                TcpState::LastAck => return self.terminate(env, None),
                _ => self.state = TcpState::FinWait2,
            }
            self.raise_state(env);
        }
        if self.orphan {
            self.arm_orphan(env);
        }
    }

    pub(super) fn on_fin(&mut self, env: &mut Env<impl Ring>) {
        self.rcv.advance_to(self.rcv.nxt + 1);
        (self.rcv.fin_received, self.rcv.shutdown) = (true, true);
        self.drop_early_data(env);
        if self.state == TcpState::FinWait2 && self.options.leaves_time_wait {
            self.acks.due = false;
        } else {
            self.ack_soon(env);
        }
        self.state = match self.state {
            TcpState::FinWait2 => return self.enter_time_wait(env),
            TcpState::FinWait1 => TcpState::Closing,
            _ => TcpState::CloseWait,
        };
        self.raise_state(env);
    }

    fn enter_time_wait(&mut self, env: &mut Env<impl Ring>) {
        self.state = TcpState::TimeWait;
        self.drop_transfers(env);
        self.raise_state(env);
        self.arm_time_wait(env);
    }

    pub(super) fn arm_time_wait(&mut self, env: &mut Env<impl Ring>) {
        self.arm(env, Timer::Expire, env.now + TIME_WAIT);
    }

    /// Whether the segment belongs to a new connection on this flow (RFC 6191 section 2).
    pub fn yields_to(&self, segment: &Segment) -> bool {
        let newer = || match (segment.timestamp, self.timestamps.recent) {
            (Some(timestamp), Some(recent)) if timestamp.value != recent => {
                timestamp.value.wrapping_sub(recent) as i32 > 0
            }
            _ => segment.seq >= self.rcv.nxt,
        };
        match self.state {
            TcpState::Closed => true,
            TcpState::TimeWait => segment.flags & (SYN | ACK | RST | FIN) == SYN && newer(),
            _ => false,
        }
    }

    pub(super) fn on_reset(&mut self, env: &mut Env<impl Ring>) {
        let error = match self.state {
            TcpState::SynSent | TcpState::SynReceived => TcpError::Refused,
            TcpState::CloseWait => TcpError::BrokenPipe,
            _ => TcpError::Reset,
        };
        self.terminate(env, Some(error));
    }

    pub(super) fn on_expiry(&mut self, env: &mut Env<impl Ring>) {
        match self.state {
            TcpState::TimeWait | TcpState::FinWait2 => self.terminate(env, None),
            _ => self.abort(env, Some(TcpError::TimedOut)),
        }
    }

    /// Enters CLOSED. As in Linux, what was received in order can still be read.
    pub(super) fn terminate(&mut self, env: &mut Env<impl Ring>, error: Option<TcpError>) {
        let was_finished = self.is_finished();
        self.state = TcpState::Closed;
        self.error = error.or(self.error);
        (self.snd.shutdown, self.rcv.shutdown) = (true, true);
        if !self.snd.fin_acked() {
            (self.snd.nxt, self.snd.fin_sent) = (self.snd.una, false);
        }
        self.drop_transfers(env);
        if !was_finished {
            self.raise_state(env);
        }
    }

    /// Frees everything but the bytes that wait to be read, and stops all timers.
    pub(super) fn drop_transfers(&mut self, env: &mut Env<impl Ring>) {
        if !self.snd.queue.is_empty() {
            self.on_drained(env.now);
        }
        self.snd.queue.clear(&mut env.memory());
        self.pass_records(env);
        self.scoreboard.clear(&mut env.sent);
        self.drop_early_data(env);
        (self.timers, self.retries, self.keepalives) = (Timers::default(), 0, 0);
        env.wheel.cancel(self.key.index);
    }

    fn drop_early_data(&mut self, env: &mut Env<impl Ring>) {
        let memory = &mut Memory {
            pool: env.ring.pool_mut(),
            chunks: &mut env.chunks,
        };
        self.reassembly.clear(&mut env.runs, memory);
    }
}
