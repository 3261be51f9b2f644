//! Packets that are built here and sent through the kernel on a raw socket. Needs CAP_NET_RAW.

use std::io;
use std::net::{IpAddr, SocketAddr};

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep, TcpHeader};
use rustix::net::{SendFlags, SocketType, ipproto};

use crate::canonical;
use crate::shadow::socket_for;

pub(crate) const FIN: u8 = 0x01;
pub(crate) const SYN: u8 = 0x02;
pub(crate) const RST: u8 = 0x04;
pub(crate) const ACK: u8 = 0x10;
const HOP_LIMIT: u8 = 64;

/// A TCP segment with no options.
#[derive(Clone, Copy, Default)]
pub(crate) struct Segment<'a> {
    pub seq: u32,
    pub ack: u32,
    pub flags: u8,
    pub window: u16,
    /// 0 for none.
    pub urgent_pointer: u16,
    pub payload: &'a [u8],
}

pub(crate) fn segment(from: SocketAddr, to: SocketAddr, segment: &Segment<'_>) -> io::Result<()> {
    let has = |flag| segment.flags & flag != 0;
    let header = TcpHeader {
        acknowledgment_number: segment.ack,
        fin: has(FIN),
        syn: has(SYN),
        rst: has(RST),
        ack: has(ACK),
        urg: segment.urgent_pointer > 0,
        urgent_pointer: segment.urgent_pointer,
        ..TcpHeader::new(from.port(), to.port(), segment.seq, segment.window)
    };
    let (builder, mut packet) = (ip(from, to)?.tcp_header(header), Vec::new());
    builder
        .write(&mut packet, segment.payload)
        .map_err(io::Error::other)?;
    send(to, &packet)
}

pub(crate) fn datagram(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> io::Result<()> {
    let (builder, mut packet) = (ip(from, to)?.udp(from.port(), to.port()), Vec::new());
    builder
        .write(&mut packet, payload)
        .map_err(io::Error::other)?;
    send(to, &packet)
}

fn ip(from: SocketAddr, to: SocketAddr) -> io::Result<PacketBuilderStep<IpHeaders>> {
    match (canonical(from).ip(), canonical(to).ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            Ok(PacketBuilder::ipv4(from.octets(), to.octets(), HOP_LIMIT))
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            Ok(PacketBuilder::ipv6(from.octets(), to.octets(), HOP_LIMIT))
        }
        _ => Err(io::ErrorKind::InvalidInput.into()),
    }
}

fn send(to: SocketAddr, packet: &[u8]) -> io::Result<()> {
    // An IPv6 address keeps its scope. A raw socket takes no port.
    let mut target = Some(canonical(to))
        .filter(SocketAddr::is_ipv4)
        .unwrap_or(to);
    target.set_port(0);
    let socket = socket_for(target, SocketType::RAW, Some(ipproto::RAW))?;
    rustix::net::sendto(socket, packet, SendFlags::DONTWAIT, &target)?;
    Ok(())
}
