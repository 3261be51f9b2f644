//! Which frames a `packet` or `xdp` ring takes from the kernel.
//!
//! [`Steering`] counts the steered flows, and mirrors them in a BPF hash map. One eBPF program looks
//! each frame up there. It is assembled as a socket filter or for XDP.
//! Without CAP_BPF, a classic socket filter is rebuilt at each change instead.

mod assembler;
#[cfg(feature = "xdp")]
pub(super) mod attachment;
pub(super) mod bpf;
mod classic;
pub(super) mod flow_map;
mod ingress;
pub(super) mod key;
pub(super) mod program;
pub(super) mod strays;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddrV4};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::{fmt, io};

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType, connect};

use super::error::{Context, OpenError};
use super::sys::Fd;
use crate::{Flow, Transport};
#[cfg(feature = "xdp")]
use attachment::XdpAttachment;
use classic::Classic;
use flow_map::{Claim, FlowMap, MAX_FLOWS};
use ingress::Ingress;
use key::Key;
use program::Hook;

enum Filter {
    Programs(Programs),
    Classic(Classic),
}

/// The eBPF programs that are attached to the interface, and the map that they share with any socket
/// filter.
struct Programs {
    tcx: Option<Ingress>,
    #[cfg(feature = "xdp")]
    xdp: Option<XdpAttachment>,
    flows: FlowMap,
}

struct Entry {
    count: usize,
    /// It also holds a count on the key for its address's fragments.
    fragments: bool,
}

/// The choice of flows for one ring. Dropping it gives them all back to the kernel.
pub struct Steering {
    filter: Filter,
    table: BTreeMap<Key, Entry>,
    excluded: BTreeSet<Key>,
}

impl Steering {
    /// Filters an AF_PACKET socket with the best means that the kernel allows us.
    pub(super) fn for_packet(socket: &Fd, ifindex: u32, min_fd: RawFd) -> Result<Self, OpenError> {
        let programs = FlowMap::new(min_fd).and_then(|flows| {
            let tcx = Ingress::attach(ifindex, min_fd).ok();
            filter_socket(socket, &flows, tcx.as_ref())?;
            Ok(Programs {
                tcx,
                #[cfg(feature = "xdp")]
                xdp: None,
                flows,
            })
        });
        let filter = match programs {
            Ok(programs) => Filter::Programs(programs),
            Err(_) => {
                let copy = socket.copy_above(min_fd);
                Filter::Classic(copy.and_then(Classic::new).to("attach a filter")?)
            }
        };
        Ok(Self::new(filter))
    }

    fn new(filter: Filter) -> Self {
        Self {
            filter,
            table: BTreeMap::new(),
            excluded: BTreeSet::new(),
        }
    }

    /// Steering by the XDP program that reads `flows`. With `datagrams`, an AF_PACKET socket, UDP
    /// flows go to that instead.
    #[cfg(feature = "xdp")]
    pub(super) fn for_xdp(
        flows: FlowMap,
        attachment: XdpAttachment,
        datagrams: Option<&Fd>,
        min_fd: RawFd,
    ) -> Result<Self, OpenError> {
        let tcx = datagrams.map(|socket| {
            let tcx = Ingress::attach(attachment.ifindex(), min_fd)?;
            filter_socket(socket, &flows, Some(&tcx)).map(|()| tcx)
        });
        Ok(Self::new(Filter::Programs(Programs {
            tcx: tcx.transpose().to("steer UDP to an AF_PACKET socket")?,
            xdp: Some(attachment),
            flows,
        })))
    }

    /// A ring's steering, unless it stayed with the process that opened the ring.
    pub(super) fn own(steering: &mut Option<Self>) -> io::Result<&mut Self> {
        let elsewhere =
            || io::Error::new(io::ErrorKind::Unsupported, "the ring's opener steers it");
        steering.as_mut().ok_or_else(elsewhere)
    }

    pub(super) fn is_exclusive(&self) -> bool {
        self.has_tcx() || self.has_xdp()
    }

    fn has_tcx(&self) -> bool {
        matches!(self.filter, Filter::Programs(Programs { tcx: Some(_), .. }))
    }

    /// Whether it steers to an `xdp` ring, and so keeps the next one from opening until it is dropped.
    pub fn has_xdp(&self) -> bool {
        match self.filter {
            #[cfg(feature = "xdp")]
            Filter::Programs(Programs { xdp: Some(_), .. }) => true,
            _ => false,
        }
    }

    /// As [`AnyRing::xdp_attachment`](crate::AnyRing::xdp_attachment).
    #[cfg(feature = "xdp")]
    pub fn xdp_attachment(&self) -> Option<XdpAttachment> {
        match &self.filter {
            Filter::Programs(programs) => {
                programs.xdp.clone().filter(XdpAttachment::may_reset_link)
            }
            Filter::Classic(_) => None,
        }
    }

    /// Every descriptor that it holds.
    pub fn descriptors(&self) -> Vec<RawFd> {
        match &self.filter {
            Filter::Programs(programs) => {
                let maps = [programs.flows.claims.0.raw(), programs.flows.ports.0.raw()];
                let all = (programs.tcx.iter().flat_map(Ingress::descriptors)).chain(maps);
                #[cfg(feature = "xdp")]
                let all = all.chain(programs.xdp.iter().flat_map(XdpAttachment::descriptors));
                all.collect()
            }
            Filter::Classic(classic) => vec![classic.socket.raw()],
        }
    }

