//! Bringing flows to the ring: by the ring itself, or by the keeper for a process without privileges.

use std::io;

use xlio_host::{Host, Severity};
use xlio_ring::{Flow, Ring, RuleState, SteeringUpdates, Transport};

use super::Engine;
use crate::Reason;

impl<R: Ring, H: Host> Engine<R, H> {
    /// From now on the keeper has a say in steering, and knows the ring by this number.
    pub fn steer_through_keeper(&mut self, ring: u32) {
        self.keeper_ring = Some(ring);
    }

    /// That number, if there is one.
    pub fn keeper_ring(&self) -> Option<u32> {
        self.keeper_ring
    }

    /// From now on the keeper makes the rules of TCP connections, on a ring that this process steers.
    pub fn steer_connections_through_keeper(&mut self, ring: u32) {
        self.keeper_connections = Some(ring);
    }

    /// Whether the keeper makes at least those rules.
    pub fn has_keeper_rules(&self) -> bool {
        self.keeper_ring.or(self.keeper_connections).is_some()
    }

    /// The ring's number, if the keeper has to know that this flow is steered.
    fn keeper_of(&self, flow: &Flow) -> Option<u32> {
        let is_connection = flow.transport == Transport::Tcp;
        (self.keeper_ring).or(self.keeper_connections.filter(|_| is_connection))
    }

    /// Whether a device has to make a rule for each flow.
    pub fn has_flow_rules(&mut self) -> bool {
        self.ring_mut().flow_rules().is_some()
    }

    /// Whether steering `flow` would not wait for a device. If it would, its rule is made meanwhile.
    pub fn prepare(&mut self, flow: &Flow) -> bool {
        let is_ready = (self.ring_mut().flow_rules()).is_none_or(|rules| rules.prepare(flow));
        if !is_ready {
            self.awaits_first_frame |= flow.transport == Transport::Udp;
            self.waker.wake_by_ref();
        }
        is_ready
    }

    /// Whether to try again with UDP flows that were not [ready](Self::prepare). True once for them.
    pub fn take_udp_retry(&mut self) -> bool {
        let is_due = self.awaits_first_frame && self.ring().stats().rx_frames > 0;
        self.awaits_first_frame &= !is_due;
        is_due
    }

    /// The rules that are due. Run them on another thread, without the engine.
    pub fn steering_updates(&mut self) -> Option<SteeringUpdates> {
        self.ring_mut().flow_rules()?.updates()
    }

    /// How far the rules of a steered flow have come.
    pub fn rule_state(&mut self, flow: &Flow) -> RuleState {
        let mut without_rules = RuleState::default();
        without_rules.is_exclusive = self.ring().capabilities().exclusive;
        (self.ring_mut().flow_rules()).map_or(without_rules, |rules| rules.state(flow))
    }

    /// Steers a flow, and leaves the wait for its rule to the [updates](Self::steering_updates).
    pub fn steer_soon(&mut self, flow: &Flow) -> io::Result<()> {
        let ring = self.ring_mut();
        match ring.flow_rules() {
            Some(rules) => rules.steer_soon(flow),
            None => ring.steer(flow),
        }
    }

    /// Steers one of `socket`'s flows to the ring.
    pub fn steer(&mut self, socket: H::Socket<'_>, flow: Flow) -> Result<(), Reason> {
        if let Some(ring) = self.keeper_ring {
            match self.host.steer(socket, ring, flow) {
                // The keeper is gone, and this process can open the next ring itself.
                Err(error) if error.severity == Severity::Denied && self.host.is_privileged() => {
                    let reason = Reason::RingFailed(error.message).into_transient();
                    self.retire(reason.clone());
                    return Err(reason);
                }
                steered => steered?,
            }
            if !self.has_flow_rules() {
                return Ok(());
            }
        } else if let Some(ring) = self.keeper_of(&flow) {
            // If the keeper is gone, the ring makes the rule itself.
            let _ = self.host.steer(socket, ring, flow);
        }
        // Only a caller that waits can be told that it has lost the right to make rules.
        let may_defer = || self.keeper_ring.is_none() && self.host.is_privileged();
        let steered = match flow.transport {
            Transport::Udp if may_defer() => self.steer_soon(&flow),
            _ => self.ring_mut().steer(&flow),
        };
        if self.rule_state(&flow).is_pending {
            self.waker.wake_by_ref();
        }
        steered.map_err(|error| {
            if let Some(ring) = self.keeper_of(&flow) {
                self.host.unsteer(ring, flow);
            }
            // Each rule in a device needs CAP_NET_RAW. The keeper opens the next ring.
            if error.kind() == io::ErrorKind::PermissionDenied
                && self.has_flow_rules()
                && !self.host.is_privileged()
            {
                self.retire(Reason::PrivilegesDropped);
            }
            Reason::Steering(error.to_string())
        })
    }

    /// Gives a flow back to the kernel.
    pub fn unsteer(&mut self, flow: Flow) {
        if (self.keeper_ring.is_none() || self.has_flow_rules())
            && let Err(error) = self.ring_mut().unsteer(&flow)
        {
            // The kernel would never hear this flow again.
            self.retire(Reason::RingFailed(error.to_string()));
        }
        if let Some(ring) = self.keeper_of(&flow) {
            self.host.unsteer(ring, flow);
            self.ring_mut().finish_unsteering(&flow);
        }
    }
}
