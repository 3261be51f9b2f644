//! Admission: a flow bypasses the kernel only while the kernel would carry it unchanged.
//!
//! [`Admission`] is the one check for every frontend and back end. It follows Linux's flowtable
//! offload: where anything filters, the kernel carries a flow's first packets; the verdict holds
//! for one generation of the policy; and the flow's conntrack entry is kept true meanwhile.
//!
//! The policy is routes and `rp_filter`, queueing disciplines and tc filters, BPF programs on
//! interfaces and cgroups, IPsec, IPVS, security modules, connection tracking and NAT, and the
//! firewall's rules. `judge` puts the parts together, and each has a module of its own.

mod admission;
mod bpf;
mod cgroup;
mod changes;
mod conntrack;
mod firewall;
mod ipsec;
mod ipvs;
mod judge;
mod links;
mod proc_file;
mod programs;
mod refusal;
mod request;
mod security;
mod without_netlink;

pub use admission::{Admission, Release, Review, Ticket};
pub use changes::Changes;
pub use links::check_far_side;
pub use refusal::{Cause, Refusal};
pub use request::{Carrier, Direction, Request, anywhere};
pub(crate) use without_netlink::WithoutNetlink;
