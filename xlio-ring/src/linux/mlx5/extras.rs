//! What [`AnyRing`] offers for the sake of `mlx5`. On other back ends these have nothing to do.

use std::io;

use super::{Chores, Mlx5Ring};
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
            .is_none_or(|ring| ring.rules.prepare(flow, ring.stats().rx_frames > 0))
    }

    /// [`Ring::steer`] that leaves the wait for firmware to the [chores](Self::chores). The kernel
    /// has the flow while it [is pending](Self::is_pending), and while its rule is refused.
    /// A multicast group's rule is made at once, unless it was [prepared](Self::prepare).
    pub fn steer_soon(&mut self, flow: &Flow) -> io::Result<()> {
        match self.mlx5() {
            Some(ring) => ring.rules.steer(flow, true),
            None => self.steer(flow),
        }
    }

    /// Whether a flow that was [steered soon](Self::steer_soon) still waits for the chores.
    pub fn is_pending(&self, flow: &Flow) -> bool {
        self.mlx5().is_some_and(|ring| ring.rules.is_pending(flow))
    }

    /// The slow work that is due, if any is.
    pub fn chores(&self) -> Option<Chores> {
        self.mlx5()
            .and_then(|ring| ring.rules.chores(ring.stats().rx_frames > 0))
    }

    /// Whether the kernel sees nothing of this steered flow now.
    pub fn takes(&self, flow: &Flow) -> bool {
        match self.mlx5() {
            Some(ring) => ring.rules.state(flow).is_some_and(|(_, takes)| takes),
            None => self.capabilities().exclusive,
        }
    }

    /// The [tag](crate::RxPiece::flow_tag) on a steered flow's frames, if the device tags them.
    pub fn flow_tag(&self, flow: &Flow) -> Option<u32> {
        Some(self.mlx5()?.rules.state(flow)?.0)
    }

    /// Follows a bond's failover and the system's clock, and adapts interrupt moderation.
    ///
    /// Call it about twice a second, and when a link changes. It opens no descriptor.
    pub fn tend(&mut self) {
        if let Inner::Mlx5(ring) = &mut self.0 {
            ring.follow_bond();
            ring.ports.iter_mut().for_each(super::Port::tend);
            ring.rules.expire();
        }
    }
}
