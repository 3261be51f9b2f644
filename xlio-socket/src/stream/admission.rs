//! Keeping an adopted connection within the host's policy.

use xlio_host::Shadow;
use xlio_host::policy::{Direction, Refusal, Release, Request, Review};
use xlio_netstack::Path;

use super::Stream;
use crate::clock;

impl Stream {
    pub(crate) fn refusal<'a>(&self, review: &'a Review) -> Option<&'a Refusal> {
        self.admitted?.refusal(review)
    }

    /// Asks again if it is blocked, or if an option has changed what the policy sees of it.
    pub(super) fn renew_admission(&mut self, shadow: Shadow<'_>) -> Result<(), Refusal> {
        let (index, carrier) = (self.interface.index(), self.interface.name.carrier());
        let request = Request::new(shadow, self.key, index, Direction::Both, carrier);
        if self.admitted.is_none_or(|it| it.request != request) {
            let admitted = self.runtime.admit(shadow, request)?;
            self.release(Release::Returned);
            self.admitted = Some(admitted);
            self.set_blocked(false);
        }
        Ok(())
    }

    /// Stops all of its packets. Repair mode cannot connect a socket that has no route, so such a
    /// connection waits in the stack, as it would in the kernel.
    pub(crate) fn block(&mut self) {
        self.release(Release::Returned);
        self.set_blocked(true);
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.path.blocked
    }

    fn set_blocked(&mut self, blocked: bool) {
        let mut path = self.path;
        path.blocked = blocked;
        self.set_path(path);
    }

    pub(super) fn set_path(&mut self, path: Path) {
        if std::mem::replace(&mut self.path, path) != path
            && let Ok(mut engine) = self.engine()
        {
            let now = clock::now();
            engine.stack.tcp(self.id).set_path(now, path);
            engine.flush(now);
        }
    }

    pub(super) fn release(&mut self, how: Release) {
        if let Some(admitted) = self.admitted.take() {
            self.runtime.release(admitted, how);
        }
    }
}
