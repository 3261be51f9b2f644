//! Steering that an adapter's firmware does, where each rule takes milliseconds to make.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{fmt, io};

use crate::Flow;

/// The [capability](crate::Ring::flow_rules) of a ring whose flows are steered by rules in a device.
///
/// [`Ring::steer`](crate::Ring::steer) waits for the rule. These calls leave that wait to another
/// thread, which runs the ring's [`SteeringUpdates`].
pub trait FlowRules {
    /// Whether `steer` would return without waiting. If not, it will once the updates have run, for
    /// ten seconds. A unicast UDP flow is ready for [`steer_soon`](Self::steer_soon) instead, once the
    /// ring has shown that it can receive. Its copies end with that answer: discard those in the ring
    /// before steering it.
    ///
    /// Meanwhile the ring gets copies of the flow's frames. After steering, the kernel gets copies
    /// until the ring has received something and the updates have run again.
    fn prepare(&mut self, flow: &Flow) -> bool;

    /// `steer` that leaves the wait to the updates. The kernel has the flow while its rule is pending
    /// or refused. A multicast group's rule is made at once, unless it was [prepared](Self::prepare).
    fn steer_soon(&mut self, flow: &Flow) -> io::Result<()>;

    /// How far a flow's rules have come.
    fn state(&self, flow: &Flow) -> RuleState;

    /// The slow work that is due, if any is.
    fn updates(&self) -> Option<SteeringUpdates>;

    /// Does what the ring needs CAP_IPC_LOCK and CAP_NET_RAW for, except steering. Call it before the
    /// process drops those, and [`delegate`](Self::delegate) before it steers again.
    fn prepare_to_drop_privileges(&mut self) -> io::Result<()>;

    /// From now on another process makes the rules. Nothing is [prepared](Self::prepare) any more:
    /// steering waits for the firmware, and the kernel keeps the flow, or for TCP its copy, until the
    /// ring has received a frame. Multicast is not ready before that.
    fn delegate(&mut self, delegate: Arc<dyn RuleDelegate>);

    /// From now on another process makes the rules that take TCP connections from the kernel, so that
    /// it can remove them while this one is stopped. The ring makes any that it refuses.
    fn delegate_connections(&mut self, delegate: Arc<dyn RuleDelegate>);
}

/// How far the rules of one flow have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RuleState {
    /// It is steered, and a rule waits for the [`SteeringUpdates`].
    pub is_pending: bool,
    /// It is steered, and the kernel sees nothing of it.
    pub is_exclusive: bool,
    /// The device has refused to copy the ICMP errors about it, so it would not learn of a smaller
    /// path MTU.
    pub misses_icmp: bool,
    /// The [tag](crate::RxPiece::flow_tag) on its frames, if it is steered. It is 0 while the kernel
    /// gets copies.
    pub tag: Option<u32>,
}

/// Rules that are due. Any thread can make them while another uses the ring.
#[must_use]
pub struct SteeringUpdates(Box<dyn FnOnce() + Send>);

impl SteeringUpdates {
    /// Updates that consist of `work`.
    pub fn new(work: impl FnOnce() + Send + 'static) -> Self {
        Self(Box::new(work))
    }

    /// Makes some of the rules. Ask the ring afterwards whether more are due.
    pub fn run(self) {
        self.0();
    }
}

impl fmt::Debug for SteeringUpdates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SteeringUpdates")
    }
}

/// A rule that a ring asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct RuleRequest {
    /// The frames. With local port 0, TCP stands for the ICMP to that address, and UDP for all
    /// packets to that multicast or broadcast address.
    pub flow: Flow,
    /// The flow tag of a rule that takes the frames from the kernel, or `None` to copy them.
    pub tag: Option<u32>,
    /// The kernel's handle of the queue pair that gets them.
    pub queue_pair: u32,
}

/// The way to a privileged process.
pub trait RuleDelegate: Send + Sync {
    /// Has a rule made on `device`, and gives its handle.
    fn create(&self, device: BorrowedFd<'_>, request: &RuleRequest) -> io::Result<u32>;

    /// Has it removed, if it is still there. Fails only if the other process is gone.
    fn destroy(&self, request: &RuleRequest, handle: u32) -> io::Result<()>;
}