    pub(super) fn map(&self) -> Option<BorrowedFd<'_>> {
        match &self.filter {
            Filter::Programs(programs) => Some(programs.flows.claims.0.as_fd()),
            Filter::Classic(_) => None,
        }
    }

    /// Gives the kernel a flow of another process's ring, by that ring's [map](crate::AnyRing::flow_map).
    /// The ring's own `unsteer` still succeeds afterwards.
    pub fn remove_from_map(map: BorrowedFd<'_>, flow: &Flow) -> io::Result<()> {
        bpf::delete(map, &Key::new(flow)?)
    }

    /// As [`Ring::steer`](crate::Ring::steer).
    pub fn steer(&mut self, flow: &Flow) -> io::Result<()> {
        let key = Key::new(flow)?;
        let udp = flow.transport == Transport::Udp;
        let shared = udp && is_shared(flow.local.ip());
        if shared && self.has_xdp() {
            let cause = "xdp cannot share multicast or broadcast with the kernel";
            return Err(io::Error::new(io::ErrorKind::Unsupported, cause));
        }
        if let Some(entry) = self.table.get_mut(&key) {
            entry.count += 1;
            return Ok(());
        }
        let fragments = shared || udp && !self.is_exclusive();
        let claim = if shared {
            Claim::Copy
        } else if self.has_xdp() && !(udp && self.has_tcx()) {
            Claim::Redirect
        } else {
            Claim::Take
        };
        self.hold(key, claim, fragments)?;
        if fragments && let Err(error) = self.hold(key.fragments(), Claim::Copy, false) {
            let _ = self.release(&key);
            return Err(error);
        }
        Ok(())
    }

    /// As [`Ring::unsteer`](crate::Ring::unsteer).
    pub fn unsteer(&mut self, flow: &Flow) -> io::Result<()> {
        let key = Key::new(flow)?;
        let entry = self.table.get(&key).ok_or(io::ErrorKind::NotFound)?;
        let fragments = match entry {
            Entry {
                count: 1,
                fragments: true,
            } => self.release(&key.fragments()),
            _ => Ok(()),
        };
        self.release(&key).and(fragments)
    }

    /// As [`Ring::exclude`](crate::Ring::exclude). A classic filter takes nothing from other rings.
    pub fn exclude(&mut self, flow: &Flow, is_excluded: bool) -> io::Result<()> {
        let key = Key::new(flow)?;
        let Filter::Programs(Programs { flows, .. }) = &self.filter else {
            return Ok(());
        };
        let changed = match is_excluded {
            true => self.excluded.insert(key),
            false => self.excluded.remove(&key),
        };
        match changed && !self.table.contains_key(&key) {
            true => flows.exclude(&key, is_excluded),
            false => Ok(()),
        }
    }

    fn hold(&mut self, key: Key, claim: Claim, fragments: bool) -> io::Result<()> {
        if let Some(entry) = self.table.get_mut(&key) {
            entry.count += 1;
            return Ok(());
        }
        if self.table.len() >= MAX_FLOWS as usize {
            return Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                "the ring's flow table is full",
            ));
        }
        self.table.insert(
            key,
            Entry {
                count: 1,
                fragments,
            },
        );
        let result = match &mut self.filter {
            Filter::Programs(Programs { flows, .. }) => flows.insert(&key, claim),
            Filter::Classic(classic) => classic.update(&key, true, self.table.keys()),
        };
        result.inspect_err(|_| drop(self.release(&key)))
    }

    fn release(&mut self, key: &Key) -> io::Result<()> {
        if let Some(entry) = self.table.get_mut(key).filter(|entry| entry.count > 1) {
            entry.count -= 1;
            return Ok(());
        }
        self.table.remove(key);
        match &mut self.filter {
            Filter::Programs(Programs { flows, tcx, .. }) => {
                flows.remove(key, self.excluded.contains(key))?;
                // TCP sends a segment again that reaches the ring too late.
                let tcx = tcx.as_ref().filter(|_| key.protocol == key::UDP);
                tcx.map_or(Ok(()), Ingress::wait_for_taken_frames)
            }
            Filter::Classic(classic) => classic.update(key, false, self.table.keys()),
        }
    }
}

impl Drop for Steering {
    /// The socket may live on in another process, and must then receive nothing more.
    fn drop(&mut self) {
        match &mut self.filter {
            Filter::Programs(Programs { flows, .. }) => self
                .table
                .keys()
                .for_each(|key| drop(flows.claims.remove(key))),
            Filter::Classic(classic) => drop(classic.refuse_all()),
        }
    }
}

impl fmt::Debug for Steering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steering")
            .field("exclusive", &self.is_exclusive())
            .finish_non_exhaustive()
    }
}

/// Lets only the map's flows into an AF_PACKET socket. Whoever is passed the socket cannot undo that.
fn filter_socket(socket: &Fd, flows: &FlowMap, tcx: Option<&Ingress>) -> io::Result<()> {
    let taken = tcx.map(|tcx| &tcx.taken);
    let program = program::load(Hook::Socket { taken }, flows)?;
    socket.set(libc::SOL_SOCKET, libc::SO_ATTACH_BPF, &program.raw())?;
    socket.set(libc::SOL_SOCKET, libc::SO_LOCK_FILTER, &1)
}

/// Whether other sockets may want datagrams to `address` too.
pub(super) fn is_shared(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(ip) if !ip.is_multicast() && !ip.is_broadcast() => {
            // Only the routing table knows a subnet's broadcast address. Connecting sends nothing,
            // and is refused for such an address without SO_BROADCAST.
            Fd::socket(AddressFamily::INET, SocketType::DGRAM, None).is_ok_and(|socket| {
                connect(socket, &SocketAddrV4::new(ip, 0)) == Err(Errno::ACCESS)
            })
        }
        IpAddr::V4(_) => true,
        IpAddr::V6(ip) => ip.is_multicast(),
    }
}
