//! The kernel's ARP and IPv6 neighbour tables.

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{NLM_F_ACK, NLM_F_CREATE};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Request, Routes, family, find, ip, octets, read};

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NeighbourHeader {
    family: u8,
    padding: [u8; 3],
    index: u32,
    state: u16,
    flags: u8,
    kind: u8,
}

/// What the kernel knows of a next hop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Neighbour {
    /// Its Ethernet address, if it is resolved.
    pub address: Option<[u8; 6]>,
    /// Whether the kernel has stopped checking on it, and needs to hear that it is in use.
    pub idle: bool,
}

impl Routes {
    /// Looks a next hop up, without starting to resolve it.
    pub fn neighbour(&self, interface: u32, address: IpAddr) -> Neighbour {
        let mut neighbour = Neighbour {
            address: None,
            idle: true,
        };
        // The only failure is that there is no entry.
        let _ = request(libc::RTM_GETNEIGH, 0, 0, interface, address).ask(&self.0, |body| {
            neighbour = parse(body).map_or(neighbour, |(_, _, found)| found);
        });
        neighbour
    }

    /// Has the kernel resolve or confirm a next hop as if it had a packet for it. Needs CAP_NET_ADMIN.
    pub fn solicit(&self, interface: u32, address: IpAddr) -> io::Result<()> {
        // The request would turn a permanent entry into an ordinary one.
        if !self.neighbour(interface, address).idle {
            return Ok(());
        }
        request(
            libc::RTM_NEWNEIGH,
            NLM_F_CREATE | NLM_F_ACK,
            libc::NTF_USE,
            interface,
            address,
        )
        .ask(&self.0, |_| ())
    }
}

fn request(kind: u16, message_flags: u16, flags: u8, index: u32, address: IpAddr) -> Request {
    let header = NeighbourHeader {
        family: family(address),
        index,
        flags,
        ..NeighbourHeader::new_zeroed()
    };
    Request::new(kind, message_flags, &header).with(libc::NDA_DST, &octets(address)[..])
}

pub(super) fn parse(body: &[u8]) -> Option<(u32, IpAddr, Neighbour)> {
    let (header, attributes) = NeighbourHeader::read_from_prefix(body).ok()?;
    let neighbour = Neighbour {
        address: find(attributes, libc::NDA_LLADDR).and_then(read),
        idle: header.state & !(libc::NUD_STALE | libc::NUD_FAILED) == 0,
    };
    Some((
        header.index,
        ip(find(attributes, libc::NDA_DST)?)?,
        neighbour,
    ))
}
