//! Admission: a flow bypasses the kernel only while the kernel would carry it unchanged.
//!
//! [`Admission`] is the one check for every frontend and back end. It follows Linux's flowtable
//! offload: where anything filters, the kernel carries a flow's first packets; the verdict holds
//! for one generation of the policy; and the flow's conntrack entry is kept true meanwhile.
//!
//! The policy is routes and `rp_filter`, queueing disciplines and tc filters, BPF programs on
//! interfaces and cgroups, IPsec, connection tracking and NAT, and the firewall's rules.

mod admission;
mod bpf;
mod conntrack;
mod firewall;
mod ipsec;
mod judge;
mod links;
mod proc_file;
mod programs;
mod refusal;
mod request;

pub use admission::{Admission, Release, Review, Ticket};
pub use refusal::{Cause, Refusal};
pub use request::{Carrier, Direction, Request, anywhere};
