//! Address vectors: short names for peers.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::Address;
use crate::domain::Inner;
use crate::error::{Result, invalid};

/// An index into an address vector (`fi_addr_t`). An insertion takes the lowest free one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer(pub u64);

#[derive(Default)]
pub(crate) struct Table {
    /// Each address, and how often it was inserted.
    entries: Vec<Option<(Address, usize)>>,
    free: BTreeSet<usize>,
    peers: HashMap<Address, Peer>,
}

impl Table {
    pub fn address(&self, peer: Peer) -> Result<&Address> {
        let entry = self.entries.get(peer.0 as usize).and_then(Option::as_ref);
        entry
            .map(|(address, _)| address)
            .ok_or_else(|| invalid(format!("peer {} is not in the address vector", peer.0)))
    }

    pub fn peer(&self, address: &Address) -> Option<Peer> {
        self.peers.get(address).copied()
    }

    fn insert(&mut self, address: &Address) -> Peer {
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
    fn remove(&mut self, peer: Peer) -> Result<bool> {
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

/// The peers that endpoints send to. A peer need not be in it to send to us or to use our regions.
#[derive(Clone, Debug)]
pub struct AddressVector(pub(crate) Arc<Handle>);

#[derive(Debug)]
pub(crate) struct Handle {
    pub domain: Arc<Inner>,
    pub index: usize,
}

impl AddressVector {
    /// Adds a peer, without contacting it. An address that is there already keeps its index, and
    /// must then be removed once more.
    pub fn insert(&self, address: &Address) -> Result<Peer> {
        let provider = self.0.domain.interface.provider;
        if address.provider() != provider {
            return Err(invalid(format!(
                "a {provider} domain cannot reach {address}"
            )));
        }
        let state = &mut *self.0.domain.open()?;
        let peer = state.shared.vectors[self.0.index].insert(address);
        for (_, engine) in state
            .engines
            .iter_mut()
            .filter(|(_, engine)| engine.vector() == self.0.index)
        {
            engine.name(address, peer);
        }
        Ok(peer)
    }

    /// Removes a peer and drops the links to it. Its unfinished operations are cancelled.
    pub fn remove(&self, peer: Peer) -> Result<()> {
        let state = &mut *self.0.domain.open()?;
        if state.shared.vectors[self.0.index].remove(peer)? {
            for (_, engine) in state
                .engines
                .iter_mut()
                .filter(|(_, engine)| engine.vector() == self.0.index)
            {
                engine.forget(peer, &mut state.shared);
            }
            state.wake();
        }
        Ok(())
    }

    /// A peer's address.
    pub fn lookup(&self, peer: Peer) -> Result<Address> {
        self.0.domain.open()?.shared.vectors[self.0.index]
            .address(peer)
            .cloned()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.domain.lock().shared.vectors.try_remove(self.index);
    }
}
