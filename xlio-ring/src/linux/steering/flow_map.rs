//! The steered flows, as the eBPF programs read them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::RawFd;

use super::bpf::Map;
use super::key::Key;

/// The kernel allocates 16 bytes for each at once.
pub const MAX_FLOWS: u32 = 1 << 17;

/// What becomes of a flow's frames.
#[derive(Clone, Copy, PartialEq)]
pub enum Claim {
    /// The AF_PACKET socket and the kernel both get them.
    Copy,
    /// The AF_PACKET socket gets them, and the tcx program drops the kernel's copy.
    Take,
    /// The XDP program redirects them to an AF_XDP socket.
    Redirect,
    /// They are the kernel's, although a wider flow is ours.
    Exclude,
}

pub struct FlowMap {
    /// Each flow's [`Claim`].
    pub claims: Map<Key>,
    /// A bitmap of the flows' [port hashes](Key::port_hash), in words of 32 bits. It spares most of the
    /// host's other frames the two lookups in `claims`.
    pub ports: Map<u32>,
    /// How many flows have each port hash.
    counts: BTreeMap<u16, u32>,
}

impl FlowMap {
    pub fn new(min_fd: RawFd) -> io::Result<Self> {
        Ok(Self {
            claims: Map::hash(MAX_FLOWS, min_fd)?,
            ports: Map::array((1 << u16::BITS) / u32::BITS, min_fd)?,
            counts: BTreeMap::new(),
        })
    }

    /// Adds a flow that is not there, or is excluded. Even a failure needs its [`remove`](Self::remove).
    pub fn insert(&mut self, key: &Key, claim: Claim) -> io::Result<()> {
        let count = self.counts.entry(key.port_hash()).or_default();
        *count += 1;
        if *count == 1 {
            self.write_word(key.port_hash())?;
        }
        self.claims.insert(key, claim as u32)
    }

    pub fn remove(&mut self, key: &Key, is_excluded: bool) -> io::Result<()> {
        self.exclude(key, is_excluded)?;
        match self.counts.get_mut(&key.port_hash()) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                self.counts.remove(&key.port_hash());
                self.write_word(key.port_hash())?;
            }
        }
        Ok(())
    }

    /// For a flow that is not steered. It needs no bit, since the wider flow has one.
    pub fn exclude(&self, key: &Key, is_excluded: bool) -> io::Result<()> {
        match is_excluded {
            true => self.claims.insert(key, Claim::Exclude as u32),
            false => self.claims.remove(key),
        }
    }

    fn write_word(&self, hash: u16) -> io::Result<()> {
        let neighbours = self.counts.range(hash & !31..=hash | 31);
        let word = neighbours.fold(0, |word, (hash, _)| word | 1 << (hash % 32));
        self.ports.insert(&u32::from(hash / 32), word)
    }
}
