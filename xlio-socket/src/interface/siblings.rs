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
    /// That of the further ones, if the first has the best back end for the interface.
    backend: Mutex<Option<Backend>>,
}

impl Interface {
    /// Each of an interface's queues takes AF_XDP sockets of one fill ring only, which threads would have
    /// to share. So the first engine alone has `xdp`, and the others get `packet`.
    pub(super) fn note_backend(&self, first: Backend) {
        if self.engine_number == 0 {
            *lock(&self.siblings.backend) = match first {
                Backend::Mlx5 => Some(Backend::Mlx5),
                _ => (!self.is_on_adapter()).then_some(Backend::Packet),
            };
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
        self.index() != 0 || self.is_opening.load(Relaxed)
    }

    /// Opens a further engine, or begins to.
    pub(crate) fn open_sibling(&self, link: &Link) -> Result<(), Reason> {
        if !self.has_ring() {
            self.check_limit(link)?;
        }
        if self.context.options.prefers_faster_path() {
            self.open_in_background(link)?;
        }
        self.open(link).map(drop)
    }
}
