//! `sockaddr_in` and `sockaddr_in6` as bytes.

use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use arrayvec::ArrayVec;

const INET: [u8; 2] = (libc::AF_INET as u16).to_ne_bytes();
const INET6: [u8; 2] = (libc::AF_INET6 as u16).to_ne_bytes();

/// `None` for another family or a short buffer, which the kernel then judges.
pub fn parse(name: &[u8]) -> Option<SocketAddr> {
    let port = u16::from_be_bytes(field(name, 2)?);
    match field(name, 0)? {
        INET if name.len() >= 16 => Some(SocketAddr::from((field::<4>(name, 4)?, port))),
        INET6 => {
            let scope = field(name, 24).map_or(0, u32::from_ne_bytes);
            Some(SocketAddrV6::new(field::<16>(name, 8)?.into(), port, 0, scope).into())
        }
        _ => None,
    }
}

/// The `sockaddr` of an address.
pub fn encode(address: SocketAddr) -> ArrayVec<u8, 28> {
    let mut name = ArrayVec::from([0; 28]);
    name[2..4].copy_from_slice(&address.port().to_be_bytes());
    match address {
        SocketAddr::V4(address) => {
            name[..2].copy_from_slice(&INET);
            name[4..8].copy_from_slice(&address.ip().octets());
            name.truncate(16);
        }
        SocketAddr::V6(address) => {
            name[..2].copy_from_slice(&INET6);
            name[8..24].copy_from_slice(&address.ip().octets());
            name[24..].copy_from_slice(&address.scope_id().to_ne_bytes());
        }
    }
    name
}

/// Writes as much of the `sockaddr` as fits, and gives its whole length.
pub fn write(address: SocketAddr, into: &mut [u8]) -> usize {
    let name = encode(address);
    into.iter_mut()
        .zip(&name)
        .for_each(|(to, from)| *to = *from);
    name.len()
}

/// The IPv6 form of an address.
pub fn mapped(ip: IpAddr) -> std::net::Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// The interface that a link-local address belongs to, or 0.
pub fn scope(address: SocketAddr) -> u32 {
    match address {
        SocketAddr::V6(address)
            if address.ip().is_unicast_link_local() || address.ip().is_multicast() =>
        {
            address.scope_id()
        }
        _ => 0,
    }
}

/// A link-local address with its interface.
pub fn scoped(mut address: SocketAddr, interface: u32) -> SocketAddr {
    match &mut address {
        SocketAddr::V6(address) if address.ip().is_unicast_link_local() => {
            address.set_scope_id(interface)
        }
        _ => {}
    }
    address
}

/// The `N` bytes at `offset` of a structure, if it is long enough.
pub fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_families_survive_the_round_trip() {
        for text in ["198.18.0.1:80", "[fd00::1]:65535", "[fe80::1%7]:9"] {
            let address = text.parse().unwrap();
            assert_eq!(parse(&encode(address)), Some(address));
        }
    }

    #[test]
    fn a_short_name_is_left_to_the_kernel() {
        assert_eq!(parse(&encode("198.18.0.1:80".parse().unwrap())[..15]), None);
        assert_eq!(parse(&encode("[fd00::1]:80".parse().unwrap())[..23]), None);
    }
}
