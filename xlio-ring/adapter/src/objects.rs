//! The objects that a process has made on the adapter, and the commands that make them.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::time::Instant;

use libc::EINVAL;

use crate::receive::ReceiveQueue;
use crate::steering::{Destination, Hash, Rule};
use crate::{CompletionQueue, SendQueue};

macro_rules! operations {
    ($($name:ident: $about:literal,)+) => {
        /// A command. The shim has the same list.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Operation { $(#[doc = $about] $name,)+ }
        pub const OPERATIONS: &[Operation] = &[$(Operation::$name),+];
    };
}

operations! {
    Open: "Opens the device.",
    Query: "Asks what it can do.",
    Map: "Maps a page of registers.",
    Events: "Makes the pipe of asynchronous events.",
    Channel: "Makes a completion channel.",
    Domain: "Makes a protection domain.",
    Register: "Registers memory.",
    Completions: "Makes a completion queue.",
    Moderate: "Moderates one.",
    SendQueue: "Makes a raw-packet queue pair that sends.",
    SendState: "Changes its state.",
    SendQuery: "Asks for its state.",
    Pace: "Limits its rate.",
    ReceiveQueue: "Makes a work queue.",
    ReceiveState: "Changes its state.",
    Table: "Makes an indirection table.",
    Receiver: "Makes a queue pair over one.",
    Rule: "Makes a steering rule.",
    Destroy: "Destroys any object.",
}

/// `struct request` of the shim.
pub const REQUEST: usize = 12 * 8 + 128;
pub const READY_TO_SEND: u64 = 3;

pub struct Completions {
    pub queue: CompletionQueue,
    /// The channel's inode, and what to write to it.
    pub event: (u64, u64),
}

pub struct Sender {
    pub queue: SendQueue,
    pub completions: u32,
    pub state: u64,
    pub register: usize,
    /// The kernel has learnt that it failed.
    pub is_known_failed: bool,
    pub kbps: u64,
    pub free_at: Instant,
}

#[derive(Default)]
pub struct Objects {
    /// What each was made from.
    pub parents: BTreeMap<u32, (Operation, Vec<u32>)>,
    pub last: u32,
    pub last_sender: u32,
    pub completions: BTreeMap<u32, Completions>,
    pub senders: BTreeMap<u32, Sender>,
    pub receivers: BTreeMap<u32, (ReceiveQueue, u32)>,
    pub rules: BTreeMap<u32, (Rule, Destination)>,
    pub hashes: BTreeMap<u32, Hash>,
    pub channels: BTreeMap<u64, OwnedFd>,
    pub events: Option<OwnedFd>,
}

impl Objects {
    pub fn len(&self) -> usize {
        self.parents.len()
    }

    pub fn has_made(&self, handle: u32) -> bool {
        (0x1001..=0x1000 + self.last).contains(&handle)
    }

    /// A handle, which is also a key or a queue's number.
    pub fn add(&mut self, kind: Operation, parents: &[(u64, Operation)]) -> Result<u32, i32> {
        let exists = |&(handle, kind): &(u64, Operation)| {
            self.parents
                .get(&(handle as u32))
                .is_some_and(|found| found.0 == kind)
        };
        parents.iter().all(exists).then_some(()).ok_or(EINVAL)?;
        self.last += 1;
        let handle = 0x1000 + self.last;
        self.parents.insert(
            handle,
            (
                kind,
                parents.iter().map(|&(handle, _)| handle as u32).collect(),
            ),
        );
        Ok(handle)
    }
}
