//! Noticing that a namespace's policy has changed, for flows that only the kernel can judge.

use std::io;

use super::judge::Policy;

/// Watches one network namespace's links, addresses, routes, traffic control, firewall, IPsec
/// policy and IPVS services. It needs CAP_NET_ADMIN.
pub struct Changes(Policy);

impl Changes {
    /// For the calling thread's namespace, in which it must also be polled.
    pub fn open() -> io::Result<Self> {
        let mut policy = Policy::open(None)?;
        policy.refresh();
        Ok(Self(policy))
    }

    /// Whether anything has changed since the last call.
    pub fn poll(&mut self) -> bool {
        let before = self.0.generation;
        self.0.refresh();
        self.0.generation != before
    }
}
