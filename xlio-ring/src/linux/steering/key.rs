//! A flow as the steering programs look it up.

use std::io;
use std::net::{IpAddr, SocketAddr};

use crate::{Flow, Transport};

pub const TCP: u16 = 6;
pub const UDP: u16 = 17;
/// In place of a protocol: all fragments of UDP datagrams to the local address.
pub const FRAGMENT: u16 = 44;

/// Addresses and ports are in network order. What a flow does not name is zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct Key {
    pub local: [u8; 16],
    pub remote: [u8; 16],
    pub remote_port: [u8; 2],
    pub local_port: [u8; 2],
    pub protocol: u16,
    /// 4 or 6.
    pub version: u16,
}

impl Key {
    pub fn new(flow: &Flow) -> io::Result<Self> {
        let octets = |address: SocketAddr| {
            let ip = address.ip();
            let mut octets = [0; 16];
            match ip {
                IpAddr::V4(ip) => octets[..4].copy_from_slice(&ip.octets()),
                IpAddr::V6(ip) => octets = ip.octets(),
            }
            if ip.is_unspecified()
                || ip != ip.to_canonical()
                || ip.is_ipv6() != flow.local.is_ipv6()
            {
                let cause = "a flow's addresses must be of one family, not wildcard or IPv4-mapped";
                return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
            }
            Ok(octets)
        };
        Ok(Self {
            local: octets(flow.local)?,
            remote: flow.remote.map(octets).transpose()?.unwrap_or_default(),
            remote_port: flow.remote.map_or(0, |remote| remote.port()).to_be_bytes(),
            local_port: flow.local.port().to_be_bytes(),
            protocol: match flow.transport {
                Transport::Tcp => TCP,
                Transport::Udp => UDP,
            },
            version: if flow.local.is_ipv6() { 6 } else { 4 },
        })
    }

    pub fn fragments(&self) -> Self {
        Self {
            local: self.local,
            protocol: FRAGMENT,
            version: self.version,
            ..Self::default()
        }
    }

    /// Its two ports in 16 bits. Without a remote port, that is the local one.
    pub fn port_hash(&self) -> u16 {
        u16::from_ne_bytes(self.local_port) ^ u16::from_ne_bytes(self.remote_port)
    }

    pub fn has_remote(&self) -> bool {
        self.remote != [0; 16]
    }
}
