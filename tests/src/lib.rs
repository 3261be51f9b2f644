//! The harness of the end-to-end tests, the demo and the benchmark: hosts in network namespaces,
//! programs on them, and the kernel's own evidence of which path their traffic took.
//!
//! ```no_run
//! use xlio_tests::{Family, Network, Path};
//!
//! let net = Network::new()?;
//! let mut server = net.server.command("redis-server").args(["--protected-mode", "no"]).path(Path::Packet).spawn()?;
//! server.wait_for_port(6379)?;
//! let address = net.server.ip(Family::V6).to_string();
//! net.client.command("redis-benchmark").args(["-h", &address, "-t", "get"]).run()?;
//! assert!(net.server.counters()?.bypassed());
//! # anyhow::Ok(())
//! ```
//!
//! Hosts have no names outside this process and no route out. They vanish with it, however it
//! ends, and so do their processes and files.

pub mod bpf;
mod command;
mod counters;
pub mod guest;
mod host;
mod impairment;
mod library;
pub mod mpi;
mod namespace;
mod netlink;
mod network;
mod node;
mod privilege;
pub mod probe;
mod process;
pub mod programs;
mod relay;

pub use command::{Command, Path};
pub use counters::Counters;
pub use host::{Family, Host};
pub use impairment::Impairment;
pub use library::{LIBRARY_VARIABLE, build_library, build_release, cargo, library};
pub use network::{Network, NetworkBuilder};
pub use node::Node;
pub use privilege::{become_root, is_real_root, require_root};
pub use process::{Output, Process, wait_until};
pub use relay::Tally;
pub use rustix::process::Signal;
pub use rustix::thread::CapabilitySet;
pub use xlio_software_adapter::{Faults, Operation};

#[cfg(doctest)]
#[doc = include_str!("../../docs/rust.md")]
struct RustGuide;
