//! The further engines that busy threads get on an interface.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use xlio_host::sync::lock;
use xlio_host::{Agent, Link};
use xlio_ring::Backend;

use super::Interface;
use crate::Reason;

/// What the engines of one interface share.
#[derive(Default)]
pub(super) struct Siblings {
    /// Those that are open or on their way.
    pub(super) rings: AtomicU32,
    /// The back end of the first, if it is the best for the interface and allows further rings.
    backend: Mutex<Option<Backend>>,
}

impl Interface {
    /// An interface's queues take one AF_XDP socket each, and the device chooses a flow's queue. So all
    /// threads share the one `xdp` ring.
    pub(super) fn note_backend(&self, backend: Backend) {
        if self.engine_number == 0 {
            let is_repeatable = self.name.backend != Some(Backend::Xdp)
                && (backend == Backend::Mlx5 || !self.is_on_adapter());
            *lock(&self.siblings.backend) = is_repeatable.then_some(backend);
        }
    }

    /// The only back end that a further ring may have.
    pub(super) fn sibling_backend(&self) -> Option<Backend> {
        lock(&self.siblings.backend).filter(|_| self.engine_number > 0)
    }

    /// The keeper opens `packet` rings for a process without privileges, but no `mlx5` ring.
    pub(crate) fn may_have_siblings(&self) -> bool {
        let backend = *lock(&self.siblings.backend);
        backend.is_some_and(|it| it == Backend::Packet || Agent::is_privileged())
    }

    /// Whether its ring is open or on its way.
    pub(crate) fn has_ring(&self) -> bool {
        self.index() != 0 || self.opening.load(Relaxed) != 0
    }

    /// Opens a further engine, or takes the next step towards that.
    pub(crate) fn open_sibling(&self, link: &Link) -> Result<(), Reason> {
        if !self.has_ring() {
            self.check_crowding(link)?;
        }
        if self.context.options.prefers_faster_path() {
            self.open_in_background(link)?;
        }
        self.open(link).map(drop)
    }
}
