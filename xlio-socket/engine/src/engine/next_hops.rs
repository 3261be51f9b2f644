//! Next hops. The kernel resolves them, and is told which are in use since it sees no traffic.

use std::net::IpAddr;

use xlio_host::{Change, Host, Route};
use xlio_netstack::Path;
use xlio_ring::Ring;

use super::Engine;
use crate::path::multicast_address;
use crate::{PathOptions, Reason};

/// Next hops to keep fresh. Beyond this, new destinations stay on the kernel.
const MAX_NEIGHBOURS: usize = 16_384;

impl<R: Ring, H: Host> Engine<R, H> {
    /// The link header and limits of a route through this interface. The kernel starts to look for a
    /// next hop that it lacks.
    pub fn path(&mut self, route: &Route, options: &PathOptions) -> Result<Path, Reason> {
        let next_hop = self.next_hop(route.next_hop, None)?;
        Ok(options.path(&self.link, Some(route), next_hop))
    }

    /// `known` is the address so far, which serves while the kernel has none.
    pub(super) fn next_hop(
        &mut self,
        ip: IpAddr,
        known: Option<[u8; 6]>,
    ) -> Result<[u8; 6], Reason> {
        if self.link.loopback {
            return Ok([0; 6]);
        } else if ip.is_multicast() {
            return Ok(multicast_address(ip));
        } else if let Some(&address) = self.neighbours.get(&ip) {
            return Ok(address);
        } else if self.neighbours.len() >= MAX_NEIGHBOURS && known.is_none() {
            return Err(Reason::TooManyNextHops);
        }
        let found = self.host.neighbour(self.link.index, ip);
        if found.idle {
            self.host.solicit(self.link.index, ip);
        }
        let address = found.address.or(known).ok_or(Reason::NextHopUnresolved)?;
        self.neighbours.insert(ip, address);
        Ok(address)
    }

    /// The next hops in use. [Solicit](Host::solicit) them now and then, or the kernel lets them lapse.
    pub fn neighbours(&self) -> impl Iterator<Item = (IpAddr, [u8; 6])> {
        self.neighbours.iter().map(|(&ip, &address)| (ip, address))
    }

    /// Whether its connections are to be [rerouted](Self::reroute) after a change.
    pub fn is_affected_by(&self, change: &Change) -> bool {
        match change {
            Change::Neighbour {
                interface,
                ip,
                address,
                ..
            } => {
                *interface == self.link.index
                    && (self.neighbours.get(ip)).is_some_and(|used| Some(*used) != *address)
            }
            _ => true,
        }
    }

    /// Has each next hop looked up afresh when it is next needed.
    pub fn forget_neighbours(&mut self) {
        self.neighbours.clear();
    }
}
