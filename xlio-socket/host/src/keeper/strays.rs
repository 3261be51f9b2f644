//! Peers whose packets arrive on another interface than ours leave by.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use xlio_ring::{Stray, StrayFilter};

use crate::seccomp;

/// How long such a peer's connections stay on the kernel before one is tried again.
const MEMORY: Duration = Duration::from_secs(60);
const MAX_PEERS: usize = 4096;

#[derive(Default)]
pub(super) struct Strays {
    /// By interface. `None` without CAP_BPF, where the engine's checks notice them after a stall.
    filters: BTreeMap<u32, Option<StrayFilter>>,
    /// When each was last seen.
    peers: BTreeMap<IpAddr, Instant>,
}

impl Strays {
    /// The filter for parked sockets whose ring is on `interface`. It is made at first use.
    pub(super) fn filter(&mut self, interface: u32) -> Option<&StrayFilter> {
        let make = || seccomp::permits_bpf().then(|| StrayFilter::new(interface).ok())?;
        self.filters.entry(interface).or_insert_with(make).as_ref()
    }

    pub(super) fn knows(&self, interface: u32) -> bool {
        self.filters.contains_key(&interface)
    }

    /// They poll readable when there is one to [take](Self::take).
    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        (self.filters.values().flatten()).map(|filter| filter.as_fd().as_raw_fd())
    }

    pub(super) fn take(&mut self) -> Option<Stray> {
        (self.filters.values_mut().flatten()).find_map(StrayFilter::take)
    }

    pub(super) fn remember(&mut self, peer: IpAddr) {
        if self.peers.len() >= MAX_PEERS {
            self.peers.clear();
        }
        self.peers.insert(peer, Instant::now());
    }

    pub(super) fn is_remembered(&self, peer: IpAddr) -> bool {
        (self.peers.get(&peer)).is_some_and(|seen| seen.elapsed() < MEMORY)
    }
}
