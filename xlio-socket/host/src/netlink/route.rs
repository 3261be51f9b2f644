//! Routes and addresses. The kernel does each lookup, so policy rules apply as they stand.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::NLM_F_DUMP;
use serde::{Deserialize, Serialize};
use xlio_ring::Transport;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Request, family, find, ip, octets, open, protocol, read};
use crate::{PrivateFd, Shadow};

// From linux/rtnetlink.h.
const RTA_VIA: u16 = 18;
const RTA_ENCAP: u16 = 22;
const RTA_UID: u16 = 25;
const RTA_IP_PROTO: u16 = 27;
const RTA_SPORT: u16 = 28;
const RTA_DPORT: u16 = 29;
const RTAX_LOCK: u16 = 1;
const RTAX_MTU: u16 = 2;
const RTAX_HOPLIMIT: u16 = 10;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RouteHeader {
    family: u8,
    destination_len: u8,
    source_len: u8,
    tos: u8,
    table: u8,
    protocol: u8,
    scope: u8,
    kind: u8,
    flags: u32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct AddressHeader {
    family: u8,
    prefix_len: u8,
    flags: u8,
    scope: u8,
    index: u32,
}

/// Everything that routing may look at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RouteKey {
    /// TCP or UDP.
    pub transport: Transport,
    /// Our address as on the wire. With a wildcard the kernel picks one.
    pub local: SocketAddr,
    /// The destination as on the wire.
    pub remote: SocketAddr,
    /// The interface that the packet must leave through, or 0.
    pub interface: u32,
    /// `SO_MARK`.
    pub mark: u32,
    /// The socket's owner.
    pub uid: Option<u32>,
    /// IPv4's TOS or IPv6's traffic class.
    pub tos: u8,
}

impl RouteKey {
    /// The key of a socket with no options set.
    pub fn new(transport: Transport, local: SocketAddr, remote: SocketAddr) -> Self {
        Self {
            transport,
            local,
            remote,
            interface: 0,
            mark: 0,
            uid: None,
            tos: 0,
        }
    }
}

/// The kernel's answer for one [`RouteKey`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Route {
    /// The interface that packets leave through: loopback for the host's own addresses.
    pub interface: u32,
    /// Our address.
    pub source: IpAddr,
    /// The gateway, or the destination itself.
    pub next_hop: IpAddr,
    /// The route's own MTU, or one learned from the path.
    pub mtu: Option<u32>,
    /// Whether path MTU discovery is off for it.
    pub mtu_is_locked: bool,
    /// The route's own hop limit.
    pub hop_limit: Option<u8>,
    /// Whether the destination is a broadcast address.
    pub broadcast: bool,
    /// Whether the destination is one of this host's addresses.
    pub local: bool,
    /// Whether the kernel wraps these packets in a tunnel header.
    pub encapsulated: bool,
}

/// A view of one network namespace's routes, links and neighbours.
#[derive(Debug)]
pub struct Routes(pub(super) PrivateFd);

impl Routes {
    /// The view of the calling thread's namespace.
    pub fn open() -> io::Result<Self> {
        PrivateFd::copy_of(open(None)?).map(Self)
    }

    /// Its namespace, as [`Shadow::namespace`] names it.
    pub fn namespace(&self) -> u64 {
        Shadow(self.0.as_fd()).namespace()
    }

    /// How the kernel would send such a packet.
    pub fn route(&self, key: &RouteKey) -> io::Result<Route> {
        let mut request = lookup(key, key.local, key.remote)
            .with(libc::RTA_OIF, &key.interface)
            .with(libc::RTA_MARK, &key.mark);
        if let Some(uid) = key.uid {
            request = request.with(RTA_UID, &uid);
        }
        let mut route = None;
        request.ask(&self.0, |body| {
            route = parse_route(body, key.local.ip(), key.remote.ip());
        })?;
        route.ok_or_else(|| io::ErrorKind::NetworkUnreachable.into())
    }

    /// Whether the kernel would deliver the peer's packets to a socket if they came in on `interface`.
    ///
    /// It refuses those with a martian source, and those that fail `rp_filter`.
    pub fn delivers(&self, key: &RouteKey, interface: u32) -> bool {
        let mut kind = None;
        let _ = lookup(&RouteKey { tos: 0, ..*key }, key.remote, key.local)
            .with(libc::RTA_IIF, &interface)
            .ask(&self.0, |body| {
                kind = read::<RouteHeader>(body).map(|header| header.kind);
            });
        matches!(kind, Some(libc::RTN_LOCAL | libc::RTN_MULTICAST))
    }

