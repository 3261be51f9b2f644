//! The ring's [`FlowRules`].

use std::io;
use std::sync::Arc;

use super::bounce::BounceBuffers;
use super::{Mlx5Ring, keys};
use crate::{Flow, FlowRules, RuleDelegate, RuleState, SteeringUpdates};

impl FlowRules for Mlx5Ring {
    fn prepare(&mut self, flow: &Flow) -> bool {
        self.rules.prepare(flow, self.is_proven())
    }

    fn steer_soon(&mut self, flow: &Flow) -> io::Result<()> {
        self.steer_flow(flow, true)
    }

    fn state(&self, flow: &Flow) -> RuleState {
        let steered = self.rules.state(flow);
        RuleState {
            is_pending: self.rules.is_pending(flow),
            is_exclusive: steered.is_some_and(|(_, takes)| takes),
            misses_icmp: self.rules.misses_icmp(flow),
            tag: steered.map(|(tag, _)| tag),
        }
    }

    fn updates(&self) -> Option<SteeringUpdates> {
        self.rules.updates(self.is_proven())
    }

    fn prepare_to_drop_privileges(&mut self) -> io::Result<()> {
        self.rules.installer().keep_tables(&keys::permit()?);
        if self.bounce.is_none() {
            let too_small = || io::Error::other("the pool's limit is too small");
            self.bounce = Some(BounceBuffers::new(&mut self.pool).ok_or_else(too_small)?);
        }
        let _permit = keys::permit()?;
        (self.ports.iter_mut()).try_for_each(|port| Ok(port.keys.register_pool(&self.pool)?))
    }

    fn delegate(&mut self, delegate: Arc<dyn RuleDelegate>) {
        self.rules.installer().delegate_to(delegate);
        self.rules.forget_prepared();
    }

    fn delegate_connections(&mut self, delegate: Arc<dyn RuleDelegate>) {
        self.rules.installer().delegate_connections_to(delegate);
    }
}
