//! Watching the peer's [flag](crate::flag) go from lowered to a step.

use std::time::{Duration, Instant};

use xlio_host::{LocalPeer, Shadow};

use crate::flag::{Form, Step, TIMER_LIFE};
use crate::identity::Ends;

/// It reports only a change that has happened since it was made.
pub(crate) struct Watch {
    pub(crate) ends: Ends,
    has_seen_lowered: bool,
    /// An earlier reading of the kernel's table does not count.
    since: Instant,
    /// From then on, the peer's keepalive timer might have come to show a step by itself.
    deadline: Option<Instant>,
}

impl Watch {
    pub(crate) fn new(ends: Ends) -> Self {
        Self {
            ends,
            has_seen_lowered: false,
            since: Instant::now(),
            deadline: None,
        }
    }

    pub(crate) fn has_seen_lowered(&self) -> bool {
        self.has_seen_lowered
    }

    /// Whether the pairing has to start again.
    pub(crate) fn has_expired(&self) -> bool {
        self.deadline.is_some_and(|it| it <= Instant::now())
    }

    /// The first look, to be repeated until it succeeds.
    pub(crate) fn sees_lowered(&mut self, shadow: Shadow<'_>) -> bool {
        let Some(peer) = self.find(shadow, Step::Lowered) else {
            return false;
        };
        // A timer that runs out starts again, from a value that a killed process may have left.
        let life = |left: Duration| match left.is_zero() {
            true => TIMER_LIFE,
            false => left.min(TIMER_LIFE),
        };
        self.deadline = peer.keepalive.map(|left| self.since + life(left));
        (self.has_seen_lowered, self.since) = (true, Instant::now());
        true
    }

    /// Whether a holder of the peer's socket has raised the flag to this step since it was seen lowered.
    pub(crate) fn sees(&self, shadow: Shadow<'_>, step: Step) -> bool {
        self.has_seen_lowered && self.find(shadow, step).is_some() && !self.has_expired()
    }

    fn find(&self, shadow: Shadow<'_>, step: Step) -> Option<LocalPeer> {
        let is_step = |it: &LocalPeer| it.established && Step::of(it) == Some(step);
        match self.ends.form {
            Form::Timer => shadow.peer_in_proc(self.since, is_step).ok()?,
            Form::Options => shadow.local_peer().ok()?.filter(is_step),
        }
    }
}