    /// Whether the family of `like` has a blackhole, unreachable or prohibit route, or such a rule.
    pub(crate) fn rejects_any(&self, like: IpAddr) -> io::Result<bool> {
        // `struct fib_rule_hdr` has the same layout, and its actions have the same numbers.
        const REJECTING: [u8; 3] = [
            libc::RTN_BLACKHOLE,
            libc::RTN_UNREACHABLE,
            libc::RTN_PROHIBIT,
        ];
        let header = RouteHeader {
            family: family(like),
            ..RouteHeader::new_zeroed()
        };
        let rejecting = |body: &[u8]| {
            read::<RouteHeader>(body)
                .filter(|it| it.family == header.family && REJECTING.contains(&it.kind))
        };
        let mut found = false;
        Request::new(libc::RTM_GETROUTE, NLM_F_DUMP, &header).ask(self, |body| {
            // IPv6's built-in null entry is in no table.
            found |= rejecting(body).is_some_and(|it| it.table != libc::RT_TABLE_UNSPEC);
        })?;
        // The only failure is that the kernel has no routing rules.
        let _ = Request::new(libc::RTM_GETRULE, NLM_F_DUMP, &header)
            .ask(self, |body| found |= rejecting(body).is_some());
        Ok(found)
    }

    /// Every usable address, with the index of its interface.
    pub fn addresses(&self) -> io::Result<Vec<(u32, IpAddr)>> {
        let mut addresses = Vec::new();
        let request = Request::new(libc::RTM_GETADDR, NLM_F_DUMP, &AddressHeader::new_zeroed());
        request.ask(&self.0, |body| addresses.extend(parse_address(body)))?;
        Ok(addresses)
    }
}

impl AsFd for Routes {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The start of a question about one packet.
fn lookup(key: &RouteKey, source: SocketAddr, destination: SocketAddr) -> Request {
    let bits = if destination.is_ipv4() { 32 } else { 128 };
    let has_source = !source.ip().is_unspecified();
    let header = RouteHeader {
        family: family(destination.ip()),
        destination_len: bits,
        source_len: if has_source { bits } else { 0 },
        tos: key.tos & !3,
        ..RouteHeader::new_zeroed()
    };
    let request = Request::new(libc::RTM_GETROUTE, 0, &header)
        .with(libc::RTA_DST, &octets(destination.ip())[..])
        .with(RTA_IP_PROTO, &protocol(key.transport))
        .with(RTA_SPORT, &source.port().to_be())
        .with(RTA_DPORT, &destination.port().to_be());
    match has_source {
        true => request.with(libc::RTA_SRC, &octets(source.ip())[..]),
        false => request,
    }
}

fn parse_route(body: &[u8], local: IpAddr, remote: IpAddr) -> Option<Route> {
    let (header, attributes) = RouteHeader::read_from_prefix(body).ok()?;
    let metric = |kind| read::<u32>(find(find(attributes, libc::RTA_METRICS)?, kind)?);
    // RTA_VIA starts with a family, since an IPv4 route may have an IPv6 gateway.
    let gateway =
        find(attributes, libc::RTA_GATEWAY).or_else(|| find(attributes, RTA_VIA)?.get(2..));
    Some(Route {
        interface: read(find(attributes, libc::RTA_OIF)?)?,
        source: if local.is_unspecified() {
            ip(find(attributes, libc::RTA_PREFSRC)?)?
        } else {
            local
        },
        next_hop: gateway.and_then(ip).unwrap_or(remote),
        mtu: metric(RTAX_MTU),
        mtu_is_locked: metric(RTAX_LOCK).is_some_and(|locks| locks & 1 << RTAX_MTU != 0),
        hop_limit: metric(RTAX_HOPLIMIT).and_then(|limit| limit.try_into().ok()),
        broadcast: header.kind == libc::RTN_BROADCAST,
        local: header.kind == libc::RTN_LOCAL,
        encapsulated: find(attributes, RTA_ENCAP).is_some(),
    })
}

fn parse_address(body: &[u8]) -> Option<(u32, IpAddr)> {
    let (header, attributes) = AddressHeader::read_from_prefix(body).ok()?;
    let address =
        find(attributes, libc::IFA_LOCAL).or_else(|| find(attributes, libc::IFA_ADDRESS))?;
    (u32::from(header.flags) & libc::IFA_F_TENTATIVE == 0).then_some((header.index, ip(address)?))
}
