//! Why a flow may not leave the kernel.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// The part of the host's policy that keeps a flow on the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Cause {
    /// The policy cannot be read.
    Unreadable,
    /// Something filters, so the kernel has to carry each flow's first packets.
    FirstPackets,
    /// Connection tracking has yet to see the flow, or must see all of it.
    Tracking,
    /// The kernel would not route its packets this way, or at all.
    Route,
    /// The interface belongs to a bridge, a bond or a VRF.
    Interface,
    /// An IPsec policy protects or blocks it.
    Ipsec,
    /// The host translates its addresses.
    Nat,
    /// The firewall drops it.
    Firewall,
    /// A firewall rule has to see each of its packets.
    PerPacketRule,
    /// A queueing discipline, a tc filter or an XDP program has to.
    TrafficControl,
    /// A program on the socket's cgroup has to, or that cannot be ruled out.
    Cgroup,
    /// The host acts on the socket's mark or priority, which a ring's frames lack.
    SocketOption,
    /// A security module labels its packets.
    Label,
    /// Routing rejects some peers, so the kernel has to choose which SYNs a listener answers.
    RejectRoute,
    /// The firewall would not let its unread datagrams reach the kernel's socket at a hand-back.
    HandBack,
    /// The kernel took it over while its process was stopped.
    Stopped,
}

impl Cause {
    /// A name for programs to match.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unreadable => "unreadable",
            Self::FirstPackets => "first-packets",
            Self::Tracking => "tracking",
            Self::Route => "route",
            Self::Interface => "interface",
            Self::Ipsec => "ipsec",
            Self::Nat => "nat",
            Self::Firewall => "firewall",
            Self::PerPacketRule => "per-packet-rule",
            Self::TrafficControl => "traffic-control",
            Self::Cgroup => "cgroup",
            Self::SocketOption => "socket-option",
            Self::Label => "label",
            Self::RejectRoute => "reject-route",
            Self::HandBack => "hand-back",
            Self::Stopped => "stopped",
        }
    }

    /// Whether the flow only has to spend a few more packets on the kernel.
    pub fn is_transient(self) -> bool {
        matches!(self, Self::FirstPackets | Self::Tracking | Self::Stopped)
    }
}

/// Why a flow may not leave the kernel. It displays as a clause about the flow.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Refusal {
    /// What kind of thing stands in the way.
    pub cause: Cause,
    /// Which rule, route or device, in one line.
    pub detail: String,
}

impl Refusal {
    pub(crate) fn new(cause: Cause, detail: impl Into<String>) -> Self {
        Self {
            cause,
            detail: detail.into(),
        }
    }

    pub(crate) fn unreadable(why: impl fmt::Display) -> Self {
        let detail = format!("the host's firewall and IPsec policy cannot be read: {why}");
        Self::new(Cause::Unreadable, detail)
    }

    pub(crate) fn strays() -> Self {
        let detail = "its peer's packets arrive on another interface than its own leave by";
        Self::new(Cause::Route, detail)
    }

    pub(crate) fn stopped() -> Self {
        let detail = "the kernel took it over while the process was stopped";
        Self::new(Cause::Stopped, detail)
    }

    pub(super) fn not_tracked() -> Self {
        Self::new(Cause::Tracking, "connection tracking has not seen it yet")
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::unreadable(error)
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)
    }
}

impl std::error::Error for Refusal {}
