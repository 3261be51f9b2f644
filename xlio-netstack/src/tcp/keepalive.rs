//! Probes an idle connection (RFC 9293 section 3.8.4).

use xlio_ring::Ring;

use super::Connection;
use super::timers::Timer;
use crate::env::Env;
use crate::time::{MILLISECOND, nanos};

impl Connection {
    pub(super) fn arm_keepalive(&mut self, env: &mut Env<impl Ring>) {
        match self
            .options
            .keepalive
            .filter(|_| !self.is_opening() && !self.is_finished())
        {
            Some(keepalive) => self.arm(
                env,
                Timer::Keepalive,
                self.last_heard + nanos(keepalive.idle),
            ),
            None => self.timers.clear(Timer::Keepalive),
        }
    }

    pub(super) fn on_keepalive_timeout(&mut self, env: &mut Env<impl Ring>) {
        let Some(keepalive) = self.options.keepalive else {
            return;
        };
        let (idle, silence) = (
            nanos(keepalive.idle).max(MILLISECOND),
            env.now - self.last_heard,
        );
        if self.snd.outstanding() > 0 || self.snd.has_unsent() {
            // The retransmission timer is watching the peer.
            return self.arm(env, Timer::Keepalive, env.now + idle);
        }
        if silence < idle {
            return self.arm(env, Timer::Keepalive, self.last_heard + idle);
        }
        let dead = match self.options.user_timeout {
            Some(timeout) => self.timers.keepalives > 0 && silence >= nanos(timeout),
            None => u32::from(self.timers.keepalives) >= keepalive.probes.min(u8::MAX.into()),
        };
        if dead {
            self.send_reset(env);
            return self.give_up(env);
        }
        self.timers.keepalives = self.timers.keepalives.saturating_add(1);
        self.acks.probe_due = true;
        self.wake(env);
        self.arm(
            env,
            Timer::Keepalive,
            env.now + nanos(keepalive.interval).max(MILLISECOND),
        );
    }
}
