//! The keeper: a small privileged process that lives as long as the programs that it serves.
//!
//! It acts for programs that have dropped their privileges, and gives the kernel the connections of
//! one that was stopped or killed. Its control socket is one end of a pair whose other end children inherit.
//! Each process passes a connection of its own through that, and is then served by a thread of its
//! own. The end of that connection tells the keeper that the process is gone.

mod adapter_rules;
mod client;
mod connections;
mod framing;
mod launch;
mod protocol;
mod rings;
mod session;
mod strays;
mod takeover;

use std::os::fd::{AsFd, OwnedFd};

use rustix::process::{Resource, getrlimit, setrlimit};

pub(crate) use client::{Keeper, Unstarted};
pub use launch::{CONTROL_FD, Launch};
pub(crate) use protocol::Request;

/// Serves the processes that share `control` until the last is gone. It touches only these interfaces,
/// and opens `xdp` rings only on those that are given as `NAME:xdp`.
pub fn serve(control: OwnedFd, interfaces: &[String]) {
    // It holds a descriptor for each parked connection of each process.
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    // Admission asks later whether it may use bpf(2).
    crate::seccomp::fatal_call();
    std::thread::scope(|scope| {
        while let Ok((version, mut descriptors)) = framing::receive(control.as_fd(), || ()) {
            if let (protocol::VERSION, Some(connection)) = (&version[..], descriptors.pop()) {
                let thread = std::thread::Builder::new().stack_size(256 << 10);
                // If it cannot start, the connection closes and its process does without.
                let _ = thread.spawn_scoped(scope, move || session::run(&connection, interfaces));
            }
        }
    });
}
