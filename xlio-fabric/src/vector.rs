//! Address vectors: short names for peers.

use std::sync::Arc;

use crate::address::{Address, Peer};
use crate::error::{Result, invalid};
use crate::progress::Inner;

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
            engine.on_peer_inserted(address, peer);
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
                engine.on_peer_removed(peer, &mut state.shared);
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
