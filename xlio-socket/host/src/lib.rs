//! What a user-space stack needs from Linux: routes, neighbours, the host's [policy], and moving
//! TCP connections in and out of the kernel.

mod agent;
mod checkpoint;
mod error;
pub mod filter;
mod inject;
pub mod keeper;
mod link;
mod netlink;
pub mod policy;
mod private;
pub mod repair;
pub mod seccomp;
mod shadow;
mod tcp_info;

pub use agent::Agent;
pub use checkpoint::Checkpoint;
pub use error::{Error, Severity};
pub use link::Link;
pub use netlink::{Change, LOOPBACK_INDEX, LocalPeer, Monitor, Neighbour, Route, RouteKey, Routes};
pub use private::{PrivateFd, Reservations};
pub use shadow::{Shadow, canonical};
pub use tcp_info::KernelTcpInfo;
