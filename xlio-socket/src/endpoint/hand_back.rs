//! The moves back to the kernel.

use std::sync::Arc;

use xlio_host::{IfNoRoute, Severity, filter, repair};
use xlio_netstack::Readiness;
use xlio_ring::Transport;

use super::attempts::Attempts;
use super::state::State;
use super::{Endpoint, Locked};
use crate::Reason;
use crate::call_stack::on_large_stack;
use crate::owner::{IfRefused, Notice};

impl Endpoint {
    /// Has the housekeeping thread [hand it back](Locked::hand_back), for a `vfork` child whose
    /// descriptors may no longer be the parent's.
    pub fn hand_back_later(self: &Arc<Self>, reason: Reason) {
        (self.runtime.context).defer(self.clone(), Notice::HandBack(reason, IfRefused::Reset));
    }
}

impl Locked<'_> {
    /// Makes the shadow the live socket. A connection that the kernel will not take is reset.
    pub fn hand_back(&mut self, reason: Reason) {
        self.recall();
        self.try_hand_back(reason, IfRefused::Reset);
    }

    /// Hands back a socket whose reads will still come through us. False for a same-host stream whose
    /// peer is stopped or dead: that follows once the peer's bytes are read, and until then any call
    /// but a read may go to the shadow.
    pub(super) fn begin_hand_back(&mut self, reason: Reason) -> bool {
        self.recall();
        self.try_begin_hand_back(reason, IfRefused::Reset)
    }

    pub(super) fn try_begin_hand_back(&mut self, reason: Reason, if_refused: IfRefused) -> bool {
        let reason = match self.inner.split() {
            Some((shadow, State::Local(stream), _)) => {
                on_large_stack(|| stream.begin_hand_back(shadow, reason))
            }
            _ => Some(reason),
        };
        let Some(reason) = reason else {
            // A writer that waits for room in the ring now sends through the kernel.
            self.endpoint.watchers.notify(Readiness::WRITABLE);
            return false;
        };
        self.try_hand_back(reason, if_refused);
        true
    }

    pub(super) fn try_hand_back(&mut self, reason: Reason, if_refused: IfRefused) {
        if self.is_adopted() {
            on_large_stack(|| self.move_to_kernel(reason, if_refused));
        } else if reason.is_permanent() {
            on_large_stack(|| self.set_kernel_reason(reason));
        } else if reason == Reason::SharedWithProcess {
            self.suspend_offer();
        }
    }

    fn move_to_kernel(&mut self, mut reason: Reason, if_refused: IfRefused) {
        let record = self.final_record();
        match self.inner.split() {
            Some((shadow, State::Stream(stream), _)) => {
                let if_no_route = match if_refused {
                    IfRefused::Stay => IfNoRoute::Refuse,
                    IfRefused::Reset => IfNoRoute::Proceed,
                };
                if let Err(error) = stream.hand_back(shadow, if_no_route) {
                    // With no keeper left, a connection that hears nothing would wait for ever.
                    let is_hopeless = error.severity == Severity::Lost
                        || (reason == Reason::NotReceiving && error.severity == Severity::Denied);
                    if if_refused == IfRefused::Stay && !is_hopeless {
                        return;
                    }
                    tracing::error!(
                        "{stream} is lost: {reason}, and the kernel would not take it back: {error}"
                    );
                    stream.abort(shadow);
                    reason = Reason::Lost;
                }
            }
            Some((shadow, State::Datagrams(datagrams), _)) => {
                datagrams.hand_back(shadow);
                let has_received = datagrams.has_received();
                self.inner.config.has_received_datagrams |= has_received;
            }
            Some((shadow, State::Local(stream), _)) => {
                let is_intact = stream.hand_back(shadow, false);
                reason = if is_intact {
                    reason
                } else {
                    Reason::PeerFailed
                };
            }
            // Without a shadow there is nowhere to go. Its close goes on where it is.
            _ => return,
        }
        self.endpoint.runtime.file_socket(record);
        self.return_to_kernel(reason);
        // The kernel finishes a close that we had begun.
        if self.inner.blocked_calls == 0 {
            self.finish_close();
        }
    }

    fn return_to_kernel(&mut self, reason: Reason) {
        let attempts = Attempts::after(self.endpoint.runtime.options().adopt_after);
        self.enter(State::kernel(reason, attempts));
    }

    /// Has the process that adopted it hand it back, if that is another.
    pub(super) fn recall(&mut self) {
        // `exec` has failed, or a destructor runs late.
        self.stay();
        let inner = &mut *self.inner;
        let (Some(holders), State::Parent(_)) = (&inner.holders, &inner.state) else {
            return;
        };
        if holders.recall() {
            return self.return_to_kernel(Reason::SharedWithProcess);
        }
        tracing::error!("a socket is lost: {}", Reason::AdopterDied);
        match self.endpoint.transport {
            Transport::Tcp => inner.shadow().into_iter().for_each(repair::abandon),
            Transport::Udp => inner.shadow().into_iter().for_each(filter::detach),
        }
        self.return_to_kernel(Reason::AdopterDied);
    }
}
