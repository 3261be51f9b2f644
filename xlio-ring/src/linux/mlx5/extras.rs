//! What [`AnyRing`] offers for the sake of `mlx5`. On other back ends these have nothing to do.

use std::io;
use std::sync::Arc;

use super::bounce::BounceBuffers;
use super::{Chores, Mlx5Ring, RuleDelegate, keys};
use crate::linux::{AnyRing, Inner};
use crate::{Flow, Ring};

impl AnyRing {
    /// The interfaces that `mlx5` serves: NVIDIA adapters' own, their VLANs, and their bonds in place
    /// of those bonds' members. Without RDMA devices this costs one system call.
    pub fn mlx5_interfaces() -> Vec<String> {
        xlio_verbs::topology::mlx5_interfaces()
    }

    /// For a caller whose fork handler waits for the threads that use rings: see
    /// [`xlio_verbs::fork`]. While another thread forks, opening then gives
    /// [`Forking`](crate::OpenError::Forking), and steering and registering `WouldBlock`.
    pub fn guard_forks() {
        xlio_verbs::fork::guard();
    }

    fn mlx5(&self) -> Option<&Mlx5Ring> {
        match &self.0 {
            Inner::Mlx5(ring) => Some(ring),
            _ => None,
        }
    }

    /// Whether [`Ring::steer`] would return without waiting for firmware. If not, it will once the
    /// [chores](Self::chores) are done, for ten seconds. A unicast UDP flow is ready for
    /// [`steer_soon`](Self::steer_soon) instead, once the ring has shown that it can receive. Its
    /// copies end with that answer: discard those in the ring before steering it.
    ///
    /// Meanwhile the ring gets copies of the flow's frames. After steering, the kernel gets copies
    /// until the ring has received something and the chores are done again: see [`Self::takes`].
    pub fn prepare(&self, flow: &Flow) -> bool {
        self.mlx5()
            .is_none_or(|ring| ring.rules.prepare(flow, ring.is_proven()))
    }

    /// [`Ring::steer`] that leaves the wait for firmware to the [chores](Self::chores). The kernel
    /// has the flow while it [is pending](Self::is_pending), and while its rule is refused.
    /// A multicast group's rule is made at once, unless it was [prepared](Self::prepare).
    pub fn steer_soon(&mut self, flow: &Flow) -> io::Result<()> {
        match &mut self.0 {
            Inner::Mlx5(ring) => ring.steer_flow(flow, true),
            _ => self.steer(flow),
        }
    }

    /// Does what an `mlx5` ring needs CAP_IPC_LOCK and CAP_NET_RAW for, except steering. Call it
    /// before the process drops those, and [`delegate_rules`](Self::delegate_rules) before it steers.
    pub fn prepare_to_drop_privileges(&mut self) -> io::Result<()> {
        let Inner::Mlx5(ring) = &mut self.0 else {
            return Ok(());
        };
        ring.rules.installer().keep_tables(&keys::turn()?);
        if ring.bounce.is_none() {
            let too_small = || io::Error::other("the pool's limit is too small");
            ring.bounce = Some(BounceBuffers::new(&mut ring.pool).ok_or_else(too_small)?);
        }
        let _turn = keys::turn()?;
        (ring.ports.iter_mut()).try_for_each(|port| Ok(port.keys.cover(&ring.pool)?))
    }

    /// From now on `delegate` makes an `mlx5` ring's rules. Nothing is [prepared](Self::prepare) any
    /// more: steering waits for the firmware, and the kernel keeps the flow, or for TCP its copy,
    /// until the ring has received a frame. Multicast is not ready before that.
    pub fn delegate_rules(&mut self, delegate: Arc<dyn RuleDelegate>) {
        if let Some(ring) = self.mlx5() {
            ring.rules.installer().delegate_to(delegate);
            ring.rules.forget_prepared();
        }
    }

    /// Whether the ring gets no ICMP errors about a steered TCP flow, because the adapter has refused
    /// that rule. Such a connection does not learn of a smaller path MTU.
    pub fn misses_icmp(&self, flow: &Flow) -> bool {
        self.mlx5().is_some_and(|ring| ring.rules.misses_icmp(flow))
    }

    /// Whether a flow that was [steered soon](Self::steer_soon) still waits for the chores.
    pub fn is_pending(&self, flow: &Flow) -> bool {
        self.mlx5().is_some_and(|ring| ring.rules.is_pending(flow))
    }

    /// The slow work that is due, if any is.
    pub fn chores(&self) -> Option<Chores> {
        self.mlx5()
            .and_then(|ring| ring.rules.chores(ring.is_proven()))
    }

    /// Whether the kernel sees nothing of this steered flow now.
    pub fn takes(&self, flow: &Flow) -> bool {
        match self.mlx5() {
            Some(ring) => ring.rules.state(flow).is_some_and(|(_, takes)| takes),
            None => self.capabilities().exclusive,
        }
    }

    /// The [tag](crate::RxPiece::flow_tag) on a steered flow's frames, if the device tags them.
    /// It is 0 while the kernel gets copies.
    pub fn flow_tag(&self, flow: &Flow) -> Option<u32> {
        Some(self.mlx5()?.rules.state(flow)?.0)
    }

    /// Follows a bond's failover and the system's clock, and adapts interrupt moderation.
    ///
    /// Call it about twice a second, and when a link changes. It opens no descriptor.
    pub fn tend(&mut self) {
        if let Inner::Mlx5(ring) = &mut self.0 {
            ring.relax_filter();
            ring.follow_bond();
            ring.ports.iter_mut().for_each(super::Port::tend);
            ring.rules.expire();
        }
    }
}
