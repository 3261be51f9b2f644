//! UDP's options: which we implement, and reading them from the shadow.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP, c_int};
use xlio_host::address::{self, field};
use xlio_host::{Shadow, canonical};

use super::ancillary::{RECEIVE_STAMP_FLAGS, Wanted};
use crate::config::{ChosenHopLimits, SocketConfig, is_common_option, refuse_options};
use crate::{Reason, Runtime};

/// Groups whose membership we follow. Further ones are heard through the kernel.
const MAX_GROUPS: usize = 256;
/// `struct group_req` has a 64-bit-aligned address after its interface.
pub(super) const GROUP_OFFSET: usize = 8;

/// Whether a socket with this option may be on the engines: we follow it, or the shadow does.
pub(crate) fn supports(level: c_int, name: c_int, value: &[u8]) -> bool {
    use libc::*;
    let membership = (MCAST_JOIN_GROUP..=MCAST_MSFILTER).contains(&name);
    let listed = match level {
        SOL_SOCKET if name == SO_TIMESTAMPING => field(value, 0)
            .is_some_and(|flags| u32::from_ne_bytes(flags) & !RECEIVE_STAMP_FLAGS == 0),
        SOL_SOCKET => {
            is_common_option(name) || matches!(name, SO_TIMESTAMP | SO_TIMESTAMPNS | SO_RXQ_OVFL)
        }
        SOL_UDP => matches!(name, UDP_SEGMENT | UDP_GRO),
        IPPROTO_IP => {
            membership
                || (IP_MULTICAST_IF..=IP_MSFILTER).contains(&name)
                || matches!(
                    name,
                    IP_TOS
                        | IP_TTL
                        | IP_PKTINFO
                        | IP_RECVTTL
                        | IP_RECVTOS
                        | IP_MTU_DISCOVER
                        | IP_RECVERR
                        | IP_FREEBIND
                        | IP_MULTICAST_ALL
                )
        }
        IPPROTO_IPV6 => {
            membership
                || (IPV6_UNICAST_HOPS..=IPV6_DROP_MEMBERSHIP).contains(&name)
                || matches!(
                    name,
                    IPV6_V6ONLY
                        | IPV6_TCLASS
                        | IPV6_RECVPKTINFO
                        | IPV6_RECVHOPLIMIT
                        | IPV6_RECVTCLASS
                        | IPV6_MTU_DISCOVER
                        | IPV6_DONTFRAG
                        | IPV6_RECVERR
                        | IPV6_FREEBIND
                        | IPV6_MULTICAST_ALL
                )
        }
        _ => false,
    };
    listed || ((level, name) == (SOL_UDP, UDP_CORK) && value.iter().all(|&byte| byte == 0))
}

/// Refuses a socket of unknown origin that has an option which only the kernel implements.
pub(crate) fn check_options(shadow: Shadow<'_>) -> Result<(), Reason> {
    use libc::*;
    let socket = [SO_DONTROUTE, SO_NO_CHECK, SO_TXTIME, SO_ZEROCOPY];
    let udp = [UDP_CORK, UDP_ENCAP, UDP_NO_CHECK6_RX, UDP_NO_CHECK6_TX];
    let ipv4 = [
        IP_MINTTL,
        IP_OPTIONS,
        IP_RECVOPTS,
        IP_RECVORIGDSTADDR,
        IP_TRANSPARENT,
        IP_UNICAST_IF,
    ];
    let ipv6 = [
        IPV6_FLOWINFO,
        IPV6_RECVORIGDSTADDR,
        IPV6_RECVPATHMTU,
        IPV6_UNICAST_IF,
    ];
    refuse_options(shadow, &socket.map(|name| (SOL_SOCKET, name)))?;
    refuse_options(shadow, &udp.map(|name| (SOL_UDP, name)))?;
    refuse_options(shadow, &ipv4.map(|name| (IPPROTO_IP, name)))?;
    refuse_options(shadow, &ipv6.map(|name| (IPPROTO_IPV6, name)))?;
    match shadow.get::<u32>(SOL_SOCKET, SO_TIMESTAMPING) {
        Ok(flags) if flags & !RECEIVE_STAMP_FLAGS != 0 => {
            refuse_options(shadow, &[(SOL_SOCKET, SO_TIMESTAMPING)])
        }
        _ => Ok(()),
    }
}

