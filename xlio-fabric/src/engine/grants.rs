//! What the two ends of a connection may reach of each other's regions without frames.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use crate::memory::{Access, Memory};
use crate::provider::Window;

#[derive(Clone, Copy)]
pub struct Grant {
    pub size: u64,
    pub access: Access,
    pub window: Option<Window>,
}

#[derive(Default)]
pub struct Grants {
    /// The peer's regions.
    pub held: HashMap<u64, Grant>,
    /// The key whose grant we wait for.
    pub asked: Option<u64>,
    /// Reads and writes in frames that have not ended. Atomics count as writes.
    pub framed_reads: usize,
    pub framed_writes: usize,
    /// Operations that the provider is carrying out, oldest first.
    pub pending: VecDeque<usize>,
    /// Revocations to confirm once those have ended.
    pub unconfirmed: usize,

    /// Our regions that the peer can reach.
    pub given: HashMap<u64, (Window, Arc<Memory>)>,
    /// Withdrawn regions, kept allocated while a transfer to them may be under way.
    pub retired: VecDeque<Arc<Memory>>,
}

impl Grants {
    pub fn has_work(&self) -> bool {
        !self.pending.is_empty() || self.unconfirmed != 0
    }

    /// Whether we have nothing of the peer's regions on this link.
    pub fn is_unused(&self) -> bool {
        self.held.is_empty() && self.asked.is_none()
    }

    /// Whether a frame that is sent now arrives after every earlier direct transfer.
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// Whether what is sent now may change the peer's regions, or tell it that it may. The peer
    /// sends a reply from the region itself, so a read in frames must have ended too.
    pub fn is_settled(&self) -> bool {
        self.is_idle() && self.framed_reads == 0
    }
}
