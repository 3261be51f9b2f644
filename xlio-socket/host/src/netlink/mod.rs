//! Questions to the kernel over netlink.
//!
//! netlink-packet-core splits messages and attributes. Each question reads only the attributes that
//! it needs, since a parser for every message would outweigh the stack.

mod device;
mod diag;
mod monitor;
mod neighbour;
mod optional;
mod proc_table;
mod route;
mod subscription;
mod unix_diag;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};

use netlink_packet_core::{NLA_F_NESTED, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NlasIterator};
use rustix::io::Errno;
use rustix::net::{AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use xlio_ring::Transport;
use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use device::Device;
pub use diag::{ListedSocket, LocalPeer, Sockets};
pub(crate) use diag::{UdpBinding, udp_receiver};
pub use monitor::{Change, Monitor};
pub use neighbour::Neighbour;
pub(crate) use optional::OptionalSocket;
pub use proc_table::ProcSocket;
pub use route::{Route, RouteKey, Routes};
pub(crate) use subscription::{ROUTING_GROUPS, Subscription};

/// The index of the loopback device, in every network namespace.
pub const LOOPBACK_INDEX: u32 = 1;

/// The kernel sizes the parts of a dump to fit the reader's buffer, up to this.
const BUFFER: usize = 32 << 10;
const HEADER: usize = 16;

pub(crate) const DENIED: &str = "the process may not open netlink sockets; allow AF_NETLINK, as with RestrictAddressFamilies=AF_NETLINK";

/// Fails with [`DENIED`], of the kind `Unsupported`, where a sandbox refuses the whole family.
pub(crate) fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    rustix::net::socket_with(family, SocketType::RAW, flags, protocol).map_err(
        |errno| match errno {
            Errno::AFNOSUPPORT | Errno::PERM | Errno::ACCESS => {
                io::Error::new(io::ErrorKind::Unsupported, DENIED)
            }
            errno => errno.into(),
        },
    )
}

pub(crate) fn is_denied(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::Unsupported && error.raw_os_error().is_none()
}

/// Why this process cannot use netlink at all, if it cannot.
pub fn netlink_denial() -> Option<&'static str> {
    open(None)
        .is_err_and(|error| is_denied(&error))
        .then_some(DENIED)
}

/// A request under construction.
pub(crate) struct Request(Vec<u8>);

impl Request {
    pub(crate) fn new(kind: u16, flags: u16, header: &(impl IntoBytes + Immutable)) -> Self {
        let mut bytes = vec![0; HEADER];
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&(flags | NLM_F_REQUEST).to_ne_bytes());
        bytes.extend_from_slice(header.as_bytes());
        Self(bytes)
    }

    pub(crate) fn with(mut self, kind: u16, value: &(impl IntoBytes + Immutable + ?Sized)) -> Self {
        self.0.extend(attribute(kind, value.as_bytes()));
        self
    }

    pub(crate) fn with_text(self, kind: u16, text: &str) -> Self {
        self.with(kind, &[text.as_bytes(), &[0]].concat()[..])
    }

    /// Sends it and shows `each` the body of every answer. The kernel answers before `send` returns.
    pub(crate) fn ask(mut self, socket: impl AsFd, mut each: impl FnMut(&[u8])) -> io::Result<()> {
        // ctnetlink marks even a single answer as one of many.
        let is_dump = read::<u16>(&self.0[6..]).is_some_and(|flags| flags & NLM_F_DUMP != 0);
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
            for (kind, body) in messages(&buffer) {
                if matches!(i32::from(kind), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    return match read::<i32>(body) {
                        Some(code) if code < 0 => Err(io::Error::from_raw_os_error(-code)),
                        _ => Ok(()),
                    };
                }
                each(body);
                if !is_dump {
                    return Ok(());
                }
            }
        }
    }
}

pub(crate) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [(4 + value.len() as u16).as_bytes(), kind.as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

pub(crate) fn nested(kind: u16, members: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &members.concat())
}

/// The kind and body of each message in a datagram.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let message = NetlinkBuffer::new(bytes).ok()?;
        let len = message.length() as usize;
        let body = bytes.get(HEADER..len)?;
        bytes = bytes.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((message.message_type(), body))
    })
}

/// The kind and value of each attribute.
pub(crate) fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    let all = NlasIterator::new(bytes).into_iter().flatten();
    all.map(|attribute| (attribute.kind_bare(), attribute.value()))
}

/// The value of the first attribute of this kind.
pub(crate) fn find(bytes: &[u8], kind: u16) -> Option<&[u8]> {
    attributes(bytes).find_map(|(found, value)| (found == kind).then_some(value))
}

/// An attribute in network byte order, as netfilter's are.
pub(crate) fn be32(bytes: &[u8], kind: u16) -> Option<u32> {
    read(find(bytes, kind)?).map(u32::from_be_bytes)
}

pub(crate) fn text(bytes: &[u8], kind: u16) -> Option<String> {
    find(bytes, kind).map(c_string)
}

/// The text before the first NUL.
pub(crate) fn c_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

pub(crate) fn read<T: FromBytes>(bytes: &[u8]) -> Option<T> {
    T::read_from_prefix(bytes).ok().map(|(value, _)| value)
}

pub(crate) fn ip(bytes: &[u8]) -> Option<IpAddr> {
    netlink_packet_core::parse_ip(bytes).ok()
}

pub(crate) fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

/// An address as the kernel's unions of both families hold it.
pub(crate) fn padded(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => (u128::from(address.to_bits()) << 96).to_be_bytes(),
        IpAddr::V6(address) => address.octets(),
    }
}

pub(crate) fn protocol(transport: Transport) -> u8 {
    match transport {
        Transport::Tcp => libc::IPPROTO_TCP as u8,
        Transport::Udp => libc::IPPROTO_UDP as u8,
    }
}

pub(crate) fn family(address: IpAddr) -> u8 {
    (if address.is_ipv4() {
        libc::AF_INET
    } else {
        libc::AF_INET6
    }) as u8
}
