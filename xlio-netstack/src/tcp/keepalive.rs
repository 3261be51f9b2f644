//! Probes an idle connection (RFC 9293 section 3.8.4).

use xlio_ring::Ring;

use super::Connection;
use super::timers::Timer;
use crate::env::Env;

impl Connection {
    pub(super) fn arm_keepalive(&mut self, env: &mut Env<impl Ring>) {
        match self
            .options
            .keepalive
            .filter(|_| !self.is_opening() && !self.is_finished())
        {
            Some(keepalive) => self.arm(env, Timer::Keepalive, self.last_heard + keepalive.idle()),
            None => self.timers.clear(Timer::Keepalive),
        }
    }

    pub(super) fn on_keepalive_timeout(&mut self, env: &mut Env<impl Ring>) {
        let Some(keepalive) = self.options.keepalive else {
            return;
        };
        let (idle, silence) = (keepalive.idle(), env.now - self.last_heard);
        if self.snd.outstanding() > 0 || self.snd.has_unsent() {
            // The retransmission timer is watching the peer.
            return self.arm(env, Timer::Keepalive, env.now + idle);
        }
        if silence < idle {
            return self.arm(env, Timer::Keepalive, self.last_heard + idle);
        }
        let dead = match self.options.user_timeout {
            Some(timeout) => self.keepalives > 0 && silence >= timeout.get(),
            None => self.keepalives >= keepalive.probes,
        };
        if dead {
            self.send_reset(env);
            return self.give_up(env);
        }
        self.keepalives = self.keepalives.saturating_add(1);
        self.acks.probe_due = true;
        self.schedule(env);
        self.arm(env, Timer::Keepalive, env.now + keepalive.interval());
    }
}
