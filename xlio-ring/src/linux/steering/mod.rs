//! Which frames a `packet` or `xdp` ring takes from the kernel.
//!
//! [`Steering`] counts the steered flows, and mirrors them in a BPF hash map. One eBPF program looks
//! each frame up there. It is assembled for whichever hook needs it: a socket filter, tcx or XDP.
//! Without CAP_BPF, a classic socket filter is rebuilt at each change instead.

mod assembler;
#[cfg(feature = "xdp")]
pub(super) mod attachment;
pub(super) mod bpf;
mod classic;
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
use bpf::Map;
use classic::Classic;
use key::Key;
use program::Hook;

/// The kernel allocates 16 bytes for each at once.
pub(super) const MAX_FLOWS: u32 = 1 << 17;

/// What becomes of a flow's frames. It is the value in the map that the programs read.
#[derive(Clone, Copy, PartialEq)]
enum Claim {
    /// The AF_PACKET socket and the kernel both get them.
    Copy,
    /// The AF_PACKET socket gets them, and the tcx program drops the kernel's copy.
    Take,
    /// The XDP program redirects them to an AF_XDP socket.
    Redirect,
    /// They are the kernel's, although a wider flow is ours.
    Exclude,
}

enum Filter {
    Programs(Programs),
    Classic(Classic),
}

/// The eBPF programs that are attached to the interface, and the map that they share with any socket
/// filter.
struct Programs {
    /// The BPF link of the tcx program.
    tcx: Option<Fd>,
    #[cfg(feature = "xdp")]
    xdp: Option<XdpAttachment>,
    flows: Map<Key>,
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
        let flows = Self::flow_map(min_fd);
        let filter = match flows.and_then(|flows| filter_socket(socket, &flows).map(|()| flows)) {
            Ok(flows) => Filter::Programs(Programs {
                tcx: attach_tcx(ifindex, &flows, min_fd).ok(),
                #[cfg(feature = "xdp")]
                xdp: None,
                flows,
            }),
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

    pub(super) fn flow_map(min_fd: RawFd) -> io::Result<Map<Key>> {
        Map::hash(MAX_FLOWS, min_fd)
    }

    /// Steering by the XDP program that reads `flows`. With `datagrams`, an AF_PACKET socket, UDP
    /// flows go to that instead.
    #[cfg(feature = "xdp")]
    pub(super) fn for_xdp(
        flows: Map<Key>,
        attachment: XdpAttachment,
        datagrams: Option<&Fd>,
        min_fd: RawFd,
    ) -> Result<Self, OpenError> {
        let tcx = datagrams.map(|socket| {
            filter_socket(socket, &flows)?;
            attach_tcx(attachment.ifindex(), &flows, min_fd)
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

    fn has_xdp(&self) -> bool {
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
                let all = programs.tcx.iter().chain([&programs.flows.0]).map(Fd::raw);
                #[cfg(feature = "xdp")]
                let all = all.chain(programs.xdp.iter().flat_map(XdpAttachment::descriptors));
                all.collect()
            }
            Filter::Classic(classic) => vec![classic.socket.raw()],
        }
    }

    pub(super) fn map(&self) -> Option<BorrowedFd<'_>> {
        match &self.filter {
            Filter::Programs(programs) => Some(programs.flows.0.as_fd()),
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
        match (changed && !self.table.contains_key(&key), is_excluded) {
            (false, _) => Ok(()),
            (true, true) => flows.insert(&key, Claim::Exclude as u32),
            (true, false) => flows.remove(&key),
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
            Filter::Programs(Programs { flows, .. }) => flows.insert(&key, claim as u32),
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
            Filter::Programs(Programs { flows, .. }) if self.excluded.contains(key) => {
                flows.insert(key, Claim::Exclude as u32)
            }
            Filter::Programs(Programs { flows, .. }) => flows.remove(key),
            Filter::Classic(classic) => classic.update(key, false, self.table.keys()),
        }
    }
}

impl Drop for Steering {
    /// The socket may live on in another process, and must then receive nothing more.
    fn drop(&mut self) {
        match &mut self.filter {
            Filter::Programs(Programs { flows, .. }) => {
                self.table.keys().for_each(|key| drop(flows.remove(key)))
            }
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
fn filter_socket(socket: &Fd, flows: &Map<Key>) -> io::Result<()> {
    let program = bpf::load(Hook::Socket, &flows.0)?;
    socket.set(libc::SOL_SOCKET, libc::SO_ATTACH_BPF, &program.raw())?;
    socket.set(libc::SOL_SOCKET, libc::SO_LOCK_FILTER, &1)
}

/// Drops the kernel's copy of the flows that a socket takes. Needs Linux 6.6 and CAP_NET_ADMIN.
fn attach_tcx(ifindex: u32, flows: &Map<Key>, min_fd: RawFd) -> io::Result<Fd> {
    let program = bpf::load(Hook::Ingress, &flows.0)?;
    Ok(bpf::link(&program, ifindex, bpf::ATTACH_TCX_INGRESS, 0)?.raised(min_fd))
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
