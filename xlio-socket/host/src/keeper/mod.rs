//! The keeper: a small privileged process that lives as long as the programs that it serves.
//!
//! It acts for programs that have dropped their privileges, and gives the kernel the connections of one that
//! was killed. Its *door* is a socket pair that children inherit; through it each process passes a
//! *line* of its own, whose end of stream tells the keeper that the process is gone.

mod adapter_rules;
mod client;
mod launch;
mod line;
mod protocol;
mod rings;
mod session;
mod takeover;

use std::os::fd::{AsFd, OwnedFd};

use rustix::process::{Resource, getrlimit, setrlimit};

pub(crate) use client::Keeper;
pub use launch::{DOOR, Launch};
pub(crate) use protocol::{Request, decode};

/// Serves the processes behind `door` until the last is gone. It touches only these interfaces,
/// and opens `xdp` rings only on those that are given as `NAME:xdp`.
pub fn serve(door: OwnedFd, interfaces: &[String]) {
    // It holds a descriptor for each parked connection of each process.
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
    std::thread::scope(|scope| {
        while let Ok((version, mut descriptors)) = line::receive(door.as_fd()) {
            if let (protocol::VERSION, Some(line)) = (&version[..], descriptors.pop()) {
                let thread = std::thread::Builder::new().stack_size(256 << 10);
                // If it cannot start, the line closes and its process does without.
                let _ = thread.spawn_scoped(scope, move || session::run(&line, interfaces));
            }
        }
    });
}
