//! The choices for a hand-back's first step.

use serde::{Deserialize, Serialize};

/// What to do with a connection whose peer has no route, or whose own address is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IfNoRoute {
    /// Fail, and change nothing.
    Refuse,
    /// Have the kernel wait for a route. That can fail and lose it, so it is for one that cannot stay.
    Proceed,
}

/// How a socket is [rebuilt](crate::Host::rebuild).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rebuilding {
    /// The socket is disconnected for a moment, when a segment would draw a reset. This says that
    /// segments may reach the kernel, which then has to be guarded, at the risk of a SYN for the same port.
    pub is_exposed: bool,
    /// Whether it needs a route.
    pub if_no_route: IfNoRoute,
}

impl Rebuilding {
    /// For a connection that has nowhere else to go.
    pub const FORCED: Self = Self {
        is_exposed: true,
        if_no_route: IfNoRoute::Proceed,
    };
}
