//! Questions to the kernel over netlink.

mod diag;
mod monitor;
mod neighbour;
pub(crate) mod policy;
mod route;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_core::{NLM_F_REQUEST, NetlinkBuffer, NlasIterator};
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use diag::LocalPeer;
pub use monitor::{Change, Monitor};
pub use neighbour::Neighbour;

pub use route::{Route, RouteKey, Routes};

/// The kernel sizes the parts of a dump to fit the reader's buffer, up to this.
const BUFFER: usize = 32 << 10;
const HEADER: usize = 16;

fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        protocol,
    )?)
}

/// A request under construction.
struct Request(Vec<u8>);

impl Request {
    fn new(kind: u16, flags: u16, header: &(impl IntoBytes + Immutable)) -> Self {
        let mut bytes = vec![0; HEADER];
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&(flags | NLM_F_REQUEST).to_ne_bytes());
        bytes.extend_from_slice(header.as_bytes());
        Self(bytes)
    }

    fn with(mut self, kind: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        self.0.extend(attribute(kind, value.as_bytes()));
        self
    }

    /// Sends it and shows `each` the body of every answer. The kernel answers before `send` returns.
    fn ask(mut self, socket: impl AsFd, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        let len = self.0.len() as u32;
        self.0[..4].copy_from_slice(&len.to_ne_bytes());
        rustix::net::send(&socket, &self.0, SendFlags::empty())?;
        let mut buffer = Vec::with_capacity(BUFFER);
        loop {
            buffer.clear();
            rustix::net::recv(
                &socket,
                rustix::buffer::spare_capacity(&mut buffer),
                RecvFlags::DONTWAIT,
            )?;
            for (kind, flags, body) in messages(&buffer) {
                if matches!(i32::from(kind), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return match read::<i32>(body) {
                        Some(code) if code < 0 => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(()),
                    };
                }
                each(body);
                if i32::from(flags) & libc::NLM_F_MULTI == 0 {
                    return Ok(());
                }
            }
        }
    }
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [(4 + value.len() as u16).as_bytes(), kind.as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The kind, flags and body of each message in a datagram.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, u16, &[u8])> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new(bytes).ok()?;
        let len = message.length() as usize;
        let body = bytes.get(HEADER..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((message.message_type(), message.flags(), body))
    })
}

/// The value of the first attribute of this kind.
fn find(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    NlasIterator::new(attributes)
        .ok()?
        .find(|attribute| attribute.kind_bare() == kind)
        .map(|attribute| attribute.value())
}

fn read<T: FromBytes>(bytes: &[u8]) -> Option<T> {
    T::read_from_prefix(bytes).ok().map(|(value, _)| value)
}

fn ip(bytes: &[u8]) -> Option<IpAddr> {
    netlink_packet_core::parse_ip(bytes).ok()
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    }) as u8
}
