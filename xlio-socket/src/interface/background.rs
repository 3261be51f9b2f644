//! Having the keeper open a ring while the program goes on.
//!
//! Linux takes some tens of milliseconds over it. A thread of ours could not do it, since the program
//! counts on getting the lowest free descriptor.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use xlio_host::sync::lock;
use xlio_host::{Host, Link, clock};
use xlio_netstack::Instant;
use xlio_ring::{AnyRing, Backend};

use super::Interface;
use crate::Reason;

/// How long a ring is kept without a socket.
const IDLE: Duration = Duration::from_secs(5);

impl Interface {
    /// Whether it lacks a ring, and the keeper can open the best one. The queues of `mlx5` and of
    /// zero-copy `xdp` lie in the memory of the process that opens them.
    pub(crate) fn could_open_in_background(&self, link: &Link) -> bool {
        self.index() == 0
            && match self.name.backend {
                Some(Backend::Xdp) => AnyRing::has_only_generic_xdp(link.index),
                _ => !self.is_on_adapter(),
            }
    }

    /// Takes the next step towards a ring without waiting, and refuses until there is one. Where the
    /// keeper cannot help, it leaves the work to [`open`](Self::open).
    pub(crate) fn open_in_background(&self, link: &Link) -> Result<(), Reason> {
        if !self.could_open_in_background(link) || !link.running {
            return Ok(());
        }
        let slot = self.lock();
        if slot.is_some() || lock(&self.backoff).check(clock::now()).is_err() {
            return Ok(());
        }
        if self.opening.load(Relaxed) == link.index {
            drop(slot);
            return self.continue_opening();
        }
        self.cancel_opening();
        let options = self.ring_options(link.index);
        if (self.context.host.agent().begin_ring(self.number, &options)).is_err() {
            return Ok(());
        }
        self.opening.store(link.index, Relaxed);
        self.siblings.rings.fetch_add(1, Relaxed);
        Err(Reason::RingOpening)
    }

    /// The same, if the keeper has begun.
    pub(crate) fn continue_opening(&self) -> Result<(), Reason> {
        if self.opening.load(Relaxed) == 0 {
            return Ok(());
        }
        let (mut slot, host) = (self.lock(), &self.context.host);
        let index @ 1.. = self.opening.load(Relaxed) else {
            return Ok(());
        };
        let taken = (host.agent()).take_ring(self.number, &self.ring_options(index));
        match taken {
            Err(_) => return Ok(()),
            // That leaves less for the call that adopts.
            Ok(None) => _ = host.agent().open_checkpoints(),
            Ok(Some(ring)) => match host.link(&self.name.name) {
                Ok(link) if link.index == index => {
                    self.end_opening();
                    self.install(&mut slot, self.make_engine(ring, &link, true));
                }
                _ => self.cancel_opening(),
            },
        }
        // A call that has mapped the ring has done its share.
        Err(Reason::RingOpening)
    }

    /// Closes a `packet` ring that has long had no socket, if the keeper can open the next. Its filters
    /// run on each of the host's frames, and it takes a place that another process may want.
    pub(crate) fn close_if_idle(&self, now: Instant) {
        let is_idle = self.engine().is_some_and(|mut engine| {
            if !engine.owners.is_empty() {
                engine.last_used = now;
            }
            clock::between(engine.last_used, now) >= IDLE
                && engine.keeper_ring().is_some()
                && engine.ring().backend() == Backend::Packet
        });
        let reopens_in_background =
            self.context.options.prefers_faster_path() && self.name.backend != Some(Backend::Xdp);
        if is_idle && reopens_in_background && self.worker.is_none() && !self.is_on_adapter() {
            self.close_if_unused();
        }
    }

    /// Call with the engine's lock.
    pub(super) fn cancel_opening(&self) {
        if self.end_opening() {
            self.context.host.agent().close_ring(self.number);
        }
    }

    /// Says whether a ring was on its way.
    fn end_opening(&self) -> bool {
        let was_opening = self.opening.swap(0, Relaxed) != 0;
        self.siblings.rings.fetch_sub(was_opening.into(), Relaxed);
        was_opening
    }
}
