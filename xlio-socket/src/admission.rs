//! Asking the host's [policy](xlio_host::policy) whether a flow may leave the kernel.

use std::time::Duration;

use xlio_host::Shadow;
use xlio_host::policy::{Carrier, Refusal, Release, Request, Review, Ticket};
use xlio_ring::Backend;

use crate::{InterfaceName, Runtime, lock};

/// How often flows are held against the policy again. A change takes effect within this time and
/// that of the hand-backs.
pub(crate) const REVIEW_INTERVAL: Duration = Duration::from_millis(500);
/// The pause within a review of many flows, which lets others use the keeper.
pub(crate) const REVIEW_PAUSE: Duration = Duration::from_millis(1);

/// A flow that may bypass the kernel until a review refuses it. It must be released.
#[derive(Clone, Copy)]
pub(crate) struct Admitted {
    pub(crate) ticket: Ticket,
    pub(crate) request: Request,
}

impl Admitted {
    pub(crate) fn refusal<'a>(&self, review: &'a Review) -> Option<&'a Refusal> {
        review.refused.get(&self.ticket)
    }
}

impl InterfaceName {
    pub(crate) fn carrier(&self) -> Carrier {
        match self.backend {
            Some(Backend::Packet | Backend::Xdp) => Carrier::Ring,
            _ => Carrier::RingOrAdapter,
        }
    }
}

impl Runtime {
    pub(crate) fn admit(&self, shadow: Shadow<'_>, request: Request) -> Result<Admitted, Refusal> {
        if request.carrier != Carrier::SharedMemory {
            self.start_keeper_for_rings();
        }
        let ticket = lock(&self.agent).admit(shadow, &request)?;
        Ok(Admitted { ticket, request })
    }

    pub(crate) fn release(&self, admitted: Admitted, how: Release) {
        lock(&self.agent).release_flow(admitted.ticket, how);
    }

    /// As a namespace's init the program would have the keeper for a child, and its death ends both.
    fn start_keeper_for_rings(&self) {
        if !rustix::process::getpid().is_init() {
            self.start_keeper();
        }
    }
}