/// Records what the kernel has accepted but will not tell us later.
pub(crate) fn note_choice(config: &mut SocketConfig, level: c_int, name: c_int, value: &[u8]) {
    let group = match (level, name) {
        (IPPROTO_IP, libc::IP_MULTICAST_IF) => {
            // Only `struct ip_mreqn` is long enough to hold an index.
            config.multicast_interface = field(value, 8).map_or(0, u32::from_ne_bytes);
            None
        }
        (IPPROTO_IP, libc::IP_ADD_MEMBERSHIP | libc::IP_ADD_SOURCE_MEMBERSHIP) => {
            field::<4>(value, 0).map(IpAddr::from)
        }
        (IPPROTO_IPV6, libc::IPV6_ADD_MEMBERSHIP) => field::<16>(value, 0).map(IpAddr::from),
        (IPPROTO_IP | IPPROTO_IPV6, libc::MCAST_JOIN_GROUP | libc::MCAST_JOIN_SOURCE_GROUP) => {
            value
                .get(GROUP_OFFSET..)
                .and_then(address::parse)
                .map(|group| group.ip())
        }
        _ => None,
    };
    if let Some(group) =
        group.filter(|group| !config.groups.contains(group) && config.groups.len() < MAX_GROUPS)
    {
        config.groups.push(group);
    }
}

pub(super) struct Settings {
    /// As on the wire.
    pub(super) local: SocketAddr,
    pub(super) remote: Option<SocketAddr>,
    /// Whether the program speaks of addresses as IPv6.
    pub(super) inet6: bool,
    pub(super) v6_only: bool,
    pub(super) device: u32,
    /// Other sockets may have the same port.
    pub(super) shared: bool,
    /// ICMP errors fail its next call.
    pub(super) hears_errors: bool,
    pub(super) buffer: u32,
    pub(super) segment_size: u16,
    /// `IP_MULTICAST_IF`, which is an address, an index or both.
    pub(super) multicast_source: Ipv4Addr,
    pub(super) multicast_interface: u32,
    pub(super) chosen_hop_limits: ChosenHopLimits,
    pub(super) wanted: Wanted,
}

impl Settings {
    pub(super) fn read(
        runtime: &Runtime,
        shadow: Shadow<'_>,
        config: &SocketConfig,
    ) -> Result<Self, Reason> {
        let local = shadow.local()?;
        if local.port() == 0 {
            return Err(Reason::NotBound);
        }
        let socket = |name| shadow.get::<u32>(SOL_SOCKET, name).unwrap_or(0);
        Ok(Self {
            local: canonical(local),
            remote: shadow.remote().ok().map(canonical),
            inet6: local.is_ipv6(),
            v6_only: local.is_ipv6() && shadow.flag(IPPROTO_IPV6, libc::IPV6_V6ONLY),
            device: socket(libc::SO_BINDTOIFINDEX),
            shared: socket(libc::SO_REUSEADDR) != 0 || socket(libc::SO_REUSEPORT) != 0,
            hears_errors: shadow.remote().is_ok()
                || shadow.flag(IPPROTO_IP, libc::IP_RECVERR)
                || shadow.flag(IPPROTO_IPV6, libc::IPV6_RECVERR),
            buffer: socket(libc::SO_RCVBUF).max(runtime.options().min_datagram_buffer),
            segment_size: shadow.int(SOL_UDP, libc::UDP_SEGMENT).unwrap_or(0) as u16,
            multicast_source: shadow
                .get::<[u8; 4]>(IPPROTO_IP, libc::IP_MULTICAST_IF)
                .unwrap_or_default()
                .into(),
            multicast_interface: config.multicast_interface,
            chosen_hop_limits: config.chosen_hop_limits,
            wanted: Wanted::read(shadow),
        })
    }

    /// Whether its binding takes datagrams for this address.
    pub(super) fn hears(&self, ip: IpAddr) -> bool {
        let family =
            ip.is_ipv4() == self.local.is_ipv4() || (self.local.is_ipv6() && !self.v6_only);
        ip == self.local.ip() || (self.local.ip().is_unspecified() && family)
    }
}
