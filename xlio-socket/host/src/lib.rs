//! What a user-space stack needs from Linux: routes, neighbours, the host's [policy], and moving
//! TCP connections in and out of the kernel.
//!
//! An engine asks through the [`Host`] trait. [`LinuxHost`] answers from netlink ([`Routes`]), and
//! leaves privileged steps to its [`Agent`]. That takes them itself while the process has the
//! capabilities, and otherwise has the [keeper] take them. [`Shadow`] is the kernel socket that
//! stands behind each accelerated one, and [`repair`] moves its connection.

pub mod address;
mod agent;
mod checkpoint;
mod child;
pub mod clock;
mod error;
#[cfg(feature = "fake")]
pub mod fake;
pub mod filter;
mod host;
mod inject;
pub mod keeper;
mod link;
mod linux;
mod netlink;
mod origin;
pub mod policy;
mod private;
mod rebuilding;
pub mod repair;
mod route_probe;
pub mod seccomp;
mod separate_table;
mod sequence;
mod shadow;
mod shared_port;
mod socket_file;
mod spare;
pub mod sync;
mod takeover_notice;
mod tcp_info;

pub use agent::Agent;
pub use checkpoint::Checkpoint;
pub use error::{Error, Severity};
pub use host::{Host, Parked, Takeover};
pub use inject::DatagramContents;
pub use link::{Link, received_frames};
pub use linux::LinuxHost;
pub use netlink::{
    Change, Device, LOOPBACK_INDEX, ListedSocket, LocalPeer, Monitor, Neighbour, ProcSocket, Route,
    RouteKey, Routes, Sockets, netlink_denial,
};
pub use private::{PrivateFd, Reservations};
pub use rebuilding::{IfNoRoute, Rebuilding};
pub use separate_table::{ReservedNumbers, SeparateTable};
pub use sequence::{InitialSequences, SequenceReader};
pub use shadow::{Shadow, canonical};
pub use shared_port::{Preference, SharedPort};
pub use socket_file::SocketFile;
pub use takeover_notice::TakeoverNotice;
pub use tcp_info::KernelTcpInfo;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
