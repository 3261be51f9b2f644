//! Addresses of both families in one form that is quick to hash and compare.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use super::field;

/// An IPv6 address, or an IPv4 address in its mapped form, which is never valid on the wire.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Address(pub [u64; 2]);

impl Address {
    #[inline]
    pub fn v4(bits: u32) -> Self {
        Self([0, 0xffff << 32 | u64::from(bits)])
    }

    #[inline]
    pub fn v6(octets: [u8; 16]) -> Self {
        Self([0, 8].map(|at| u64::from_be_bytes(field(&octets, at))))
    }

    #[inline]
    pub fn is_v4(self) -> bool {
        self.0[0] == 0 && self.0[1] >> 32 == 0xffff
    }

    /// Multicast, or the limited broadcast address.
    pub fn is_group(self) -> bool {
        self.ip().is_multicast() || self == Self::v4(u32::MAX)
    }

    #[inline]
    pub fn octets(self) -> [u8; 16] {
        (u128::from(self.0[0]) << 64 | u128::from(self.0[1])).to_be_bytes()
    }

    #[inline]
    pub fn ip(self) -> IpAddr {
        Ipv6Addr::from(self.octets()).to_canonical()
    }

    /// Its share of a checksum, not yet folded.
    #[inline]
    pub fn sum(self) -> u64 {
        // The mapped prefix is 0xffff, which adds nothing in one's complement.
        self.0
            .iter()
            .map(|word| (word >> 32) + (word & 0xffff_ffff))
            .sum()
    }
}

impl From<IpAddr> for Address {
    #[inline]
    fn from(ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => Self::v4(ip.to_bits()),
            IpAddr::V6(ip) => Self::v6(ip.octets()),
        }
    }
}

/// Both ends of a flow, seen from here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct FlowKey {
    pub local: Address,
    pub remote: Address,
    pub local_port: u16,
    pub remote_port: u16,
}

impl FlowKey {
    /// `None` unless both addresses are of one family, and neither is IPv4-mapped.
    #[inline]
    pub fn new(local: SocketAddr, remote: SocketAddr) -> Option<Self> {
        let key = Self {
            local: local.ip().into(),
            remote: remote.ip().into(),
            local_port: local.port(),
            remote_port: remote.port(),
        };
        let v4 = local.is_ipv4();
        (remote.is_ipv4() == v4 && key.local.is_v4() == v4 && key.remote.is_v4() == v4)
            .then_some(key)
    }

    /// The key of a socket that hears `remote`, or anyone.
    pub fn bound(local: SocketAddr, remote: Option<SocketAddr>) -> Option<Self> {
        match remote {
            Some(remote) => Self::new(local, remote),
            None => Self::new(local, local).map(Self::any_remote),
        }
    }

    #[inline]
    pub fn any_remote(self) -> Self {
        Self {
            remote: Address::default(),
            remote_port: 0,
            ..self
        }
    }

    #[inline]
    pub fn local(&self) -> SocketAddr {
        SocketAddr::new(self.local.ip(), self.local_port)
    }

    #[inline]
    pub fn remote(&self) -> SocketAddr {
        SocketAddr::new(self.remote.ip(), self.remote_port)
    }

    /// The length of an IP header without options.
    #[inline]
    pub fn ip_header_len(&self) -> u32 {
        if self.local.is_v4() { 20 } else { 40 }
    }
}
