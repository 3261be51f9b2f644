//! The contents of an address vector.

use std::collections::{BTreeSet, HashMap};

use crate::address::{Address, Peer};
use crate::error::{Error, Result, invalid};

#[cold]
fn unknown(peer: Peer) -> Error {
    invalid(format!("peer {} is not in the address vector", peer.0))
}

#[derive(Default)]
pub struct Table {
    /// Each address, and how often it was inserted.
    entries: Vec<Option<(Address, usize)>>,
    free: BTreeSet<usize>,
    peers: HashMap<Address, Peer>,
}

impl Table {
    #[inline(always)]
    pub fn address(&self, peer: Peer) -> Result<&Address> {
        let entry = self.entries.get(peer.0 as usize).and_then(Option::as_ref);
        entry
            .map(|(address, _)| address)
            .ok_or_else(|| unknown(peer))
    }

    pub fn peer(&self, address: &Address) -> Option<Peer> {
        self.peers.get(address).copied()
    }

    pub fn insert(&mut self, address: &Address) -> Peer {
        let peer = *self.peers.entry(address.clone()).or_insert_with(|| {
            Peer(self.free.pop_first().unwrap_or_else(|| {
                self.entries.push(None);
                self.entries.len() - 1
            }) as u64)
        });
        self.entries[peer.0 as usize]
            .get_or_insert_with(|| (address.clone(), 0))
            .1 += 1;
        peer
    }

    /// Says whether that was the last use.
    pub fn remove(&mut self, peer: Peer) -> Result<bool> {
        self.address(peer)?;
        let gone = self.entries[peer.0 as usize].take_if(|(_, uses)| {
            *uses -= 1;
            *uses == 0
        });
        if let Some((address, _)) = &gone {
            self.peers.remove(address);
            self.free.insert(peer.0 as usize);
        }
        Ok(gone.is_some())
    }
}
