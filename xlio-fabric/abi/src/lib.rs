#![doc = include_str!("../README.md")]
#![allow(missing_docs, reason = "libfabric's manual describes these names")]

mod attributes;
mod constants;
mod objects;
pub mod system;

use std::ffi::c_void;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

pub use attributes::*;
pub use constants::*;
pub use objects::*;

/// `FI_VERSION`.
pub const fn version(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

/// Reads a `sockaddr_in` or `sockaddr_in6`.
///
/// # Safety
/// `address` is null, or points to a socket address as long as its family says.
pub unsafe fn read_socket_address(address: *const c_void) -> Option<SocketAddr> {
    if address.is_null() {
        return None;
    }
    // SAFETY: the caller's promise. Addresses often come in byte arrays, so nothing is aligned.
    unsafe {
        match address.cast::<libc::sa_family_t>().read_unaligned().into() {
            libc::AF_INET => {
                let v4 = address.cast::<libc::sockaddr_in>().read_unaligned();
                Some(
                    (
                        Ipv4Addr::from(v4.sin_addr.s_addr.to_ne_bytes()),
                        u16::from_be(v4.sin_port),
                    )
                        .into(),
                )
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<libc::sockaddr_in6>().read_unaligned();
                Some(
                    (
                        Ipv6Addr::from(v6.sin6_addr.s6_addr),
                        u16::from_be(v6.sin6_port),
                    )
                        .into(),
                )
            }
            _ => None,
        }
    }
}

/// The bytes of a `sockaddr_in` or `sockaddr_in6`.
pub fn socket_address_bytes(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address {
        SocketAddr::V4(v4) => [
            &(libc::AF_INET as u16).to_ne_bytes()[..],
            &port,
            &v4.ip().octets(),
            &[0; 8],
        ]
        .concat(),
        SocketAddr::V6(v6) => [
            &(libc::AF_INET6 as u16).to_ne_bytes()[..],
            &port,
            &[0; 4],
            &v6.ip().octets(),
            &[0; 4],
        ]
        .concat(),
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn sizes_are_those_of_the_headers() {
    assert_eq!(
        [
            size_of::<TxAttr>(),
            size_of::<RxAttr>(),
            size_of::<EpAttr>(),
            size_of::<DomainAttr>(),
            size_of::<FabricAttr>()
        ],
        [80, 64, 96, 192, 32]
    );
    assert_eq!(
        [
            size_of::<MrAttr>(),
            size_of::<CqAttr>(),
            size_of::<CqErrEntry>(),
            size_of::<Provider>()
        ],
        [80, 40, 80, 72]
    );
}
