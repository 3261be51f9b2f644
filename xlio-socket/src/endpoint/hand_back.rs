//! When a socket returns to the kernel.

use std::sync::Arc;

use xlio_host::Severity;
use xlio_host::policy::{Cause, Review};
use xlio_netstack::Readiness;

use super::{Endpoint, Held, Locked, Path};
use crate::call_stack::with_room;
use crate::{Reason, local};

pub(super) const URGENT: Reason = Reason::lasting("its peer sent urgent data");

impl Locked<'_> {
    /// Makes the shadow the live socket. A connection that the kernel will not take is reset.
    pub fn hand_back(&mut self, reason: Reason) {
        self.recall();
        self.held.hand_back(reason, true);
    }

    /// [`Held::withdraw`], for the program's calls.
    pub(super) fn withdraw(&mut self, reason: Reason) -> bool {
        self.recall();
        self.held.withdraw(reason, true)
    }
}

impl Held<'_> {
    /// Hands back a socket whose reads will still come through us. False for a same-host stream whose
    /// peer is stopped or dead: that follows once the peer's bytes are read, and until then any call
    /// but a read may go to the shadow.
    pub(super) fn withdraw(&mut self, reason: Reason, must: bool) -> bool {
        let reason = match self.split() {
            Some((shadow, Path::Local(stream), _)) => with_room(|| stream.withdraw(shadow, reason)),
            _ => Some(reason),
        };
        let Some(reason) = reason else {
            // A writer that waits for room in the ring now sends through the kernel.
            self.endpoint.watchers.notify(Readiness::WRITABLE);
            return false;
        };
        self.hand_back(reason, must);
        true
    }

    pub(super) fn hand_back(&mut self, reason: Reason, must: bool) {
        with_room(|| self.move_to_kernel(reason, must));
    }

    fn move_to_kernel(&mut self, reason: Reason, must: bool) {
        let was_ours = self.path.is_ours();
        let (mut reason, record) = (reason, self.final_record());
        match self.split() {
            Some((shadow, Path::Stream(stream), _)) => match stream.hand_back(shadow) {
                Ok(()) => {}
                // With no keeper left, a connection that hears nothing would wait for ever.
                Err(error)
                    if !must
                        && error.severity != Severity::Lost
                        && (reason != Reason::NOT_RECEIVING
                            || error.severity != Severity::Denied) =>
                {
                    return;
                }
                Err(error) => {
                    tracing::error!(
                        "{stream} is lost: {reason}, and the kernel would not take it back: {error}"
                    );
                    stream.abort(shadow);
                    reason = Reason::lasting("it was lost");
                }
            },
            Some((shadow, Path::Datagrams(datagrams), _)) => datagrams.hand_back(shadow),
            Some((shadow, Path::Local(stream), _)) => {
                let intact = stream.hand_back(shadow, false);
                if !intact {
                    reason = Reason::lasting(
                        "it was reset, since its peer died or misbehaved with bytes under way",
                    );
                }
            }
            Some((_, Path::Foreign(..), _)) => return,
            _ => {}
        }
        if was_ours {
            self.endpoint.runtime.file_socket(record);
            self.countdown = self.endpoint.runtime.options.adopt_after;
        }
        if was_ours || reason.is_lasting() {
            self.stay(reason);
        }
        if was_ours {
            self.holders
                .iter()
                .for_each(|holders| holders.set_adopted(false));
            // The kernel finishes a close that we had begun.
            if self.blocked == 0 {
                self.finish_close();
            }
        }
    }
}

/// Housekeeping's calls.
impl Endpoint {
    pub(crate) fn try_hand_back(self: &Arc<Self>, reason: &Reason) {
        self.hold().withdraw(reason.clone(), false);
    }

    /// Acts on an event that no call of the program may be there to see.
    pub(crate) fn attend(self: &Arc<Self>) {
        let mut held = self.hold();
        let readiness = held.readiness();
        if self.is_closed() && (held.shadow().is_none() || readiness.contains(Readiness::FINISHED))
        {
            held.finish_close();
        } else if !self.is_closed() {
            held.hand_back(URGENT, true);
        }
    }

    /// Acts on news from a same-host stream's peer or shadow.
    pub(crate) fn attend_local(self: &Arc<Self>) {
        let mut held = self.hold();
        if let Some((shadow, Path::Local(stream), _)) = held.split() {
            match stream.attend(shadow) {
                Some(news) => self.watchers.notify(news),
                None => _ = held.withdraw(local::WITHDRAWN, true),
            }
        }
    }

    /// Says whether a same-host stream is to be examined again.
    pub(crate) fn examine_local(self: &Arc<Self>) -> bool {
        let mut held = self.hold();
        let Some((shadow, Path::Local(stream), _)) = held.split() else {
            return false;
        };
        stream.examine(shadow).unwrap_or_else(|reason| {
            held.withdraw(reason, true);
            false
        })
    }

    /// Looks for signs that it is better off on the kernel.
    pub(crate) fn examine(self: &Arc<Self>) {
        let mut held = self.hold();
        let examined = match held.split() {
            Some((shadow, Path::Stream(stream), _)) => stream.examine(shadow),
            Some((shadow, Path::Datagrams(datagrams), choices)) => match datagrams.release_idle() {
                true => datagrams.follow(self, shadow, choices),
                false => Ok(()),
            },
            _ => Ok(()),
        };
        if let Err(reason) = examined {
            held.hand_back(reason, false);
        }
    }

    /// Returns to the kernel whatever a review has refused.
    pub(crate) fn follow_policy(self: &Arc<Self>, review: &Review) {
        let mut held = self.hold();
        let refusal = match &mut held.path {
            Path::Stream(stream) => stream.refusal(review),
            Path::Local(stream) => stream.refusal(review),
            Path::Datagrams(datagrams) => {
                if datagrams.release_refused(review) {
                    drop(held);
                    self.follow_network();
                }
                return;
            }
            _ => None,
        };
        let Some(refusal) = refusal else { return };
        // One that is blocked waits for the policy to allow it, which needs the policy to be readable.
        held.withdraw(refusal.clone().into(), refusal.cause == Cause::Unreadable);
        if let Path::Stream(stream) = &mut held.path {
            stream.block();
        }
    }

    /// Follows a change of routes, addresses, links or neighbours.
    pub(crate) fn follow_network(self: &Arc<Self>) {
        let mut held = self.hold();
        let followed = match held.split() {
            Some((shadow, Path::Stream(stream), _)) => stream.reroute(shadow),
            Some((shadow, Path::Datagrams(datagrams), choices)) => {
                datagrams.follow(self, shadow, choices)
            }
            _ => Ok(()),
        };
        if let Err(reason) = followed {
            held.hand_back(reason, false);
        }
    }
}
